#pragma once

#include <limits>

#include "ssp_coll/native/table/zeroed.hpp"

namespace ssp::table {

// A set of the numbers below a limit, at one bit each. A second level skips the empty stretches.
class IndexSet {
 public:
  static constexpr uint64_t kEnd = std::numeric_limits<uint64_t>::max();

  explicit IndexSet(uint64_t limit)
      : groups_(limit / 4096 + 1), words_(groups_ * 64), occupied_(groups_) {}

  bool empty() const { return occupied_words_ == 0; }

  void insert(uint64_t index) {
    uint64_t& word = words_[index / 64];
    occupied_[index / 4096] |= bit(index / 64);
    occupied_words_ += word == 0;
    word |= bit(index);
  }

  void erase(uint64_t index) {
    uint64_t& word = words_[index / 64];
    if (!(word & bit(index)) || (word ^= bit(index)) != 0) return;
    occupied_[index / 4096] ^= bit(index / 64);
    --occupied_words_;
  }

  // The least member that is at least `from`, or kEnd. `from` is at most the limit.
  uint64_t next(uint64_t from) const {
    if (empty()) return kEnd;
    if (const uint64_t rest = words_[from / 64] & -bit(from)) return from / 64 * 64 + lowest(rest);
    uint64_t group = from / 4096;
    uint64_t later = occupied_[group] & (-bit(from / 64) << 1);
    while (later == 0) {
      if (++group == groups_) return kEnd;
      later = occupied_[group];
    }
    const uint64_t word = group * 64 + lowest(later);
    return word * 64 + lowest(words_[word]);
  }

 private:
  static uint64_t bit(uint64_t index) { return uint64_t{1} << index % 64; }
  static int lowest(uint64_t bits) { return __builtin_ctzll(bits); }

  uint64_t groups_;
  Zeroed<uint64_t> words_;
  Zeroed<uint64_t> occupied_;
  uint64_t occupied_words_ = 0;
};

}  // namespace ssp::table
