// This rank's increments that have not been sent yet: one sum for each row, queued by owner.
#pragma once

#include <vector>

#include "ssp_coll/native/table/arithmetic.hpp"
#include "ssp_coll/native/table/order.hpp"
#include "ssp_coll/native/table/row_store.hpp"

namespace ssp::table {

class Pending {
 public:
  Pending(const Shape&, size_t budget);

  // Null if the row has none.
  const std::byte* find(uint64_t row) const {
    const Slot slot = store_.empty() ? kNoSlot : store_.find(row);
    return slot == kNoSlot ? nullptr : store_.data(slot);
  }
  // Returns false if there is no room, and then makes everything due.
  bool add(uint64_t row, const std::byte* delta);
  // This rank has come to `position`, so everything is due.
  void reach(Position position);

  size_t due(int owner) const { return queues_[owner].due_until - queues_[owner].taken; }
  // Removes the owner's `count` oldest sums, and shows each to `use(row, delta)`.
  template <class Use>
  void take(int owner, size_t count, const Use& use) {
    Queue& queue = queues_[owner];
    for (queue.taken += count; count > 0; --count) {
      const Slot slot = queue.first;
      queue.first = store_.tag(slot);
      use(store_.row(slot), store_.data(slot));
      store_.erase(slot);
    }
    settle(queue);
  }
  // The position that the owner may be told, once it has all that was taken.
  Position covered(int owner) const { return queues_[owner].covered; }

 private:
  // A position, and how many sums were queued before it.
  struct Mark {
    Position position;
    uint64_t queued = 0;
  };
  // Linked through the store's tags. Of the marks that wait, the oldest and the newest are kept.
  struct Queue {
    Slot first = kNoSlot;
    Slot last = kNoSlot;
    uint64_t queued = 0;
    uint64_t due_until = 0;
    uint64_t taken = 0;
    Mark oldest, newest;
    Position covered;
  };

  static void settle(Queue&);

  const Shape shape_;
  const size_t delta_bytes_;
  RowArithmetic arithmetic_;
  RowStore store_;
  std::vector<Queue> queues_;
};

}  // namespace ssp::table
