// Copies of other ranks' rows. A copy is what its owner last sent, plus the increments that this
// rank has sent and that the owner had not seen by then.
#pragma once

#include <deque>
#include <vector>

#include "ssp_coll/native/table/arithmetic.hpp"
#include "ssp_coll/native/table/row_store.hpp"

namespace ssp::table {

// Set in a request's row id to say that the row is no longer cached.
inline constexpr uint64_t kForgetBit = uint64_t{1} << 63;

// Row ids, and `stride` bytes for each.
struct Batch {
  const uint64_t* rows;
  const std::byte* data;
  size_t count;
  size_t stride;

  const std::byte* at(size_t index) const { return data + index * stride; }
};

class Cache {
 public:
  Cache(const Shape&, int rank, size_t budget);

  // The row's slot. If the row must be fetched, the slot is pinned. Returns kNoSlot if all are.
  // A row that is fetched for `one_use` is given up as soon as it changes.
  Slot open(uint64_t row, bool one_use);
  bool pinned(Slot slot) const { return store_.tag(slot) & kPinned; }
  void unpin(Slot);
  bool fetching() const { return fetching_ > 0; }
  bool fetching(Slot slot) const { return store_.tag(slot) & kFetching; }
  const std::byte* value(Slot slot) const { return store_.data(slot); }

  [[gnu::always_inline]] void prefetch_ahead(const uint64_t* rows, size_t count) const {
    store_.prefetch_ahead(rows, count);
  }

  void add_sent(const Batch& deltas);
  // Takes in an owner's replies or pushes. `unseen` are the increments that crossed them.
  void update(const Batch& values, bool replies, const std::vector<Batch>& unseen);

  // What the owner has yet to be asked, in order.
  std::deque<uint64_t>& requests(int owner) { return requests_[owner]; }

 private:
  // A slot's tag has these flags, and above them the number of pushes since it was last read.
  enum : uint32_t { kFetching = 1, kPinned = 2, kRead = 4, kReplaced = 8, kUnreadPush = 16 };

  void evict();
  void forget(Slot);
  bool accepts(Slot, bool reply);

  const Shape shape_;
  RowArithmetic arithmetic_;
  RowStore store_;
  std::vector<std::deque<uint64_t>> requests_;
  std::vector<Slot> replaced_;
  Slot hand_ = 0;
  Slot pinned_ = 0;
  Slot fetching_ = 0;
};

}  // namespace ssp::table
