#include "ssp_coll/native/table/owner.hpp"

#include <algorithm>

namespace ssp::table {

Owner::Owner(std::shared_ptr<Shard> shard)
    : shard_(std::move(shard)),
      first_row_(shard_->at(0)),
      row_bytes_(shard_->shape.row_bytes()),
      arithmetic_(shard_->shape),
      reader_bytes_((shard_->shape.ranks + 7) / 8),
      cached_by_(shard_->rows * reader_bytes_),
      positions_(shard_->shape.ranks) {
  for (size_t rank = 0; rank < positions_.size(); ++rank) {
    readers_.push_back({IndexSet(shard_->rows), IndexSet(shard_->rows), {}, std::nullopt, 0});
  }
}

void Owner::add(uint64_t index, const std::byte* delta, int writer) {
  arithmetic_.add(row(index), row(index), delta);
  // The writer has made the same sum in its cache.
  mark_changed(index, writer);
}

void Owner::assign(uint64_t index, const std::byte* value) {
  arithmetic_.assign(row(index), value);
  mark_changed(index, -1);
}

void Owner::mark_changed(uint64_t index, int except) {
  for (int first = 0; first < static_cast<int>(readers_.size()); first += 8) {
    const unsigned spared = except >= first && except < first + 8 ? 1u << (except - first) : 0;
    for (unsigned bits = reader_bits(index, first) & ~spared; bits != 0; bits &= bits - 1) {
      readers_[first + __builtin_ctz(bits)].changed.insert(index);
    }
  }
}

void Owner::fetch(int reader, uint64_t index) {
  reader_bits(index, reader) |= 1 << reader % 8;
  readers_[reader].wanted.insert(index);
}

void Owner::forget(int reader, uint64_t index) {
  reader_bits(index, reader) &= ~(1 << reader % 8);
  readers_[reader].changed.erase(index);
}

void Owner::note_position(int rank, Position position) {
  if (!before(positions_[rank], position)) return;
  positions_[rank] = position;
  if (rank != slowest_) return;
  slowest_ = std::min_element(positions_.begin(), positions_.end(), before) - positions_.begin();
}

void Owner::take_replies(int rank, size_t most, std::vector<uint64_t>& indices) {
  Reader& reader = readers_[rank];
  for (uint64_t index = 0; indices.size() < most && !reader.wanted.empty();) {
    index = reader.wanted.next(index);
    reader.wanted.erase(index);
    reader.changed.erase(index);
    indices.push_back(index);
  }
}

void Owner::take_pushes(int rank, size_t most, std::vector<uint64_t>& indices) {
  Reader& reader = readers_[rank];
  if (!before(positions_[rank], kEnded)) return;
  if (!reader.pass) {
    if (!before(reader.pushed, floor())) return;
    reader.pass = floor();
    reader.cursor = 0;
  }
  while ((reader.cursor = reader.changed.next(reader.cursor)) != IndexSet::kEnd) {
    if (indices.size() == most) return;
    reader.changed.erase(reader.cursor);
    indices.push_back(reader.cursor);
  }
  reader.pushed = *reader.pass;
  reader.pass.reset();
  // The floor may have risen during this pass, and with no rows to send nobody asks again.
  if (indices.empty()) take_pushes(rank, most, indices);
}

}  // namespace ssp::table
