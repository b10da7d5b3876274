/* Waves of pieces above staleness 0 (native/allreduce/streamed/), for one segment.
 *
 * Rank 0 is the root of a star of three. A slot is marked while somebody has yet to read it, so one
 * that is reused too soon shows. Call k of rank r contributes one bit, so a lost or doubled one
 * shows. A rank may stop calling at any point, and its engine then runs only while it is attentive.
 *
 * Define NO_CREDITS, NO_ATTENTION or NO_SETTING_ASIDE to take that part of the protocol out.
 */
#define RANKS 3
#define CALLS 2
#define STALENESS 1
#define PIECES 2
#ifndef WINDOW
#define WINDOW 1
#endif
#ifndef DEPTH /* of the rings that lead down */
#define DEPTH WINDOW
#endif
#define FOREVER 7
#define me _pid
#define min(a, b) ((a) < (b) -> (a) : (b))
#define FIRST(rank, count) (((1 << (count)) - 1) << CALLS * (rank))

/* An edge's ring, named by the rank that is not the root. */
typedef Ring { bool unread[DEPTH]; byte bits[DEPTH]; byte clock[DEPTH] };
Ring up[RANKS], down[RANKS];
byte clock[RANKS], calls[RANKS], released[RANKS];
bool calling[RANKS];

#define is_root (me == 0)
#define acknowledged come_down
#ifdef NO_CREDITS
#define has_credit true
#else
#define has_credit \
  (sent - acknowledged < WINDOW && (sent - released[me] < WINDOW || PIECES <= DEPTH))
#endif

#define needed (clock[me] > STALENESS -> clock[me] - STALENESS : 1)
#define awaited (clock[me] == FOREVER -> FOREVER : needed)
#define slowest min(clock[0], min(clock[1], clock[RANKS - 1]))
#define in_wave (come_down < offered || (!is_root && sent < offered))
#define wants_wave (!in_wave && clock[me] > level)
#define has_room (released[me] == come_down || come_down - released[me] + PIECES <= DEPTH)
#ifdef NO_ATTENTION
#define attentive calling[me]
#else
#define attentive (calling[me] || in_wave || wants_wave)
#endif
#ifdef NO_SETTING_ASIDE
#define in_the_way false
#else
#define in_the_way ((wants_wave && !has_room) || PIECES > DEPTH)
#endif
#define can_deliver \
  (calling[me] && (clock[me] == FOREVER -> level == FOREVER : heard[delivered] >= needed))

inline put(ring, size, number, value, least) {
  assert(!ring.unread[number % size]);
  ring.unread[number % size] = true;
  ring.bits[number % size] = value;
  ring.clock[number % size] = least
}

inline gather(ring, size, number) {
  assert((others[number % PIECES] & ring.bits[number % size]) == 0);
  others[number % PIECES] = others[number % PIECES] | ring.bits[number % size];
  ring.unread[number % size] = false;
  ring.bits[number % size] = 0;
  ring.clock[number % size] = 0
}

inline release() {
  do
  :: released[me] < come_down && !down[me].unread[released[me] % DEPTH] -> released[me]++
  :: else -> break
  od;
  skip
}

inline note_level(least) {
  heard[come_down % PIECES] = least;
  wave_level = min(wave_level, least);
  come_down++
}

inline end_wave() {
  level = (in_wave -> level : wave_level)
}

active [RANKS] proctype rank() {
  byte unsent, own, own_clock, level, wave_level;
  byte offered, sent, come_down, delivered;
  byte others[PIECES], heard[PIECES];
  byte peer, least, sum;
  bool stopped;

end:
  do
  :: d_step {
       !calling[me] && !stopped && calls[me] < CALLS && clock[me] != FOREVER ->
       unsent = unsent | 1 << CALLS * me + calls[me];
       calls[me]++;
       clock[me] = calls[me];
       calling[me] = true
     }
  :: d_step {
       !calling[me] && !stopped && clock[me] != FOREVER ->
       clock[me] = FOREVER;
       calling[me] = true
     }
  :: d_step { !calling[me] && !stopped -> stopped = true }

  :: d_step {
       attentive && wants_wave && has_room && (is_root || acknowledged == sent) ->
       own = unsent;
       unsent = 0;
       own_clock = clock[me];
       wave_level = own_clock;
       offered = offered + PIECES
     }
  :: d_step {
       attentive && !is_root && sent < offered && has_credit ->
       put(up[me], WINDOW, sent, own, own_clock);
       sent++;
       end_wave()
     }
  :: d_step {
       attentive && !is_root && come_down < offered && come_down - released[me] < DEPTH &&
       down[me].unread[come_down % DEPTH] ->
       least = down[me].clock[come_down % DEPTH];
       note_level(least);
       least = 0;
       end_wave()
     }
  :: d_step {
       attentive && released[me] < come_down && in_the_way ->
       gather(down[me], DEPTH, released[me]);
       release()
     }
  :: d_step {
       attentive && is_root && come_down < offered &&
       up[1].unread[come_down % WINDOW] && up[2].unread[come_down % WINDOW] ->
       for (peer : 1 .. 2) {
         sum = own | up[3 - peer].bits[come_down % WINDOW];
         least = min(own_clock, up[3 - peer].clock[come_down % WINDOW]);
         put(down[peer], DEPTH, come_down, sum, least)
       };
       least = min(up[1].clock[come_down % WINDOW], up[2].clock[come_down % WINDOW]);
       gather(up[1], WINDOW, come_down);
       gather(up[2], WINDOW, come_down);
       note_level(least);
       released[me]++;
       least = 0;
       peer = 0;
       sum = 0;
       end_wave()
     }

  :: d_step {
       can_deliver ->
       for (peer : released[me] + 1 .. come_down) {
         if
         :: (peer - 1) % PIECES == delivered -> gather(down[me], DEPTH, (peer - 1))
         :: else
         fi
       };
       release();
       /* Of each peer, contributions 1 to c and no others, for a c within the bound. */
       for (peer : 0 .. RANKS - 1) {
         least = (others[delivered] & FIRST(peer, CALLS)) >> CALLS * peer;
         assert((least & (least + 1)) == 0);
         assert(peer == me -> least == 0 : least + 1 >= 1 << min(needed, calls[peer]))
       };
       least = 0;
       peer = 0;
       delivered = (delivered + 1) % PIECES;
       calling[me] = delivered > 0
     }

  /* Once all is still, every rank has heard the least clock, and no call waits needlessly. */
  :: timeout && (level != slowest || (calling[me] && slowest >= awaited)) -> assert(false)
  od
}
