// The messages between two ranks of a table, and the credits that bound them.
#pragma once

#include <deque>

#include "ssp_coll/native/engine/channel.hpp"

namespace ssp::table {

// A payload is `count` row ids and then, from a multiple of kAlignment, a row or delta for each.
enum class Topic : uint8_t {
  credit,       // nothing but `consumed`; not counted as a message
  positions,    // no payload
  remark,       // `count` bytes of text, once for each flush
  requests,     // ids only
  increments,   // with deltas
  assignments,  // with values, in the dtype of deltas
  replies,      // with rows
  pushes,       // with rows
};

inline constexpr size_t kAlignment = 64;

constexpr size_t aligned(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// Credits travel in order with the rest, since they also say which increments a row includes.
struct Message {
  NoticeHeader header;
  Topic topic;
  uint8_t spare[3];
  uint32_t count;
  uint64_t offset;    // of the payload, for Channel::payload
  uint64_t consumed;  // messages of the receiver that the sender is done with
  Position covered;   // the receiver now has all that the sender added before this
  Position pushed;    // the receiver's copies of the sender's rows are now complete up to this
};

// A ring of payloads for one peer. They stay readable here until the peer has consumed them.
class Outbox {
 public:
  struct Entry {
    Topic topic;
    uint32_t count;
    size_t offset;
    size_t bytes;
  };

  static constexpr size_t kMostMessages = 32;
  // A ring holds this many of the largest payload. Less than one of those is ever left without a
  // credit, so there is room again once the peer has caught up, however the ring is cut.
  static constexpr size_t kLargestPerRing = 4;

  explicit Outbox(size_t largest) : largest_(largest) {}

  // Whether any payload would fit at `next_offset`.
  bool has_room() const {
    if (entries_.empty()) return true;
    if (entries_.size() == kMostMessages) return false;
    const size_t begin = next_offset(), oldest = entries_.front().offset;
    return begin > oldest || begin + largest_ <= oldest;
  }

  size_t next_offset() const {
    if (entries_.empty()) return 0;
    const size_t end = entries_.back().offset + entries_.back().bytes;
    return end + largest_ <= kLargestPerRing * largest_ ? end : 0;
  }

  // Even an empty payload takes up room, so that a full ring cannot look like an empty one.
  static size_t room_for(size_t bytes) { return aligned(bytes + (bytes == 0)); }

  void add(Topic topic, uint32_t count, size_t bytes) {
    entries_.push_back({topic, count, next_offset(), room_for(bytes)});
  }

  void release(uint64_t consumed) {
    if (consumed - released_ > entries_.size()) {
      throw rdma::TransportError("a credit arrived for a message that was never sent");
    }
    for (; released_ < consumed; ++released_) entries_.pop_front();
  }

  const std::deque<Entry>& unconsumed() const { return entries_; }
  uint64_t released() const { return released_; }

 private:
  size_t largest_;
  std::deque<Entry> entries_;
  uint64_t released_ = 0;
};

}  // namespace ssp::table
