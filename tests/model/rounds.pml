/* Rounds, flushes and endings (docs/protocol.md; _allreduce/flush_all.py).
 *
 * Three ranks hold the name A. Rank 0 may also open M. Each then calls flush_all, flushes the names
 * one by one, or releases A, and may end cleanly at any point. Afterwards all call the new name Z,
 * or else release everything and call flush_all again.
 *
 * A flush's data takes no time, and so overtakes control messages. Those of one rank form a
 * sequence, of which each peer has read some prefix.
 *
 * Define BY_HISTORY for a protocol that only asks which names the opener last flushed one by one.
 * NO_FENCE lets flush_all return without every peer's answer. EARLY_MEETING has a rank come to the
 * meeting before it knows that there will be one. NO_TURNING has it skip one without a word,
 * and NO_CONFIRMING has it withdraw without waiting for its peers to hear of that.
 */
#define P 3
#define A 0
#define M 1
#define Z 2
#define LONGEST 12
#define OF(rank, name) ((rank) * 3 + (name))
#define HEARD(peer, at) ((at) != 0 && (at) <= read[me * P + (peer)])
#define EACH(test) (test(0) && test(1) && test(2))
#define SOME(test) (test(0) || test(1) || test(2))

#define NONE 0
mtype = { RELEASE, FLUSH, FLUSH_ALL, CALL };

/* The program. */
mtype way[P];  /* RELEASE: it releases A, and calls flush_all if it must */
mtype next; /* what all do afterwards */
bool has_m, m_blocks;
bool someone_quit; /* One rank may end early by choice, and others then on E112. */

/* What the data shows. */
mtype flushing[P * 3];
bool over[P], in_second[P];

/* Control messages, each by its place in its sender's sequence. */
byte sent[P], read[P * P];
byte offer_at[P * 3], answer_at[P * 3], turned_at[P], end_at[P];
mtype answer[P * 3];
bool by_flush_all[P * 3], after_single[P * 3];
byte offer_meetings[P * 3];
byte posted[P * LONGEST]; /* the number of the meeting, as of each message */
byte held[P];

#define POSTED(rank) posted[(rank) * LONGEST + sent[rank]]
inline send() {
  sent[me]++;
  POSTED(me) = posted[me * LONGEST + sent[me] - 1]
}
inline post(number) {
  if
  :: POSTED(me) != number -> send(); POSTED(me) = number
  :: else
  fi
}
inline offer(name, adopted) {
  send();
  offer_at[OF(me, name)] = sent[me];
  by_flush_all[OF(me, name)] = adopted;
  after_single[OF(me, name)] = flushing[OF(me, A)] == FLUSH;
  offer_meetings[OF(me, name)] = held[me]
}
inline give_answer(name, kind) {
  send();
  answer_at[OF(me, name)] = sent[me];
  answer[OF(me, name)] = kind
}
inline include(name) {
  flushing[OF(me, name)] = FLUSH_ALL;
  give_answer(name, FLUSH_ALL)
}

#define OPEN(rank, name) ((name) == A || offer_at[OF(rank, name)] != 0)
#define THERE(rank, name) (OPEN(rank, name) && (flushing[OF(rank, name)] != NONE || over[rank]))
#define FINISHED(name) (THERE(0, name) && THERE(1, name) && THERE(2, name))
#define MET(name, kind) \
  (flushing[OF(0, name)] == kind || flushing[OF(1, name)] == kind || flushing[OF(2, name)] == kind)
#define ENDED_WITHOUT_M(rank) (over[rank] && !OPEN(rank, M))
#define E112 (OPEN(me, M) && SOME(ENDED_WITHOUT_M))

/* A rank that has released A may leave it to a peer's flush to answer, which must then come. */
#define RELEASES(rank) (way[rank] == RELEASE)
#define MAY_QUIT (!someone_quit && !(way[me] == FLUSH && !has_m && SOME(RELEASES)))

/* flush_all's view of a peer. */
#define MINE(name) (flushing[OF(me, name)] == FLUSH_ALL)
#define GOT(peer, name) HEARD(peer, answer_at[OF(peer, name)])
#define ANSWERED(peer, name) (!MINE(name) || GOT(peer, name) || HEARD(peer, end_at[peer]))
#define THROUGH(peer) (peer == me || (ANSWERED(peer, A) && ANSWERED(peer, M)))
#define GAVE(peer, name, kind) (MINE(name) && GOT(peer, name) && answer[OF(peer, name)] == kind)
#define GAVE_ANY(peer, kind) (GAVE(peer, A, kind) || GAVE(peer, M, kind))
#define SINGLY(peer) \
  (GAVE_ANY(peer, FLUSH_ALL) -> HEARD(peer, turned_at[peer]) : GAVE_ANY(peer, FLUSH))
#define CAME(peer) (peer == me || HEARD(peer, end_at[peer]) || \
                    posted[peer * LONGEST + read[me * P + peer]] > held[me])
#define OWED(peer, name, at) (MINE(name) && !(GOT(peer, name) && answer_at[OF(peer, name)] < at))
#define FLUSHED ((!MINE(A) || FINISHED(A)) && (!MINE(M) || FINISHED(M)))
#define OFFERED(peer, name) (peer != me && HEARD(peer, offer_at[OF(peer, name)]) && \
                             offer_meetings[OF(peer, name)] <= held[me])

#ifdef BY_HISTORY
#define ONE_BY_ONE ((MINE(A) && MET(A, FLUSH)) || (MINE(M) && MET(M, FLUSH)))
#define SETTLED FLUSHED
#define BELONGS(peer, name) (OFFERED(peer, name) && !(MINE(A) && after_single[OF(peer, name)]))
#else
#define ONE_BY_ONE SOME(SINGLY)
#ifdef NO_FENCE
#define SETTLED (FLUSHED && (EACH(THROUGH) || ONE_BY_ONE))
#else
#define SETTLED (FLUSHED && EACH(THROUGH))
#endif
#define BELONGS(peer, name) (OFFERED(peer, name) && !by_flush_all[OF(peer, name)] && \
  (OWED(peer, A, offer_at[OF(peer, name)]) || OWED(peer, M, offer_at[OF(peer, name)]) || MEETING))
#endif
#define MEETING (SETTLED && !ONE_BY_ONE)
#define COMES (MEETING && POSTED(me) == held[me])
#if defined(BY_HISTORY) || defined(NO_TURNING)
#define TURNS false
#define TURNED(peer) true
#else
#define TURNS (SETTLED && ONE_BY_ONE && turned_at[me] == 0)
#define TURNED(peer) (peer == me -> turned_at[me] != 0 : \
  (!GAVE_ANY(peer, FLUSH_ALL) || HEARD(peer, turned_at[peer]) || HEARD(peer, end_at[peer])))
#endif
#define RETURNS (SETTLED && (ONE_BY_ONE -> EACH(TURNED) : (EACH(CAME) && POSTED(me) > held[me])))
#define ADOPTS(name) (!OPEN(me, name) && (BELONGS(0, name) || BELONGS(1, name) || BELONGS(2, name)))

#define UNREAD(peer) (peer != me && read[me * P + peer] < sent[peer])
inline read_some_of(peer) {
  do
  :: UNREAD(peer) -> read[me * P + peer]++
  :: break
  od
}
inline read_some() { read_some_of(0); read_some_of(1); read_some_of(2) }
inline read_all_of(peer) { read[me * P + peer] = (peer == me -> 0 : sent[peer]) }

/* It waits until every peer has read that it has withdrawn. */
inline withdraw() {
  if
  :: POSTED(me) != held[me] ->
     post(held[me]);
#ifndef NO_CONFIRMING
     read[0 * P + me] = (me == 0 -> 0 : sent[me]);
     read[1 * P + me] = (me == 1 -> 0 : sent[me]);
     read[2 * P + me] = (me == 2 -> 0 : sent[me])
#endif
  :: else
  fi
}

inline flush(name) {
  atomic {
    OPEN(me, name) || OPEN(0, name);
    if
    :: !OPEN(me, name) -> offer(name, false)
    :: else
    fi;
    flushing[OF(me, name)] = FLUSH
  }
  if
  :: atomic { MAY_QUIT -> someone_quit = true; goto leave }
  :: name == M && E112 -> goto leave
  :: atomic {
       FINISHED(name);
       if
       :: MET(name, FLUSH_ALL) -> give_answer(name, FLUSH)
       :: else
       fi
     }
  fi
}

#define FLUSHES(rank) (way[rank] == FLUSH)
#define IN_SECOND(rank) (in_second[rank] || over[rank])
#define AS_MANY_MEETINGS(rank) (over[rank] || held[rank] == held[me])
#define LETS_M_THROUGH(rank) (rank == 0 || THERE(rank, M))

proctype rank(byte me) {
  bool takes_z;
  if
  :: me == 0 && m_blocks -> EACH(LETS_M_THROUGH) || E112
  :: else
  fi;
  if
  :: atomic { MAY_QUIT -> someone_quit = true; goto leave }
  :: E112 -> goto leave
  :: !E112
  fi;
  if
  :: way[me] == RELEASE -> atomic { flushing[OF(me, A)] = RELEASE; give_answer(A, RELEASE) }
  :: else
  fi;

  if
  :: way[me] == FLUSH && m_blocks -> flush(M); flush(A)
  :: way[me] == FLUSH && !m_blocks ->
     flush(A);
     if
     :: has_m -> flush(M)
     :: else
     fi
  :: way[me] == RELEASE && !has_m && SOME(FLUSHES)
  :: else ->
     atomic {
       if
       :: way[me] == FLUSH_ALL -> include(A)
       :: else
       fi;
       if
       :: OPEN(me, M) -> include(M)
       :: else
       fi;
#ifdef EARLY_MEETING
       post(held[me] + 1)
#endif
     }
     do
     :: atomic { MAY_QUIT -> someone_quit = true; goto leave }
     :: E112 -> goto leave
     :: atomic {
          SOME(UNREAD) || ADOPTS(M) || ADOPTS(Z) || COMES || TURNS || RETURNS;
          read_some();
          takes_z = ADOPTS(Z);
          assert(!takes_z); /* Z's first call would leave this rank out. */
          if
          :: ADOPTS(M) -> withdraw(); offer(M, true); include(M)
          :: !ADOPTS(M) && COMES -> post(held[me] + 1)
          :: !ADOPTS(M) && TURNS -> post(held[me]); send(); turned_at[me] = sent[me]
          :: !ADOPTS(M) && RETURNS ->
             assert(has_m == MINE(M));
             if
             :: ONE_BY_ONE -> post(held[me])
             :: else -> held[me]++
             fi;
             break
          :: else -> read_all_of(0); read_all_of(1); read_all_of(2) /* It had read too little. */
          fi
        }
     od
  fi;

  if
  :: atomic { MAY_QUIT -> someone_quit = true }
  :: atomic { next != FLUSH_ALL -> next = CALL; offer(Z, false); goto forget }
  :: atomic { next != CALL -> next = FLUSH_ALL; in_second[me] = true; post(held[me] + 1) }
     /* At no moment may the second meeting seem complete before it is. */
     atomic {
       read_some();
       assert(!EACH(CAME) || EACH(IN_SECOND));
       assert(!EACH(IN_SECOND) || EACH(AS_MANY_MEETINGS));
       goto forget
     }
  fi;
leave:
  atomic { post(held[me]); over[me] = true; send(); end_at[me] = sent[me] }
forget:
  atomic { read[me * P] = 0; read[me * P + 1] = 0; read[me * P + 2] = 0 }
}

init {
  byte r;
  atomic {
    for (r : 0 .. P - 1) {
      if
      :: way[r] = FLUSH_ALL
      :: way[r] = FLUSH
      :: way[r] = RELEASE
      fi
    }
    if
    :: has_m = true; m_blocks = true
    :: has_m = true
    :: skip
    fi;
    if
    :: has_m -> sent[0] = 1; offer_at[OF(0, M)] = 1
    :: else
    fi;
    /* In these runs nobody can quit, which would hide a deadlock. */
    if
    :: someone_quit = true
    :: skip
    fi;
    r = 0;
    /* Ranks 1 and 2 are alike, and one that releases is enough. */
    if
    :: way[1] <= way[2] && RELEASES(0) + RELEASES(1) + RELEASES(2) <= 1 ->
       run rank(0); run rank(1); run rank(2)
    :: else
    fi
  }
}
