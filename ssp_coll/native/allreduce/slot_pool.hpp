// The slots of one segment, counted by reference, so that a value can be kept and sent uncopied.
#pragma once

#include <stdexcept>

#include "ssp_coll/native/allreduce/layout.hpp"

namespace ssp {

inline constexpr int kNoSlot = -1;

class SlotPool {
 public:
  // Whole slots come last, which keeps them free for buffer() where possible.
  SlotPool(const Layout& layout, const Layout::Part& part)
      : offsets_(part.scratch), first_whole_(part.scratch.size()) {
    for (size_t slot = 0; part.offset != kNowhere && slot < layout.whole_slots; ++slot) {
      offsets_.push_back(layout.whole_slot(slot) + part.offset);
    }
    references_.resize(offsets_.size());
  }

  int whole(int index) const { return first_whole_ + index; }
  size_t offset(int slot) const { return offsets_[slot]; }
  unsigned references(int slot) const { return references_[slot]; }

  int acquire() {
    for (size_t slot = 0; slot < references_.size(); ++slot) {
      if (references_[slot] == 0) return retain(slot);
    }
    throw std::logic_error("a segment ran out of slots");
  }
  int retain(int slot) {
    ++references_[slot];
    return slot;
  }
  void drop(int& slot) {
    if (slot != kNoSlot) --references_[slot];
    slot = kNoSlot;
  }

 private:
  std::vector<size_t> offsets_;
  std::vector<unsigned> references_;
  int first_whole_;
};

}  // namespace ssp
