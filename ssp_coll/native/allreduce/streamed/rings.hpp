// How a streamed array is cut into pieces, and how many slots its rings and whole arrays take.
#pragma once

#include "ssp_coll/native/allreduce/streamed/tree.hpp"

namespace ssp {

// The same on all ranks, wherever their arrays are.
struct RingShape {
  RingShape(const Program&, const Spec&);

  size_t piece;   // elements
  size_t window;  // pieces in a ring; a power of two
};

// The rings that a rank writes for one segment: the one for its parent first, if it has that.
struct OwnRings {
  OwnRings(const Tree&, const Spec&, bool on_gpu);

  size_t up;
  size_t down;
};

// Whole slots, without one for buffer().
size_t streamed_whole_slots(const Spec&);
// What a streamed name may hold in all, which decides whether buffer() gets a slot.
size_t streamed_budget(const Spec&, size_t array_bytes);

}  // namespace ssp
