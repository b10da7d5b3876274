// The device's resources for one peer: the notice ring and the lanes.
#pragma once

#include "rdma/native/verbs/lane.hpp"

#ifdef RDMA_HAS_VERBS

namespace rdma::verbs {

class Connection {
 public:
  Connection(Adapter&, uint32_t peer);

  Hello hello() const;
  // Connects the lanes that both sides have. Throws TransportError if the ports cannot talk.
  // After NoPath it can be called again.
  void connect(const Hello& remote);
  // Gives the halted and drained lanes new queue pairs. The rings stay as they are.
  Resume renew();

  // The lanes in use, in an order that both sides share and that alternates between rails.
  const std::vector<Lane*>& lanes() const { return connected_; }
  // The lane that a WorkId names, and its place in `lanes`.
  Lane& lane(uint32_t index) { return *made_[index]; }
  uint32_t position(uint32_t index) const { return positions_[index]; }
  uint32_t max_message_bytes() const { return max_message_bytes_; }

  const std::byte* incoming_slot(uint32_t slot) const { return rings_.get() + offset(slot); }
  // Where a slot is put together. The credit for its last use shows that the device has read it.
  std::byte* outgoing_slot(uint32_t slot) { return rings_.get() + kRingBytes + offset(slot); }
  // The write of an outgoing slot into the peer's ring. Without bytes it serves as a bare flag.
  Transfer slot_transfer(const Lane&, uint32_t slot, uint32_t bytes);

 private:
  struct Unmap {
    void operator()(std::byte*) const;
  };
  static uint32_t offset(uint32_t slot) { return slot % kRingSlots * kSlotBytes; }

  Adapter& adapter_;
  uint32_t first_packet_;
  const std::unique_ptr<std::byte, Unmap> rings_;
  const Registration registration_;
  std::vector<std::unique_ptr<Lane>> made_;
  std::vector<Lane*> connected_;
  uint32_t positions_[kMaxLanes] = {};
  uint32_t max_message_bytes_ = UINT32_MAX;
  Hello remote_{};
};

}  // namespace rdma::verbs

#endif
