// The sending half of a link: it queues writes and notices, and turns them into work requests as
// far as credits and send slots allow.
#pragma once

#include "rdma/native/verbs/connection.hpp"

#ifdef RDMA_HAS_VERBS

namespace rdma::verbs {

class Outbox {
 public:
  struct Write {
    std::shared_ptr<Region> owner;
    const std::byte* source;
    size_t bytes;
    uint64_t target;
    RailKeys local_keys, remote_keys;
  };

  void push_write(Write);
  // Notices with no write between them share a slot, of at most `slot_limit` bytes.
  void push_notice(std::string_view, bool urgent, size_t slot_limit);
  bool empty() const { return writes_.empty() && slots_.empty(); }
  size_t queued_bytes() const { return queued_bytes_; }

  // Credits that the peer has returned. Throws TransportError for more than it was given.
  void add_credits(uint32_t);
  // Credits that the peer is to get back.
  void owe_credits(uint32_t credits) { owed_ += credits; }
  bool credits_are_due() const { return owed_ >= kCreditBatch; }

  // Makes at most one post call on each lane. Returns whether nothing is left.
  bool send(Connection&, Tally&);

 private:
  struct Slot {
    uint64_t writes_before;
    uint32_t bytes;
    bool urgent;
    char notices[kSlotBytes - sizeof(LaneMask)];
  };

  bool send_write(Connection&, Tally&);
  bool send_slot(Connection&, Tally&);
  bool flag_stripes(Connection&, Tally&);

  Fifo<Write> writes_;
  Fifo<Slot> slots_;
  uint64_t writes_sent_ = 0;
  size_t queued_bytes_ = 0;
  size_t sent_of_write_ = 0;  // of the first in the queue
  uint32_t next_lane_ = 0;
  LaneMask striped_ = 0;    // lanes with stripes since the last slot
  LaneMask unflagged_ = 0;  // those of them that still lack their flag
  uint32_t slots_sent_ = 0;
  uint32_t credits_ = kRingSlots;
  uint32_t owed_ = 0;
};

}  // namespace rdma::verbs

#endif
