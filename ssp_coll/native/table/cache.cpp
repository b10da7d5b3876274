#include "ssp_coll/native/table/cache.hpp"

namespace ssp::table {
namespace {

// A row that nobody reads any more would otherwise be pushed until something evicts it.
constexpr uint32_t kMostUnreadPushes = 16;

}  // namespace

Cache::Cache(const Shape& shape, int rank, size_t budget)
    : shape_(shape),
      arithmetic_(shape),
      store_(RowStore::capacity_for(budget, shape.row_bytes() + sizeof(uint64_t),  // and a request
                                    shape.rows - shape.shard_rows(rank)),
             shape.row_bytes()),
      requests_(shape.ranks) {}

Slot Cache::open(uint64_t row, bool one_use) {
  if (const Slot slot = store_.find(row)) {
    if (!one_use) store_.tag(slot) = store_.tag(slot) % kUnreadPush | kRead;
    return slot;
  }
  if (pinned_ == store_.capacity()) return kNoSlot;
  if (store_.full()) evict();
  const Slot slot = store_.insert(row);
  store_.tag(slot) = kFetching | kPinned | (one_use ? kMostUnreadPushes * kUnreadPush : 0);
  ++pinned_;
  ++fetching_;
  requests_[shape_.home(row).owner].push_back(row);
  return slot;
}

void Cache::unpin(Slot slot) {
  pinned_ -= pinned(slot);
  store_.tag(slot) &= ~kPinned;
}

// Second chance: the hand spares a row that was read since it last came by.
void Cache::evict() {
  for (;;) {
    hand_ = hand_ < store_.capacity() ? hand_ + 1 : 1;
    uint32_t& tag = store_.tag(hand_);
    if (!(tag & (kPinned | kRead))) return forget(hand_);
    tag &= ~kRead;
  }
}

void Cache::forget(Slot slot) {
  const uint64_t row = store_.row(slot);
  requests_[shape_.home(row).owner].push_back(row | kForgetBit);
  store_.erase(slot);
}

void Cache::add_sent(const Batch& deltas) {
  for (size_t index = 0; index < deltas.count; ++index) {
    prefetch_ahead(deltas.rows + index, deltas.count - index);
    const Slot slot = store_.find(deltas.rows[index]);
    if (slot == kNoSlot || fetching(slot)) continue;
    arithmetic_.add(store_.data(slot), store_.data(slot), deltas.at(index));
  }
}

bool Cache::accepts(Slot slot, bool reply) {
  uint32_t& tag = store_.tag(slot);
  // A push cannot stand in for a reply. It may be from before the row was forgotten, and what
  // changed while it was forgotten is never pushed.
  if (reply != fetching(slot)) return false;
  if (reply) {
    tag &= ~kFetching;
    --fetching_;
  } else if (tag < kMostUnreadPushes * kUnreadPush) {
    tag += kUnreadPush;
  } else if (!pinned(slot)) {
    forget(slot);
    return false;
  }
  return true;
}

void Cache::update(const Batch& values, bool replies, const std::vector<Batch>& unseen) {
  replaced_.clear();
  for (size_t index = 0; index < values.count; ++index) {
    prefetch_ahead(values.rows + index, values.count - index);
    if (index + kLookAhead < values.count)
      prefetch_row(values.at(index + kLookAhead), values.stride);
    const Slot slot = store_.find(values.rows[index]);
    if (slot == kNoSlot || !accepts(slot, replies)) continue;
    std::memcpy(store_.data(slot), values.at(index), values.stride);
    if (unseen.empty()) continue;
    store_.tag(slot) |= kReplaced;
    replaced_.push_back(slot);
  }
  if (replaced_.empty()) return;
  for (const Batch& deltas : unseen) {
    for (size_t index = 0; index < deltas.count; ++index) {
      const Slot slot = store_.find(deltas.rows[index]);
      if (slot == kNoSlot || !(store_.tag(slot) & kReplaced)) continue;
      arithmetic_.add(store_.data(slot), store_.data(slot), deltas.at(index));
    }
  }
  for (Slot slot : replaced_) store_.tag(slot) &= ~kReplaced;
}

}  // namespace ssp::table
