/* The relay of a large contribution: one writer and two readers. Any piece may go without a cell.
 * NO_CREDITS lets the writer refill a cell whenever it likes. */

#define CELLS 2
#define PIECES 5
#define READERS 2

byte cell[CELLS];
chan notices[READERS] = [PIECES] of { byte, bool };
chan credits = [READERS * PIECES] of { byte, byte };

active proctype writer() {
  byte piece = 1, filled, released[READERS], reader, count;
  bool relayed;
  do
  :: credits ? reader, count -> released[reader] = count
  :: piece <= PIECES ->
     if
     :: relayed = false
#ifdef NO_CREDITS
     :: true ->
#else
     :: filled - released[0] < CELLS && filled - released[1] < CELLS ->
#endif
        cell[filled % CELLS] = piece;
        filled++;
        relayed = true
     fi;
     notices[0] ! piece, relayed;
     notices[1] ! piece, relayed;
     piece++
  :: piece > PIECES -> break
  od
}

active [READERS] proctype readers() {
  byte me = _pid - 1, piece, released;
  bool relayed;
  do
  :: piece < PIECES ->
     notices[me] ? piece, relayed;
     if
     :: relayed ->
        assert(cell[released % CELLS] == piece);
        released++;
        credits ! me, released
     :: else
     fi
  :: else -> break
  od
}
