/* Staleness 0 (native/allreduce/lockstep.cpp): two slots used in turn need no credits.
 *
 * Each rank writes its value in two halves, announces it, and reads every peer's in place.
 * Define SLOTS as 1 to see why one slot is not enough.
 */
#define RANKS 3
#define STEPS 4
#ifndef SLOTS
#define SLOTS 2
#endif
#define WORD(rank, half) words[((rank) * SLOTS + step % SLOTS) * 2 + (half)]

byte words[RANKS * SLOTS * 2];
byte announced[RANKS];

active [RANKS] proctype rank() {
  byte step, peer;
  for (step : 1 .. STEPS) {
    WORD(_pid, 0) = step;
    WORD(_pid, 1) = step;
    announced[_pid] = step;
    for (peer : 0 .. RANKS - 1) {
      announced[peer] >= step;
      assert(WORD(peer, 0) == step);
      assert(WORD(peer, 1) == step)
    }
  }
}
