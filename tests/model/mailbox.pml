/* The mailbox protocol at staleness above 0 (native/allreduce/stale.cpp), between two ranks.
 *
 * A payload is two words that are written and read one at a time, so a torn read shows. Under
 * ONCE, contribution k is the bit k - 1, so a lost or doubled one shows. Between calls a rank may
 * compute for ever, and its engine then runs only when it is woken.
 *
 * A value's notice carries the credit that is due, which with LARGE goes ahead of it.
 * Define NO_CREDITS or NO_WAKING to take that part of the protocol out.
 */
#define CALLS 4
#define STALENESS 1
#define WINDOW 2
#define FOREVER 255
#define peer (1 - _pid)
#define WORD(rank, turn, half) words[(rank) * 2 * WINDOW + (turn) % WINDOW * 2 + (half)]
#define needed (clock[_pid] == FOREVER -> FOREVER : \
                (clock[_pid] > STALENESS -> clock[_pid] - STALENESS : 1))
#define least (heard == FOREVER -> calls[peer] : needed)
#define has_unsent (sent_clock < clock[_pid])

mtype = { value, credit };
chan notices[2] = [2 * (CALLS + 1)] of { mtype, byte, byte }; /* with a clock, and a credit */
byte words[4 * WINDOW];
byte clock[2];
byte calls[2];
bool rung[2];

inline read(turn) {
  first = WORD(_pid, turn, 0);
  assert(first == WORD(_pid, turn, 1));
}

inline count_unread() {
  do
  :: released < received -> read(released);
     d_step { assert((counted & first) == 0); counted = counted | first; released++; first = 0 }
  :: else -> break
  od
}

inline return_credit() {
  if
  :: credited < released -> atomic { notices[peer] ! credit, 0, released - credited; credited = released }
  :: else
  fi
}

inline take_credit() {
  acknowledged = acknowledged + first;
  first = 0
}

inline serve() {
  rung[_pid] = false;
  do
  :: atomic { notices[_pid] ? value, heard, first -> received++; take_credit() }
  :: atomic { notices[_pid] ? credit, _, first -> take_credit() }
  :: empty(notices[_pid]) -> break
  od;
#ifdef ONCE
  if :: received - released >= WINDOW -> count_unread() :: else fi;
#else
  released = (received > 0 -> received - 1 : 0);
#endif
  if :: received - credited >= WINDOW -> return_credit() :: else fi;
  if
#ifdef NO_CREDITS
  :: has_unsent ->
#else
  :: has_unsent && sent - acknowledged < WINDOW ->
#endif
#ifdef LARGE
     return_credit();
#endif
     WORD(peer, sent, 0) = unsent;
     WORD(peer, sent, 1) = unsent;
     atomic {
       sent++;
       sent_clock = clock[_pid];
       notices[peer] ! value, sent_clock, released - credited;
       credited = released;
#ifndef NO_WAKING
       rung[peer] = rung[peer] || sent - acknowledged >= WINDOW;
#endif
#ifdef ONCE
       unsent = 0
#endif
     }
  :: else
  fi
}

active [2] proctype rank() {
  byte unsent, sent, sent_clock, acknowledged;  /* the outgoing edge */
  byte received, released, credited, heard;     /* the incoming one */
  byte counted, first;
  bool idle;  /* computes for ever */

end_computing:
  do
  :: rung[_pid] || (has_unsent && len(notices[_pid]) > 0) -> serve()
  :: clock[_pid] != FOREVER && !idle ->
     if
     :: calls[_pid] < CALLS ->
        d_step {
#ifdef ONCE
          unsent = unsent | 1 << calls[_pid];
#else
          unsent = calls[_pid] + 1;
#endif
          calls[_pid]++;
          clock[_pid] = calls[_pid]
        }
     :: calls[_pid] > 0 -> clock[_pid] = FOREVER
     fi;
     serve();
end_waiting:
     do
     :: heard >= needed -> break
     :: heard < needed && len(notices[_pid]) > 0 -> serve()
     /* Once all is still, a wait is left only if the peer has not made the call. */
     :: timeout && heard < needed && clock[peer] >= needed -> assert(false)
     od;
#ifdef ONCE
     count_unread();
     assert((counted & (counted + 1)) == 0);  /* contributions 1 to c, and no others */
     assert(counted + 1 >= 1 << least);
#else
     read(received - 1);
     d_step {
       assert(first >= counted && first >= least);
       counted = first;
       first = 0
     }
#endif
  :: !idle -> idle = true
  /* A bound, not a delay: nothing stays unsent because the reader is busy. */
  :: timeout && has_unsent -> assert(false)
  od
}
