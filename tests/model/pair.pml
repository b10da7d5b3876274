/* Pieces between two ranks above staleness 0 (native/allreduce/streamed/pair.hpp), with `once`.
 *
 * Only the direction from `sender` to `reader` is here, and the sender runs as far ahead as it
 * likes. That leaves out the wait of the reader's flush for its own last pass. Each call contributes
 * one bit, so a lost or doubled one shows. Either rank may stop calling at any point. Its engine
 * then runs only while it is attentive or has been woken. The reader reads the sender's slots in
 * place, or with MAILBOX gets copies through a ring of one piece.
 *
 * Define NO_CREDITS, NO_ASKING, NO_ATTENTION, ONE_SLOT, EARLY_FLUSH or NO_ROUNDS to break a rule.
 */
#define PIECES 2
#define CALLS 3 /* in both rounds together */
#define FOREVER 7
#define NONE 2 /* no slot */
#ifdef MAILBOX
#define CAPACITY 1
#else
#define CAPACITY PIECES
#endif
#define BITS(calls) ((1 << (calls)) - 1)

typedef Piece { byte slots[2]; byte slot = NONE, sent_slot = NONE; byte clock, read_until };
Piece own[PIECES];
byte calls, clock, round, taken = PIECES, sent, pass_clock, acknowledged, asked;
byte first_round = CALLS; /* its calls, once it has been flushed */
bool sender_stopped;

typedef Arrival { byte slot, clock };
Arrival ring[PIECES];
byte come_down, released, wanted, delivered, reader_round;
byte heard[PIECES], total[PIECES];
bool held[PIECES], reading, flushing, reader_stopped;

#define next own[sent % PIECES]
#define has_piece (sent % PIECES == 0 -> next.clock > pass_clock : next.clock >= pass_clock)
#define being_read (acknowledged < own[taken].read_until -> own[taken].sent_slot : NONE)
#ifdef NO_CREDITS
#define has_credit true
#else
#define has_credit (sent - acknowledged < CAPACITY)
#endif
#ifdef NO_ATTENTION
#define sender_runs (taken < PIECES || clock == FOREVER)
#else
#define sender_runs true
#endif
#if defined(MAILBOX)
#define in_the_way true
#elif defined(NO_ASKING)
#define in_the_way false
#else
#define in_the_way (released < wanted)
#endif
#ifdef NO_ROUNDS
#define can_admit (come_down < sent)
#else
#define can_admit (come_down < sent && heard[come_down % PIECES] != FOREVER)
#endif
#define calls_before (reader_round == 0 -> 0 : first_round)

active proctype sender() {
end:
  do
  :: d_step {
       taken == PIECES && clock != FOREVER && calls < CALLS && !sender_stopped ->
       calls++;
       clock++;
       taken = 0
     }
  :: d_step {
       taken < PIECES ->
       if
       :: own[taken].slot == NONE ->
#ifdef ONE_SLOT
          own[taken].slot = 0;
#else
          own[taken].slot = (being_read == 0 -> 1 : 0);
#endif
          own[taken].slots[own[taken].slot] = 0
       :: else
       fi;
       own[taken].slots[own[taken].slot] = own[taken].slots[own[taken].slot] | 1 << calls - 1;
       own[taken].clock = clock;
       taken++
     }
  :: d_step {
       taken == PIECES && clock != FOREVER && round == 0 && !sender_stopped ->
       first_round = calls;
       clock = FOREVER;
       own[0].clock = FOREVER;
       own[1].clock = FOREVER
     }
  :: d_step {
       clock == FOREVER && !has_piece && (flushing || reader_round > 0) ->
       round++;
       clock = 0;
       pass_clock = 0;
       own[0].clock = 0;
       own[1].clock = 0
     }
  :: d_step { taken == PIECES && clock != FOREVER && !sender_stopped -> sender_stopped = true }

  :: d_step {
       sender_runs && has_piece && has_credit ->
       assert(sent - released < CAPACITY);
       pass_clock = (sent % PIECES == 0 -> next.clock : pass_clock);
       ring[sent % PIECES].slot = next.slot;
#ifdef EARLY_FLUSH
       ring[sent % PIECES].clock = next.clock;
#else
       ring[sent % PIECES].clock = (next.clock == FOREVER -> pass_clock : next.clock);
#endif
       next.sent_slot = next.slot;
       next.slot = NONE;
       next.read_until = sent + 1;
       sent++
     }
  :: d_step { sender_runs && has_piece && !has_credit && asked <= acknowledged -> asked = sent }
  :: d_step { sender_runs && acknowledged < released -> acknowledged = released }
  od
}

inline release() {
  do
  :: released < come_down && !held[released % PIECES] -> released++
  :: else -> break
  od;
  skip
}

inline gather(piece) {
  assert((total[piece] & own[piece].slots[ring[piece].slot]) == 0);
  total[piece] = total[piece] | own[piece].slots[ring[piece].slot];
  held[piece] = false;
  release()
}

active proctype reader() {
  byte oldest;

end:
  do
  :: d_step { !reading && !reader_stopped -> reading = true }
  :: d_step { !reading && !reader_stopped && reader_round == 0 -> reading = true; flushing = true }
  :: d_step { !reading && !reader_stopped -> reader_stopped = true }

  :: d_step { wanted < asked -> wanted = asked }
  :: d_step {
       (reading || in_the_way) && can_admit ->
       heard[come_down % PIECES] = ring[come_down % PIECES].clock;
       held[come_down % PIECES] = ring[come_down % PIECES].slot != NONE;
       come_down++;
       release()
     }
  :: d_step { released < come_down && in_the_way -> oldest = released % PIECES; gather(oldest); oldest = 0 }
  :: d_step {
       reading && !can_admit && (!flushing || heard[delivered] == FOREVER) ->
       if
       :: held[delivered] -> gather(delivered)
       :: else
       fi;
       /* Exactly the calls that the piece's clock stands for, and some more only before a flush. */
       assert((total[delivered] & total[delivered] + 1) == 0);
       if
       :: heard[delivered] == FOREVER ->
          assert(reader_round == 0 && total[delivered] == BITS(first_round))
       :: else -> assert(total[delivered] >= BITS(calls_before + heard[delivered]))
       fi;
       delivered = (delivered + 1) % PIECES;
       reading = delivered > 0;
       if
       :: flushing && !reading -> flushing = false; reader_round++; heard[0] = 0; heard[1] = 0
       :: else
       fi
     }

  /* Once all is still, nothing waits on the sender, and no flush waits needlessly. */
  :: timeout && (own[0].slot != NONE || own[1].slot != NONE || has_piece ||
                 (flushing && (clock == FOREVER || round > 0))) -> assert(false)
  od
}
