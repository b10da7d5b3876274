// A rank as the server of its shard: who caches which row, and what each of them is still owed.
#pragma once

#include <optional>
#include <vector>

#include "ssp_coll/native/table/arithmetic.hpp"
#include "ssp_coll/native/table/index_set.hpp"
#include "ssp_coll/native/table/order.hpp"
#include "ssp_coll/native/table/prefetch.hpp"
#include "ssp_coll/native/table/shard.hpp"

namespace ssp::table {

// Rows are named by their index in the shard.
class Owner {
 public:
  explicit Owner(std::shared_ptr<Shard>);

  const std::shared_ptr<Shard>& shard() const { return shard_; }
  std::byte* row(uint64_t index) const { return first_row_ + index * row_bytes_; }
  [[gnu::always_inline]] void prefetch(uint64_t index) const {
    prefetch_row(row(index), row_bytes_);
    __builtin_prefetch(&cached_by_[index * reader_bytes_]);
  }
  void add(uint64_t index, const std::byte* delta, int writer);
  void assign(uint64_t index, const std::byte* value);

  void fetch(int reader, uint64_t index);
  void forget(int reader, uint64_t index);

  // All that `rank` added before `position` is in the shard.
  void note_position(int rank, Position position);
  Position position_of(int rank) const { return positions_[rank]; }
  int slowest() const { return slowest_; }
  // How far the shard is complete.
  Position floor() const { return positions_[slowest_]; }

  // Each appends up to `most` rows, whose present values must then be sent to the reader.
  void take_replies(int reader, size_t most, std::vector<uint64_t>& indices);
  void take_pushes(int reader, size_t most, std::vector<uint64_t>& indices);
  // How far the reader's cached rows are complete once it has all that was taken.
  Position pushed(int reader) const { return readers_[reader].pushed; }

 private:
  struct Reader {
    IndexSet wanted;
    IndexSet changed;
    Position pushed;
    // One pass over `changed` is made for each rise of the floor, so busy rows cannot prolong it.
    std::optional<Position> pass;
    uint64_t cursor;
  };

  uint8_t& reader_bits(uint64_t index, int reader) {
    return cached_by_[index * reader_bytes_ + reader / 8];
  }
  void mark_changed(uint64_t index, int except);

  std::shared_ptr<Shard> shard_;
  std::byte* const first_row_;
  const size_t row_bytes_;
  RowArithmetic arithmetic_;
  const size_t reader_bytes_;
  Zeroed<uint8_t> cached_by_;  // for each row, a bit for each rank
  std::vector<Reader> readers_;
  std::vector<Position> positions_;
  int slowest_ = 0;
};

}  // namespace ssp::table
