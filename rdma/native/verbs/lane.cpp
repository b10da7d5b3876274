#include "rdma/native/verbs/lane.hpp"

#ifdef RDMA_HAS_VERBS

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

namespace rdma::verbs {
namespace {

constexpr uint32_t kSendDepth = 256;
constexpr uint32_t kReceiveBatch = 16;
// Every slot of the ring, the credit messages that can be under way, and a batch not yet reposted.
constexpr uint32_t kReceiveDepth = kRingSlots + 2 * kReceiveBatch;
static_assert(kRingSlots / kCreditBatch <= kReceiveBatch && kReceiveDepth % kReceiveBatch == 0);

// Lets a long chain complete in steps, so that the next one is posted before the wire runs dry.
constexpr size_t kSignalBytes = 128 << 10;
// No verb tells a device's inline limit. 220 bytes fill four 64-byte blocks of an mlx5 request.
constexpr uint32_t kInlineSizes[] = {220, 128, 96, 64, 48, 0};
constexpr size_t kQueuePairBytes = kSendDepth * 256;  // roughly, for the message about memlock

// Some devices never give up at 7. Receives are counted, so "receiver not ready" is a fault too.
constexpr uint8_t kRetries = 6;
constexpr uint8_t kNotReadyTimer = 12;  // 0.64 ms

double seconds_of_tries(uint8_t ack_timeout) {
  return (kRetries + 1) * 4.096e-6 * (1 << ack_timeout);
}

// The longest wait for an acknowledgement, from 67 ms to 1 s, that gives up well within the
// timeout.
uint8_t ack_timeout(double timeout_seconds) {
  uint8_t exponent = 18;
  while (exponent > 14 && seconds_of_tries(exponent) > timeout_seconds / 4) --exponent;
  return exponent;
}

ibv_ah_attr route(const Device& device, const PortAddress& remote, const Config& config) {
  ibv_ah_attr path{};
  path.dlid = remote.lid;
  path.sl = config.service_level;
  path.port_num = device.rail.port;
  const bool other_subnet = std::memcmp(device.address.gid, remote.gid, 8) != 0;
  if (device.address.needs_global_route || remote.needs_global_route || other_subnet) {
    path.is_global = 1;
    std::memcpy(path.grh.dgid.raw, remote.gid, sizeof remote.gid);
    path.grh.sgid_index = device.find_gid_index();
    path.grh.hop_limit = 255;
    path.grh.traffic_class = config.traffic_class;
  }
  return path;
}

}  // namespace

double seconds_of_tries(const Config& config) {
  return seconds_of_tries(ack_timeout(config.timeout_seconds));
}

Lane::Lane(Adapter& adapter, uint32_t peer, uint32_t index)
    : adapter_(adapter),
      peer_(peer),
      index_(index),
      rail_(index % adapter.devices.size()),
      depth_(std::min<uint32_t>(kSendDepth, adapter.devices[rail_]->limits.max_qp_wr)),
      // After a failure every request completes, signaled or not.
      completions_(adapter.completions[rail_].reserve(depth_ + kReceiveDepth)) {
  create_queue_pair();
  inline_copies_.reset(new std::byte[kSendDepth * inline_bytes_]);
  ++adapter_.tally.queue_pairs;
}

void Lane::create_queue_pair() {
  const bool use_inline = adapter_.config.use_inline && index_ == 0;
  ibv_qp* made = nullptr;
  for (const uint32_t size : kInlineSizes) {
    if (size > 0 && !use_inline) continue;
    ibv_qp_init_attr wanted{};
    wanted.send_cq = wanted.recv_cq = completions_;
    wanted.qp_type = IBV_QPT_RC;
    wanted.cap = {depth_, kReceiveDepth, 1, 1, size};
    made = ibv().create_qp(adapter_.devices[rail_]->domain.get(), &wanted);
    // The first queue pair sets the size of the inline copies, which outlive it.
    if (state_ == IBV_QPS_RESET) inline_bytes_ = use_inline ? wanted.cap.max_inline_data : 0;
    if (made) break;
  }
  queue_pair_ = own(made, ibv().destroy_qp, "make a queue pair", kQueuePairBytes);

  const Rail& rail = adapter_.devices[rail_]->rail;
  ibv_qp_attr init{};
  init.qp_state = IBV_QPS_INIT;
  init.port_num = rail.port;
  init.pkey_index = rail.pkey_index;
  init.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  modify(init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "initialize a queue pair");
  for (uint32_t posted = 0; posted < kReceiveDepth; posted += kReceiveBatch) post_receives();
  used_receives_ = 0;
}

void Lane::connect(const PortAddress& remote, uint32_t remote_number, uint32_t first_sent_packet,
                   uint32_t first_received_packet) {
  if (state_ == IBV_QPS_RTS) return;
  const Device& device = *adapter_.devices[rail_];
  ibv_qp_attr receive{};
  receive.qp_state = IBV_QPS_RTR;
  receive.ah_attr = route(device, remote, adapter_.config);
  receive.path_mtu = static_cast<ibv_mtu>(std::min(device.address.mtu, remote.mtu));
  receive.dest_qp_num = remote_number;
  receive.rq_psn = first_received_packet;
  receive.max_dest_rd_atomic = 1;
  receive.min_rnr_timer = kNotReadyTimer;
  if (state_ == IBV_QPS_INIT) {
    modify(receive,
           IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
           "find a path to the peer's port");
  }

  ibv_qp_attr send{};
  send.qp_state = IBV_QPS_RTS;
  send.sq_psn = first_sent_packet;
  send.max_rd_atomic = 1;
  send.retry_cnt = send.rnr_retry = kRetries;
  send.timeout = ack_timeout(adapter_.config.timeout_seconds);
  modify(send,
         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
             IBV_QP_TIMEOUT,
         "start a queue pair");
}

void Lane::modify(ibv_qp_attr& attributes, int mask, const char* action) {
  if (const int error = ibv().modify_qp(queue_pair_.get(), &attributes, mask | IBV_QP_STATE)) {
    throw_failure(action + (" on " + adapter_.devices[rail_]->rail.device), error);
  }
  state_ = attributes.qp_state;
}

void Lane::add(const Transfer& transfer, const std::shared_ptr<Region>& owner) {
  // Soft-RoCE would accept the overflow that a real device refuses.
  if (!has_room()) throw TransportError("internal error: the send queue would overflow");
  Request& request = requests_.push();
  request.transfer = transfer;
  request.opcode = IBV_WR_RDMA_WRITE;

  Tally& tally = adapter_.tally;
  // The processor copies inline data, and it cannot read a GPU's memory.
  if (transfer.bytes > 0 && transfer.bytes <= inline_bytes_ && !(owner && owner->on_device())) {
    request.send_flags = IBV_SEND_INLINE;
    ++tally.inline_posts;
    if (owner) {
      std::byte* copy =
          &inline_copies_[(completed_ + requests_.size()) % kSendDepth * inline_bytes_];
      std::memcpy(copy, transfer.source, transfer.bytes);
      request.transfer.source = copy;
    }
  } else if (owner) {
    request.owner = owner;
    bytes_in_flight_ += transfer.bytes;
    unsignaled_bytes_ += transfer.bytes;
  }
  ++tally.work_requests;
  tally.rail_bytes[rail_] += transfer.bytes;
  tally.send_queue_peak = std::max<uint64_t>(tally.send_queue_peak, requests_.size());

  const uint32_t interval = std::min(adapter_.config.signal_every, depth_ / 2);
  if (++unsignaled_ >= interval || unsignaled_bytes_ >= kSignalBytes) signal_last();
}

void Lane::flag_last(uint32_t immediate, bool solicited) {
  Request& request = last();
  request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  request.immediate = immediate;
  if (solicited) request.send_flags |= IBV_SEND_SOLICITED;
  ++immediates_sent_;
}

void Lane::signal_last() {
  last().send_flags |= IBV_SEND_SIGNALED;
  unsignaled_ = 0;
  unsignaled_bytes_ = 0;
  ++adapter_.tally.signaled;
}

void Lane::post() {
  const size_t count = requests_.size() - posted_;
  if (count == 0) return;
  if (unsignaled_bytes_ > 0) signal_last();
  chain_.assign(count, {});
  sources_.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const Request& request = requests_[posted_++];
    const Transfer& transfer = request.transfer;
    sources_[i] = {reinterpret_cast<uintptr_t>(transfer.source), transfer.bytes,
                   transfer.local_key};
    ibv_send_wr& work = chain_[i];
    work.wr_id = WorkId{peer_, index_, generation_, false, uint32_t(completed_ + posted_)}.pack();
    work.next = i + 1 < count ? &chain_[i + 1] : nullptr;
    work.sg_list = &sources_[i];
    work.num_sge = transfer.bytes > 0;  // some devices read a length of zero as 2 GiB
    work.opcode = request.opcode;
    work.send_flags = request.send_flags;
    work.imm_data = htonl(request.immediate);
    work.wr.rdma.remote_addr = transfer.target;
    work.wr.rdma.rkey = transfer.remote_key;
  }
  ibv_send_wr* refused;
  if (const int error = ibv_post_send(queue_pair_.get(), chain_.data(), &refused)) {
    throw_failure("post a write", error);
  }
  ++adapter_.tally.posts;
}

void Lane::on_send_completed(uint32_t sends) { retire(sends - completed_); }

void Lane::retire(size_t requests) {
  completed_ += requests;
  posted_ -= requests;
  unconfirmed_replays_ -= std::min(unconfirmed_replays_, requests);
  for (; requests > 0; --requests) {
    if (requests_[0].owner) bytes_in_flight_ -= requests_[0].transfer.bytes;
    requests_.pop();
  }
}

void Lane::halt() {
  ibv_qp_attr halted{};
  halted.qp_state = IBV_QPS_ERR;
  modify(halted, 0, "halt a queue pair");
}

void Lane::renew() {
  queue_pair_.reset();
  generation_ = (generation_ + 1) % WorkId::kGenerations;
  is_drained_ = false;
  create_queue_pair();
}

void Lane::replay(uint32_t immediates_at_peer) {
  uint32_t lost = immediates_sent_ - immediates_at_peer;
  size_t arrived = requests_.size();
  for (; arrived > 0; --arrived) {
    if (requests_[arrived - 1].opcode != IBV_WR_RDMA_WRITE_WITH_IMM) continue;
    if (lost == 0) break;
    --lost;
  }
  if (lost > 0) throw TransportError("the peer has lost a notice that its device had acknowledged");
  retire(arrived);
  posted_ = 0;
  unconfirmed_replays_ = requests_.size();
  if (is_replaying()) signal_last();
  post();
}

void Lane::on_receive_completed() {
  ++immediates_received_;
  if (++used_receives_ < kReceiveBatch) return;
  post_receives();
  used_receives_ = 0;
}

void Lane::post_receives() {
  ibv_recv_wr batch[kReceiveBatch] = {};
  for (uint32_t i = 0; i < kReceiveBatch; ++i) {
    batch[i].wr_id = WorkId{peer_, index_, generation_, true, 0}.pack();
    batch[i].next = i + 1 < kReceiveBatch ? &batch[i + 1] : nullptr;
  }
  ibv_recv_wr* refused;
  if (const int error = ibv_post_recv(queue_pair_.get(), batch, &refused)) {
    throw_failure("post receives", error);
  }
  ++adapter_.tally.receive_posts;
}

}  // namespace rdma::verbs

#endif
