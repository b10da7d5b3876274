// One reliable queue pair to a peer: its counted queues, and the requests that have not completed.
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

// How long a queue pair that is made now tries a packet before it gives up.
double seconds_of_tries(const Config&);

// A wr_id, which is nearly all that a failed completion carries.
struct WorkId {
  uint32_t peer;
  uint32_t lane;
  uint32_t generation;  // which of the lane's queue pairs, modulo kGenerations
  bool is_receive;
  uint32_t sends;  // how many the lane had made, this one included

  static constexpr uint32_t kGenerations = 4;

  uint64_t pack() const {
    return uint64_t{peer} << 40 | uint64_t{lane} << 35 | uint64_t{generation} << 33 |
           uint64_t{is_receive} << 32 | sends;
  }
  static WorkId unpack(uint64_t bits) {
    return {uint32_t(bits >> 40), uint32_t(bits >> 35) % kMaxLanes,
            uint32_t(bits >> 33) % kGenerations, bool(bits >> 32 & 1), uint32_t(bits)};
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
  // From here on it can receive. It may send once the peer has done the same. After NoPath it can
  // be called again.
  void connect(const PortAddress& remote, uint32_t remote_number, uint32_t first_sent_packet,
               uint32_t first_received_packet);

  uint32_t number() const { return queue_pair_->qp_num; }
  bool is(const ibv_qp* queue_pair) const { return queue_pair_.get() == queue_pair; }
  uint32_t rail() const { return rail_; }
  uint32_t inline_bytes() const { return inline_bytes_; }
  bool has_room() const { return requests_.size() < depth_; }
  // Bytes that the device may still have to read from regions.
  size_t bytes_in_flight() const { return bytes_in_flight_; }

  // Appends a write to the chain. `owner`, if any, is kept until the device has read the source.
  void add(const Transfer&, const std::shared_ptr<Region>& owner);
  // Turns the last write of the chain into a write with immediate.
  void flag_last(uint32_t immediate, bool solicited);
  // Hands the chain to the device, in one call.
  void post();

  void on_send_completed(uint32_t sends);
  void on_receive_completed();

  // The way through an interruption, in this order. `halt` makes the receives fail in turn, so
  // the first that does shows that `immediates_received` is final.
  void halt();
  void on_receive_failed() { is_drained_ = true; }
  bool is_drained() const { return is_drained_; }
  uint32_t immediates_received() const { return immediates_received_; }
  // Replaces the queue pair with one that is not connected.
  void renew();
  bool is_current(const WorkId& id) const { return id.generation == generation_; }
  // Posts again what follows the last immediate that the peer got. The peer cannot have been told
  // of those writes, so it does no harm that some of them had landed.
  void replay(uint32_t immediates_at_peer);
  bool is_replaying() const { return unconfirmed_replays_ > 0; }

 private:
  struct Request {
    Transfer transfer;
    std::shared_ptr<Region> owner;
    ibv_wr_opcode opcode;
    uint32_t send_flags;
    uint32_t immediate;
  };

  void create_queue_pair();
  void modify(ibv_qp_attr&, int mask, const char* action);
  void post_receives();
  Request& last() { return requests_[requests_.size() - 1]; }
  void signal_last();
  void retire(size_t requests);

  Adapter& adapter_;
  const uint32_t peer_, index_, rail_;
  const uint32_t depth_;
  ibv_cq* const completions_;

  uint32_t generation_ = 0;
  ibv_qp_state state_ = IBV_QPS_RESET;
  bool is_drained_ = false;
  uint32_t inline_bytes_ = 0;
  uint32_t completed_ = 0, immediates_sent_ = 0, immediates_received_ = 0;  // all wrap around
  uint32_t unsignaled_ = 0;
  size_t unsignaled_bytes_ = 0;  // of held sources
  size_t bytes_in_flight_ = 0;
  uint32_t used_receives_ = 0;

  Fifo<Request> requests_;  // from the oldest that has not completed
  size_t posted_ = 0;       // how many of them the device has; the rest are the chain
  size_t unconfirmed_replays_ = 0;
  // An inline write may not be signaled for a long time. A replay reads this, so its region can go.
  std::unique_ptr<std::byte[]> inline_copies_;
  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> sources_;
  Owned<ibv_qp> queue_pair_;  // last, so that it stops before its sources go
};

}  // namespace rdma::verbs

#endif
