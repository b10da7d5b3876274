#include "rdma/native/verbs/inbox.hpp"

#ifdef RDMA_HAS_VERBS

#include <algorithm>
#include <cstring>

namespace rdma::verbs {
namespace {

void expect(bool holds) {
  if (!holds) throw TransportError("the peer sent a malformed notice, or one without credit");
}

}  // namespace

void Inbox::on_slot(const Immediate& immediate) {
  expect(arrived_ - delivered_ < kRingSlots && immediate.slot_bytes > sizeof(LaneMask) &&
         immediate.slot_bytes <= kSlotBytes);
  wakes_ = empty() ? immediate.wakes : std::min(wakes_, immediate.wakes);
  slot_bytes_[arrived_++ % kRingSlots] = immediate.slot_bytes;
}

void Inbox::on_flag(uint32_t lane) {
  expect(++flags_[lane] <= kRingSlots);
  flagged_ |= LaneMask{1} << lane;
}

LaneMask Inbox::awaited_lanes(const Connection& connection) const {
  LaneMask lanes;
  std::memcpy(&lanes, connection.incoming_slot(delivered_), sizeof lanes);
  return lanes;
}

bool Inbox::next_has_landed(const Connection& connection) const {
  return !empty() && (awaited_lanes(connection) & ~flagged_) == 0;
}

bool Inbox::must_wake(const Connection& connection, Wake wake) const {
  return wake >= wakes_ && next_has_landed(connection);
}

uint32_t Inbox::deliver(const Connection& connection, int peer, Receiver& receiver) {
  const uint32_t first = delivered_;
  for (; next_has_landed(connection); ++delivered_) {
    for (LaneMask lanes = awaited_lanes(connection); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      if (--flags_[lane] == 0) flagged_ &= ~(LaneMask{1} << lane);
    }
    std::string_view rest(reinterpret_cast<const char*>(connection.incoming_slot(delivered_)),
                          slot_bytes_[delivered_ % kRingSlots]);
    rest.remove_prefix(sizeof(LaneMask));
    while (!rest.empty()) {
      const size_t length = static_cast<uint8_t>(rest.front());
      expect(length > 0 && length <= kMaxNoticeBytes && length < rest.size());
      receiver.on_notice(peer, rest.substr(1, length));
      rest.remove_prefix(1 + length);
    }
  }
  return delivered_ - first;
}

}  // namespace rdma::verbs

#endif
