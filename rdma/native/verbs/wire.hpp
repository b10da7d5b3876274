// What the two ends of a link agree on. Both are little-endian.
#pragma once

#include <cstdint>

#include "rdma/native/fabric.hpp"

namespace rdma::verbs {

inline constexpr uint8_t kWireVersion = 1;

// A lane is one queue pair to a peer. Lane 0 carries notices; the others carry only stripes.
inline constexpr uint32_t kMaxLanes = 32;
using LaneMask = uint32_t;

// Notices travel in the slots of a ring. A slot starts with the mask of the lanes whose flags it
// must wait for, and goes on with notices, each after a byte that gives its length. It costs one
// credit, and one receive on lane 0 and on each lane of its mask.
inline constexpr uint32_t kRingSlots = 64;
inline constexpr uint32_t kSlotBytes = 256;
inline constexpr uint32_t kRingBytes = kRingSlots * kSlotBytes;
static_assert(sizeof(LaneMask) + 1 + kMaxNoticeBytes <= kSlotBytes);

// Credits go back with the next slot, or by themselves once this many are owed.
inline constexpr uint32_t kCreditBatch = kRingSlots / 2;

// The immediate of a write on lane 0.
struct Immediate {
  uint32_t slot_bytes = 0;  // zero if it only returns credits
  uint32_t credits = 0;
  Wake wakes = Wake::always;  // the least arming that it must wake

  uint32_t pack() const { return slot_bytes | credits << 12 | static_cast<uint32_t>(wakes) << 24; }
  static Immediate unpack(uint32_t bits) {
    return {bits & 0xfff, bits >> 12 & 0xfff, static_cast<Wake>(bits >> 24 & 3)};
  }
};

// Each side sends one hello, and `ready` once its queue pairs can receive. After an interruption
// both do that again for new queue pairs, with `resume` for the hello. A failure is followed by
// its reason.
enum class Setup : char { hello = 'H', resume = 'A', ready = 'R', failure = 'X' };

struct PortAddress {
  uint8_t gid[16];
  uint32_t max_message_bytes;
  uint16_t lid;
  uint8_t mtu;  // an ibv_mtu
  uint8_t is_roce;
  uint32_t needs_global_route;
};

struct Hello {
  uint8_t version;
  uint8_t rails;
  uint16_t queue_pairs;  // on each rail; lane i is on rail i % rails
  uint32_t first_packet;
  uint64_t ring_address;
  uint32_t ring_keys[kMaxRails];
  PortAddress ports[kMaxRails];
  uint32_t queue_pair_numbers[kMaxLanes];
};

struct Resume {
  Hello hello;
  uint32_t immediates[kMaxLanes];  // how many each lane in use has ever received
};

}  // namespace rdma::verbs
