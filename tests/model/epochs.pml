/* The change of epoch (ssp_coll/_elastic/membership.py, and the levelling of a name at staleness 0).

   Three ranks make one call together, to which each contributes its own bit. At any moment up to
   LOSSES faults strike: a rank dies, the leader too; one takes another for lost that is only
   stopped; or one is cut off, and each side gives up on the other. Ranks tell each other their state, so a reader
   sees some recent state of its peer, and here the newest.

   Checked: two epochs with all their members alive never run side by side; all the ranks of an
   epoch that have a result have the same one, which has the bit of each of them; and when nothing
   moves any more, every rank has its result or is dead or has been given an error.
*/
#define N 3
#define ALL 7
#ifndef LOSSES
#define LOSSES 2
#endif
#define BIT(r) (1 << (r))
#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1))
#define LOWEST(set) ((set) & 1 -> 0 : ((set) & 2 -> 1 : 2))
#define ALIVE(r) (ALL & ~gone[r])
#define LEADER(r) LOWEST(ALIVE(r))
#define FOR(r) for (r : 0 .. N - 1)
#define IN(set, r) ((set) & BIT(r))

/* A proposal is its set of members, which no leader proposes twice here. */

byte up = ALL;       /* the processes that exist and have had no error */
byte gone[N];        /* each rank's member list: who is out or dead, */
byte dead[N];        /* and who is known to be dead */
byte proposal[N] = ALL;  /* the proposal that it obeys */
byte answer[N];      /* the one that it has answered */
byte decided[N];     /* the one for which it has the decision */
byte levelled[N];    /* the one in whose epoch it has levelled */
byte running[N] = ALL;  /* the one whose epoch it runs, or 0 */
byte result[N];      /* the bits of the contributions in its result */
byte faults;
hidden byte r, q, ok;

inline stop_epoch(me) { running[me] = 0 }
inline give_up(me) { up = up & ~BIT(me); running[me] = 0 }

inline check() {
  FOR(r) {
    FOR(q) {
      if
      :: running[r] && running[q] && !(running[r] & running[q]) ->
        assert((running[r] | running[q]) & ~up)  /* one_job */
      :: running[r] && running[r] == running[q] && result[r] && result[q] ->
        assert(result[r] == result[q])
      :: else
      fi
    }
    assert(!result[r] || IN(result[r], r))
  }
  skip
}

#define ALL_OF(set, field, value) \
  ((!IN(set, 0) || field[0] == (value)) && (!IN(set, 1) || field[1] == (value)) && \
   (!IN(set, 2) || field[2] == (value)))
/* A rank is linked to its leader, and a leader to all. It believes those that it takes for alive. */
#define HEARS(me, peer) (IN(ALIVE(me), peer) && (LEADER(me) == peer || LEADER(me) == me))
#define NEWS(me, peer) (HEARS(me, peer) && (gone[peer] & ~gone[me] || dead[peer] & ~dead[me]))
#define DIED(me, peer) (!IN(up, peer) && !IN(dead[me], peer) && (LEADER(me) == peer || LEADER(me) == me))
#define DONOR(set) (IN(set, 0) && result[0] -> 0 : (IN(set, 1) && result[1] -> 1 : 2))

inline hear(me, peer) {
  gone[me] = gone[me] | gone[peer]; dead[me] = dead[me] | dead[peer];
  if
  :: IN(gone[me], me) -> give_up(me)
  :: else
  fi
}
inline bury(me, peer) { gone[me] = gone[me] | BIT(peer); dead[me] = dead[me] | BIT(peer) }

proctype rank(byte me) {
  byte next = (me + 1) % N, other = (me + 2) % N;
end:
  do
  :: d_step { IN(up, me) && NEWS(me, next) -> hear(me, next) }
  :: d_step { IN(up, me) && NEWS(me, other) -> hear(me, other) }
  :: d_step { IN(up, me) && DIED(me, next) -> bury(me, next) }
  :: d_step { IN(up, me) && DIED(me, other) -> bury(me, other) }
  :: d_step { IN(up, me) && LEADER(me) == me && proposal[me] != ALIVE(me) -> proposal[me] = ALIVE(me) }
  :: d_step {
#ifdef NO_SUCCESSION
       IN(up, me) && LEADER(me) == 0 &&
#else
       IN(up, me) && LEADER(me) != me &&
#endif
       LEADER(LEADER(me)) == LEADER(me) && proposal[me] != proposal[LEADER(me)] &&
       !(gone[LEADER(me)] & ~gone[me]) && LOWEST(proposal[LEADER(me)]) == LEADER(me) ->
       proposal[me] = proposal[LEADER(me)] }
  :: d_step { IN(up, me) && proposal[me] != ALL && answer[me] != proposal[me] ->
       stop_epoch(me); answer[me] = proposal[me] }
  :: d_step {
       IN(up, me) && LEADER(me) == me && proposal[me] == ALIVE(me) && proposal[me] != ALL &&
       decided[me] != proposal[me] && ALL_OF(proposal[me], answer, proposal[me]) ->
       if
#ifndef NO_MAJORITY
       :: COUNT(ALIVE(me)) <= COUNT(gone[me] & ~dead[me]) -> give_up(me)
#endif
       :: else -> decided[me] = proposal[me]
       fi }
  :: d_step { IN(up, me) && LEADER(me) != me && decided[me] != proposal[me] &&
       answer[me] == proposal[me] && decided[LEADER(me)] == proposal[me] -> decided[me] = proposal[me] }
  /* The new engine needs every member. Each then takes the result of one that has it. */
  :: d_step { IN(up, me) && proposal[me] != ALL && levelled[me] != proposal[me] &&
       ALL_OF(proposal[me], decided, proposal[me]) && ALL_OF(proposal[me], answer, proposal[me]) &&
       !(proposal[me] & ~up) ->
#ifndef NO_LEVELLING
       result[me] = (IN(proposal[me], DONOR(proposal[me])) -> result[DONOR(proposal[me])] : 0);
#endif
       levelled[me] = proposal[me]; running[me] = proposal[me]; check() }
  /* The call can finish here once every member has made it in this epoch, whatever they do next. */
  :: d_step { IN(up, me) && running[me] && !result[me] &&
       (running[me] == ALL || ALL_OF(running[me], levelled, running[me])) ->
       result[me] = running[me]; check() }
  od
}

init {
  atomic { run rank(0); run rank(1); run rank(2) }
  byte victim, witness;
  do
  :: atomic { faults < LOSSES -> faults++; select(victim : 0 .. N - 1);
       if
       :: give_up(victim)
       :: select(witness : 0 .. N - 1);
          gone[witness] = gone[witness] | (victim != witness && IN(up, witness) -> BIT(victim) : 0)
       :: select(witness : 0 .. N - 1);
          if
          :: victim != witness && !(BIT(victim) & ~up) && !(BIT(witness) & ~up) ->
             gone[victim] = gone[victim] | ALL & ~BIT(victim);
             gone[witness] = gone[witness] | BIT(victim)
          :: else
          fi
       fi; victim = 0; witness = 0 }
  :: timeout -> break
  od;
  skip;
  d_step {
    FOR(r) {
      /* One that waits for a peer which has disowned it is told, or times out: a further fault. */
      ok = !IN(up, r) || result[r];
      FOR(q) { ok = ok || (IN(up & ALIVE(r), q) && (IN(gone[q], r) || LEADER(q) != LEADER(r))) }
      assert(ok)
    }
    skip
  }
}
