// The receiving half of a link: it hands out each slot's notices once its stripes have landed.
#pragma once

#include "rdma/native/verbs/connection.hpp"

#ifdef RDMA_HAS_VERBS

namespace rdma::verbs {

class Inbox {
 public:
  // These take the immediates of lane 0 and of the other lanes. They throw TransportError if the
  // peer breaks the protocol, as does `deliver`.
  void on_slot(const Immediate&);
  void on_flag(uint32_t lane);

  // Returns the number of slots that it has freed.
  uint32_t deliver(const Connection&, int peer, Receiver&);

  bool empty() const { return delivered_ == arrived_; }
  bool awaits_stripes(const Connection& connection) const {
    return !empty() && !next_has_landed(connection);
  }
  // Whether `deliver` has work that a rank which is armed with `wake` must not sleep on.
  bool must_wake(const Connection&, Wake wake) const;

 private:
  LaneMask awaited_lanes(const Connection&) const;
  bool next_has_landed(const Connection&) const;

  uint32_t arrived_ = 0, delivered_ = 0;  // both wrap around
  uint16_t slot_bytes_[kRingSlots] = {};
  uint8_t flags_[kMaxLanes] = {};  // those that no delivered slot has used yet
  LaneMask flagged_ = 0;
  Wake wakes_ = Wake::always;
};

}  // namespace rdma::verbs

#endif
