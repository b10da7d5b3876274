// One reliable queue pair to a peer: its counted queues, and the chain that is being built.
#pragma once

#include "rdma/native/verbs/memory.hpp"

#ifdef RDMA_HAS_VERBS

#include "rdma/native/fifo.hpp"

namespace rdma::verbs {

// What all links of a transport share.
struct Adapter {
  Config config;
  Tally tally;
  Devices devices;
  std::vector<Completions> completions;  // one for each device
  std::shared_ptr<Registry> registry;
};

// A wr_id, which is nearly all that a failed completion carries.
struct WorkId {
  uint32_t peer;
  uint32_t lane;
  bool is_receive;
  uint32_t sends;  // how many the lane had made, this one included

  uint64_t pack() const {
    return uint64_t{peer} << 40 | uint64_t{lane} << 33 | uint64_t{is_receive} << 32 | sends;
  }
  static WorkId unpack(uint64_t bits) {
    return {uint32_t(bits >> 40), uint32_t(bits >> 33 & 0x7f), bool(bits >> 32 & 1),
            uint32_t(bits)};
  }
};

struct Transfer {
  const std::byte* source;
  uint32_t bytes;
  uint32_t local_key;
  uint64_t target;
  uint32_t remote_key;
};

class Lane {
 public:
  // Makes the queue pair and posts its receives.
  Lane(Adapter&, uint32_t peer, uint32_t index);
  // From here on it can receive. It may send once the peer has done the same.
  void connect(const PortAddress& remote, uint32_t remote_number, uint32_t first_sent_packet,
               uint32_t first_received_packet);

  uint32_t number() const { return queue_pair_->qp_num; }
  bool is(const ibv_qp* queue_pair) const { return queue_pair_.get() == queue_pair; }
  uint32_t rail() const { return rail_; }
  uint32_t inline_bytes() const { return inline_bytes_; }
  bool has_room() const { return sends_ - completed_ < depth_; }
  // Bytes that the device may still have to read from regions.
  size_t bytes_in_flight() const { return bytes_in_flight_; }

  // Appends a write to the chain. `owner`, if any, is kept until the device has read the source.
  void add(const Transfer&, const std::shared_ptr<Region>& owner);
  bool has_chain() const { return !chain_.empty(); }
  // Turns the last write of the chain into a write with immediate.
  void flag_last(uint32_t immediate, bool solicited);
  // Hands the chain to the device, in one call.
  void post();

  void on_send_completed(uint32_t sends);
  void on_receive_completed();

 private:
  struct Held {
    uint32_t sends;
    uint32_t bytes;
    std::shared_ptr<Region> region;
  };

  void create_queue_pair();
  void modify(ibv_qp_attr&, int mask, const char* action);
  void post_receives();
  void signal_last();

  Adapter& adapter_;
  const uint32_t peer_, index_, rail_;
  const uint32_t depth_;

  uint32_t inline_bytes_ = 0;
  uint32_t sends_ = 0, completed_ = 0;  // both wrap around
  uint32_t unsignaled_ = 0;
  size_t unsignaled_bytes_ = 0;  // of held sources
  size_t bytes_in_flight_ = 0;
  uint32_t used_receives_ = 0;

  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> sources_;
  std::vector<std::shared_ptr<Region>> held_until_posted_;
  Fifo<Held> held_until_completed_;
  Owned<ibv_qp> queue_pair_;  // last, so that it stops before its sources go
};

}  // namespace rdma::verbs

#endif
