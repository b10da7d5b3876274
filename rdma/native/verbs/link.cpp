#include "rdma/native/verbs/link.hpp"

#ifdef RDMA_HAS_VERBS

#include <arpa/inet.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "rdma/native/liveness.hpp"
#include "rdma/native/mapping.hpp"
#include "rdma/native/notice.hpp"

namespace rdma::verbs {
namespace {

// This much in flight is no backlog, like a socket's buffer. Otherwise each write that is not
// inline would cost an interrupt for its completion.
constexpr size_t kWindowBytes = 256 << 10;
constexpr size_t kMaxReasonBytes = 1000;

const char* meaning_of(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
      return "; the peer does not answer, so it has ended or no path leads to its port";
    case IBV_WC_REM_ACCESS_ERR:
      return "; the peer no longer has the memory that was written to";
    case IBV_WC_WR_FLUSH_ERR:
      return "; the queue pair has stopped after an earlier error";
    default:
      return "";
  }
}

// Whether new queue pairs could help. A flush says nothing of its cause, which is reported by
// itself if it is another. Soft-RoCE gives the last while its interface has no route.
bool may_be_a_flap(ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR || status == IBV_WC_WR_FLUSH_ERR ||
         status == IBV_WC_LOC_QP_OP_ERR;
}

template <class Message>
std::string_view bytes_of(const Message& message) {
  return {reinterpret_cast<const char*>(&message), sizeof message};
}

}  // namespace

VerbsLink::VerbsLink(Adapter& adapter, int peer, const SetupSender& sender,
                     std::vector<VerbsLink*>& busy, Retries& retries)
    : adapter_(adapter), peer_(peer), sender_(sender), busy_(busy), retries_(retries) {}

template <class Step>
void VerbsLink::guard(Step&& step) {
  try {
    step();
  } catch (const std::runtime_error& error) {
    fail(error.what());
  }
}

void VerbsLink::write(const std::shared_ptr<Region>& source, size_t source_offset,
                      const RegionKey& target, size_t target_offset, size_t bytes) {
  check_write(*source, source_offset, target, target_offset, bytes);
  if (bytes == 0 || state_ == State::failed) return;
  if (target.address == 0) {
    throw TransportError("the target of a write was not allocated for a peer on verbs");
  }
  RailKeys remote_keys;
  std::copy_n(target.rkeys, kMaxRails, remote_keys.begin());
  outbox_.push_write({source, source->data() + source_offset, bytes, target.address + target_offset,
                      adapter_.registry->local_keys(source->key()), remote_keys});
  adapter_.tally.bytes_written += bytes;
  mark_busy();
}

void VerbsLink::notify(std::string_view notice, bool urgent) {
  check_notice(notice);
  if (state_ == State::failed) return;
  const uint32_t inline_bytes = connection_->lane(0).inline_bytes();
  outbox_.push_notice(notice, urgent,
                      inline_bytes > 0 ? std::min(inline_bytes, kSlotBytes) : kSlotBytes);
  ++adapter_.tally.notices;
  mark_busy();
}

size_t VerbsLink::backlog() const {
  if (!connection_) return 0;
  size_t in_flight = 0;
  for (const Lane* lane : connection_->lanes()) in_flight += lane->bytes_in_flight();
  return outbox_.queued_bytes() + in_flight - std::min(in_flight, kWindowBytes);
}

void VerbsLink::open() {
  if (state_ != State::unopened) return;
  const Hello hello = connection_.emplace(adapter_, peer_).hello();
  state_ = State::greeted;
  send_setup(Setup::hello, bytes_of(hello));
}

void VerbsLink::send_setup(Setup kind, std::string_view body) {
  sender_(peer_, std::string(1, static_cast<char>(kind)).append(body));
}

void VerbsLink::on_setup(std::string_view message) {
  if (state_ == State::failed) return;
  guard([&] {
    if (message.empty()) throw TransportError("the peer sent an empty set-up message");
    handshake(static_cast<Setup>(message.front()), message.substr(1));
  });
}

void VerbsLink::handshake(Setup kind, std::string_view body) {
  const bool has_run = was_interrupted_ || state_ == State::ready;
  if (kind == Setup::hello && !greeting_ && !has_run && body.size() == sizeof(Hello)) {
    open();
    std::memcpy(&greeting_.emplace().hello, body.data(), body.size());
    connect();
  } else if (kind == Setup::resume && !greeting_ && has_run && body.size() == sizeof(Resume)) {
    std::memcpy(&greeting_.emplace(), body.data(), body.size());
    if (state_ == State::greeted) retries_.add(peer_);
    if (state_ == State::ready) interrupt();
  } else if (kind == Setup::ready && greeting_ && !peer_is_ready_) {
    peer_is_ready_ = true;
    start_if_both_ready();
  } else if (kind == Setup::failure) {
    stop("rank " + std::to_string(peer_) +
         " reports: " + std::string(body.substr(0, kMaxReasonBytes)));
  } else {
    throw TransportError("the peer sent a set-up message that is malformed or out of turn");
  }
}

bool VerbsLink::retry() {
  bool found_path = true;
  if (state_ == State::greeted) guard([&] { found_path = connect(); });
  return found_path;
}

bool VerbsLink::connect() {
  const Clock::time_point began = Clock::now();
  try {
    connection_->connect(greeting_->hello);
  } catch (const NoPath& error) {
    endure(error.what(), std::chrono::duration<double>(Clock::now() - began).count());
    ++adapter_.tally.connect_retries;
    retries_.add(peer_);
    return false;
  }
  state_ = State::connected;
  send_setup(Setup::ready);
  start_if_both_ready();
  return true;
}

void VerbsLink::start_if_both_ready() {
  if (state_ != State::connected || !peer_is_ready_) return;
  const std::vector<Lane*>& lanes = connection_->lanes();
  for (size_t i = 0; i < lanes.size(); ++i) lanes[i]->replay(greeting_->immediates[i]);
  end_outage_if_replayed();
  state_ = State::ready;
  greeting_.reset();
  peer_is_ready_ = false;
  made_room_ = true;
  mark_busy();
}

void VerbsLink::endure(const std::string& reason, double seconds) {
  using Seconds = std::chrono::duration<double>;
  const Clock::time_point now = Clock::now();
  if (!outage_began_)
    outage_began_ = now - std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
  const double lasted = Seconds(now - *outage_began_).count();
  if (lasted < allowed_silence_seconds(adapter_.config.timeout_seconds)) return;
  throw TransportError(reason + " (tried for " + std::to_string(std::lround(lasted)) + " s)");
}

void VerbsLink::interrupt() {
  state_ = State::draining;
  was_interrupted_ = true;
  for (Lane* lane : connection_->lanes()) lane->halt();
}

void VerbsLink::resume_if_drained() {
  const std::vector<Lane*>& lanes = connection_->lanes();
  if (!std::all_of(lanes.begin(), lanes.end(), std::mem_fn(&Lane::is_drained))) return;
  send_setup(Setup::resume, bytes_of(connection_->renew()));
  state_ = State::greeted;
  ++adapter_.tally.reconnections;
  if (greeting_) retries_.add(peer_);
}

void VerbsLink::end_outage_if_replayed() {
  const std::vector<Lane*>& lanes = connection_->lanes();
  if (std::none_of(lanes.begin(), lanes.end(), std::mem_fn(&Lane::is_replaying)))
    outage_began_.reset();
}

void VerbsLink::on_completion(const WorkId& id, const ibv_wc& completion) {
  if (!connection_) return;
  mark_busy();
  guard([&] { take_completion(id, completion); });
}

void VerbsLink::take_failure(Lane& lane, const WorkId& id, const ibv_wc& completion) {
  const ibv_wc_status status = completion.status;
  if (state_ != State::draining || status != IBV_WC_WR_FLUSH_ERR) {
    const std::string reason = std::string(id.is_receive ? "a receive" : "an RDMA write") + " on " +
                               adapter_.devices[lane.rail()]->rail.device +
                               " failed: " + ibv().wc_status_str(status) + " (status " +
                               std::to_string(status) + ", vendor code " +
                               std::to_string(completion.vendor_err) + ")" + meaning_of(status);
    if (state_ < State::ready || !may_be_a_flap(status)) throw TransportError(reason);
    endure(reason, status == IBV_WC_RETRY_EXC_ERR ? seconds_of_tries(adapter_.config) : 0);
    if (state_ == State::ready) interrupt();
  }
  if (id.is_receive) lane.on_receive_failed();
  resume_if_drained();
}

void VerbsLink::take_completion(const WorkId& id, const ibv_wc& completion) {
  Lane& lane = connection_->lane(id.lane);
  if (!lane.is_current(id)) return;
  if (completion.status != IBV_WC_SUCCESS) return take_failure(lane, id, completion);
  if (!id.is_receive) {
    made_room_ |= stalled_ || backlog() > 0;
    lane.on_send_completed(id.sends);
    if (outage_began_ && state_ == State::ready) end_outage_if_replayed();
    return;
  }
  lane.on_receive_completed();
  if (id.lane > 0) return inbox_.on_flag(connection_->position(id.lane));
  const Immediate immediate = Immediate::unpack(ntohl(completion.imm_data));
  outbox_.add_credits(immediate.credits);
  made_room_ |= stalled_ && immediate.credits > 0;
  if (immediate.slot_bytes > 0) inbox_.on_slot(immediate);
}

bool VerbsLink::uses(const ibv_qp* queue_pair) const {
  if (!connection_) return false;
  const std::vector<Lane*>& lanes = connection_->lanes();
  return std::any_of(lanes.begin(), lanes.end(),
                     [&](const Lane* lane) { return lane->is(queue_pair); });
}

void VerbsLink::fail(const std::string& reason) {
  if (state_ == State::failed) return;
  stop(reason);
  send_setup(Setup::failure, reason);  // a peer that only receives would never notice
}

void VerbsLink::stop(const std::string& reason) {
  close();
  unreported_fault_ = reason;
  mark_busy();
}

void VerbsLink::close() {
  state_ = State::failed;
  connection_.reset();
  inbox_ = {};
  outbox_ = {};
  stalled_ = false;
}

void VerbsLink::flush() {
  if (outbox_.empty() && !outbox_.credits_are_due()) return;
  guard([&] { stalled_ = state_ != State::ready || !outbox_.send(*connection_, adapter_.tally); });
}

bool VerbsLink::poll(Receiver& receiver) {
  uint32_t freed = 0;
  if (connection_) guard([&] { freed = inbox_.deliver(*connection_, peer_, receiver); });
  outbox_.owe_credits(freed);
  const bool made_room = std::exchange(made_room_, false);
  if (stalled_ ? made_room || freed > 0 : outbox_.credits_are_due()) flush();
  if (!unreported_fault_) return made_room || freed > 0;
  receiver.on_fault(peer_, *std::exchange(unreported_fault_, std::nullopt));
  return true;
}

bool VerbsLink::needs_every_completion() const {
  return (state_ == State::ready && (stalled_ || backlog() > outbox_.queued_bytes())) ||
         (connection_ && inbox_.awaits_stripes(*connection_));
}

bool VerbsLink::must_wake(Wake wake) const {
  return made_room_ || unreported_fault_ || (connection_ && inbox_.must_wake(*connection_, wake));
}

void VerbsLink::mark_busy() {
  if (!std::exchange(is_busy_, true)) busy_.push_back(this);
}

bool VerbsLink::retire_if_idle() {
  is_busy_ = stalled_ || made_room_ || unreported_fault_ || !inbox_.empty() || !outbox_.empty() ||
             backlog() > 0;
  return !is_busy_;
}

}  // namespace rdma::verbs

#endif
