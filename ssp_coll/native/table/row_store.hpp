// A fixed number of slots for rows, found by row id.
#pragma once

#include "ssp_coll/native/table/prefetch.hpp"
#include "ssp_coll/native/table/shape.hpp"
#include "ssp_coll/native/table/zeroed.hpp"

namespace ssp::table {

using Slot = uint32_t;
inline constexpr Slot kNoSlot = 0;

class RowStore {
 public:
  // An entry, and up to two buckets.
  static constexpr size_t kIndexBytesPerRow = 24;

  // How many rows of `bytes_each` fit in `budget`: at least one, and no more than are `needed`.
  static Slot capacity_for(size_t budget, size_t bytes_each, uint64_t needed);

  RowStore(Slot capacity, size_t row_bytes);

  Slot capacity() const { return capacity_; }
  bool empty() const { return size_ == 0; }
  bool full() const { return size_ == capacity_; }

  Slot find(uint64_t row) const {
    Slot slot = bucket(row);
    while (slot != kNoSlot && entries_[slot].row != row) slot = entries_[slot].next;
    return slot;
  }
  // For a loop that is at `rows[0]` and has `count` rows left. A row takes two steps to reach.
  [[gnu::always_inline]] void prefetch_ahead(const uint64_t* rows, size_t count) const {
    if (count <= 2 * kLookAhead) return;
    __builtin_prefetch(&bucket(rows[2 * kLookAhead]));
    const Slot likely = std::max<Slot>(bucket(rows[kLookAhead]), 1);
    __builtin_prefetch(&entries_[likely]);
    prefetch_row(data(likely), row_bytes_);
  }
  // The row must be absent and the store not full. Slots run from 1 to the capacity.
  Slot insert(uint64_t row);
  void erase(Slot);

  uint64_t row(Slot slot) const { return entries_[slot].row; }
  std::byte* data(Slot slot) const { return &data_[(slot - 1) * row_bytes_]; }
  // The user's own word, which starts at 0.
  uint32_t& tag(Slot slot) const { return entries_[slot].tag; }

 private:
  struct Entry {
    uint64_t row;
    Slot next;  // in its bucket, or among the free slots
    uint32_t tag;
  };

  Slot& bucket(uint64_t row) const { return buckets_[scatter(row) & (bucket_count_ - 1)]; }
  void link(Slot);
  void double_buckets();

  const Slot capacity_;
  const size_t row_bytes_;
  Zeroed<Entry> entries_;
  Zeroed<Slot> buckets_;
  Zeroed<std::byte> data_;
  uint32_t bucket_count_ = 1;  // follows the size, so that a nearly empty store stays compact
  Slot size_ = 0;
  Slot free_ = kNoSlot;
};

}  // namespace ssp::table
