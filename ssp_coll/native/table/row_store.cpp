#include "ssp_coll/native/table/row_store.hpp"

#include <algorithm>
#include <utility>

namespace ssp::table {

Slot RowStore::capacity_for(size_t budget, size_t bytes_each, uint64_t needed) {
  constexpr uint64_t kMostSlots = 1 << 30;
  const uint64_t fitting = budget / (bytes_each + kIndexBytesPerRow);
  return std::clamp<uint64_t>(std::min(fitting, needed), 1, kMostSlots);
}

RowStore::RowStore(Slot capacity, size_t row_bytes)
    : capacity_(capacity),
      row_bytes_(row_bytes),
      entries_(capacity + 1),
      buckets_(2 * size_t{capacity}),
      data_(capacity * row_bytes) {
  entries_.ask_for_huge_pages();
  buckets_.ask_for_huge_pages();
  data_.ask_for_huge_pages();
}

Slot RowStore::insert(uint64_t row) {
  // With few rows in a bucket, the first is usually the one that is wanted.
  if (++size_ > bucket_count_ / 4 && bucket_count_ <= capacity_) double_buckets();
  const Slot slot = free_ == kNoSlot ? size_ : std::exchange(free_, entries_[free_].next);
  entries_[slot] = {row, kNoSlot, 0};
  link(slot);
  return slot;
}

void RowStore::erase(Slot slot) {
  Slot* pointer = &bucket(entries_[slot].row);
  while (*pointer != slot) pointer = &entries_[*pointer].next;
  *pointer = std::exchange(entries_[slot].next, free_);
  free_ = slot;
  --size_;
}

void RowStore::link(Slot slot) {
  entries_[slot].next = std::exchange(bucket(entries_[slot].row), slot);
}

void RowStore::double_buckets() {
  const uint32_t old_count = std::exchange(bucket_count_, 2 * bucket_count_);
  for (uint32_t index = 0; index < old_count; ++index) {
    Slot slot = std::exchange(buckets_[index], kNoSlot);
    while (slot != kNoSlot) link(std::exchange(slot, entries_[slot].next));
  }
}

}  // namespace ssp::table
