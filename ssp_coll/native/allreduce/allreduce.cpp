#include "ssp_coll/native/allreduce/allreduce.hpp"

#include <algorithm>
#include <utility>

#include "ssp_coll/native/allreduce/lockstep.hpp"
#include "ssp_coll/native/allreduce/stale.hpp"
#include "ssp_coll/native/allreduce/streamed/pair.hpp"
#include "ssp_coll/native/allreduce/streamed/steps.hpp"
#include "ssp_coll/native/allreduce/streamed/waves.hpp"
#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {
namespace {

constexpr size_t kTurnBytes = 64 << 10;

Layout lay_out(Group& group, const Blueprint& blueprint, bool for_same_host) {
  std::set<int> with_inbox;
  for (const Segment& segment : blueprint.program) {
    for (int peer : segment.senders()) {
      if (is_on(group, peer, "shm") == for_same_host) with_inbox.insert(peer);
    }
  }
  return {blueprint.program, blueprint.spec, with_inbox, blueprint.gpu.has_value()};
}

std::unique_ptr<cuda::GpuMemory> make_gpu_memory(Group& group, const Blueprint& blueprint,
                                                 const Layout& layout) {
  if (!blueprint.gpu) return nullptr;
  return std::make_unique<cuda::GpuMemory>(*blueprint.gpu, group, layout,
                                           lay_out(group, blueprint, true));
}

std::unique_ptr<Arithmetic> make_arithmetic(Group& group, const Blueprint& blueprint,
                                            const Layout& layout, const cuda::GpuMemory* memory) {
  if (memory) return std::make_unique<cuda::GpuArithmetic>(memory->queue(), blueprint.gpu->kernels);
  const bool uses_socket = std::any_of(layout.neighbours.begin(), layout.neighbours.end(),
                                       [&](int peer) { return is_on(group, peer, "tcp"); });
  // Above staleness 0 a value leaves whole, long after its first piece was written.
  return std::make_unique<HostArithmetic>(blueprint.spec, layout,
                                          uses_socket && blueprint.spec.in_lockstep());
}

}  // namespace

std::shared_ptr<Allreduce> Allreduce::create(Group& group, Identity identity,
                                             const Blueprint& blueprint) {
  if (blueprint.spec.in_flight && blueprint.spec.in_lockstep()) {
    return std::make_shared<StepAllreduce>(group, std::move(identity), blueprint);
  }
  if (blueprint.spec.in_flight && Tree(blueprint.program[0]).is_pair) {
    return std::make_shared<PairAllreduce>(group, std::move(identity), blueprint);
  }
  if (blueprint.spec.in_flight) {
    return std::make_shared<WaveAllreduce>(group, std::move(identity), blueprint);
  }
  if (blueprint.spec.in_lockstep()) {
    Blueprint adapted = blueprint;
    if (adapted.spec.compression != Compression::none) mark_packing(adapted.program, group.size());
    return std::make_shared<LockstepAllreduce>(group, std::move(identity), adapted);
  }
  return std::make_shared<StaleAllreduce>(group, std::move(identity), blueprint);
}

Allreduce::Allreduce(Group& group, Identity identity, const Blueprint& blueprint)
    : Channel(group, std::move(identity)),
      spec_(blueprint.spec),
      layout_(lay_out(group, blueprint, false)),
      user_size_(size_of(spec_.dtype)),
      wire_size_(size_of(spec_.wire_dtype())),
      gpu_(make_gpu_memory(group, blueprint, layout_)),
      arithmetic_(make_arithmetic(group, blueprint, layout_, gpu_.get())),
      piece_(arithmetic_->piece_bytes() / wire_size_),
      source_clocks_(layout_.parts.size()),
      awake_(layout_.parts.size()),
      is_awake_(layout_.parts.size()) {
  if (spec_.compression != Compression::none) {
    compressor_ = std::make_unique<Compressor>(spec_, std::min(piece_, layout_.count));
  }
  if (gpu_) {
    std::map<int, size_t> inboxes = layout_.inboxes;
    inboxes.insert(gpu_->annex_inboxes().begin(), gpu_->annex_inboxes().end());
    allocate(layout_.shared_bytes, 0, layout_.neighbours, inboxes, gpu_->registered());
    stats_.gpu_path = gpu_->describe();
  } else {
    allocate(layout_.bytes, layout_.committed, layout_.neighbours, layout_.inboxes);
  }
  slots_ = gpu_ ? gpu_->slots().get() : region()->data();
  stats_.memory_bytes = gpu_ ? gpu_->bytes() : layout_.committed;
}

void Allreduce::let_go_of_peers() {
  if (gpu_) gpu_->let_go_of_peers();
}

void Allreduce::close() {
  Channel::close();
  compressor_.reset();
  if (!gpu_) return;
  drain_gpu();
  if (engine_.closed()) gpu_->keep_slots_if_mapped(engine_.control());
  engine_.discard(std::move(gpu_));
}

void Allreduce::begin_call(const void* x, void* out) {
  call_ = {};
  call_.x = static_cast<const std::byte*>(x);
  call_.out = static_cast<std::byte*>(out);
  if (is_lent(x)) {
    std::swap(call_.passed_slot, lent_);
    if (gpu_) gpu_->forget_staged();
  } else if (x) {
    ++stats_.copies;
  }
  bound_.enter(++clock_, engine_.trace(), id());
  call_.activity = kCalling | bound_.flags();
  arithmetic_->begin_call(stats_.calls++);
  segments_to_take_ = layout_.contributed_parts;
  begin();
}

void Allreduce::begin_flush(void* out, bool in_flush_all) {
  call_ = {};
  call_.flush = true;
  call_.activity = ended() ? 0 : in_flush_all ? kFlushingAll : kFlushing;
  call_.out = static_cast<std::byte*>(out);
  begin();
}

void Allreduce::flush_after_call() {
  flush_follows_ = call_.active;
  if (!call_.active) begin_flush(nullptr, false);
}

void Allreduce::begin() {
  call_.active = true;
  if (engine_.trace()) call_.began = now();
  restart_segments();
}

void Allreduce::restart_segments() {
  call_.activities = 0;
  segments_to_finish_ = layout_.parts.size();
  start_segments();
  wake_all_segments();
}

void Allreduce::wake_all_segments() {
  for (size_t segment = 0; segment < layout_.parts.size(); ++segment) wake_segment(segment);
  engine_.schedule(*this);
}

void Allreduce::note_result(uint8_t activities, uint64_t clock, int cause) {
  call_.activities |= activities;
  call_.least_clock = std::min(call_.least_clock, clock);
  if (cause != rank_) call_.cause = cause;
}

void Allreduce::segment_finished() {
  if (--segments_to_finish_ == 0) on_segments_finished();
}

void Allreduce::complete_call() {
  call_.active = false;
  // No data moves before the handshake, so whoever came last to that held up the first call.
  if (stats_.calls == 1 && round_ == 0 && last_to_open_ >= 0) call_.cause = last_to_open_;
  count_blocked({});  // The caller may be between two waits, and count no more.
  if (!call_.flush) {
    stats_.count_result(clock_ - std::min(call_.least_clock, clock_));
    bound_.note_result(stats_.last_staleness, call_.activities);
  }
  if (engine_.trace() && call_.activity != 0) {
    engine_.trace()->add({call_.flush ? "flush" : "call", id(), group_->job_rank(call_.cause),
                          call_.began, now(), clock_, call_.flush ? 0 : stats_.last_staleness});
  }
  if (call_.flush) {
    // A flush_all must learn where this flush stands among this rank's offers.
    if (call_.activity == kFlushing && (call_.activities & kFlushingAll) && !ended()) {
      group_->control().announce_flushes(Answer::Kind::flush, {{identity().key, round_}});
    }
    ++round_;
    clock_ = 0;
  }
  // An ended rank is in every flush, until one shows that all the others have ended too.
  if (std::exchange(flush_follows_, false) || (ended() && call_.activities != 0)) {
    begin_flush(nullptr, false);
  }
}

void Allreduce::on_end() {
  if (call_.active && call_.out) drain_gpu();  // The call counts as finished from here on.
  let_go_of_output();
  if (!call_.active) begin_flush(nullptr, false);
}

void Allreduce::count_blocked(Nanos time) {
  stats_.blocked += time;
  call_.blocked += time;
  bound_.count_wait(time);
  if (call_.active) relent();
  if (!call_.active && call_.cause >= 0 && call_.blocked.count() > 0) {
    stats_.blocked_on[call_.cause] += std::exchange(call_.blocked, Nanos{0});
  }
}

void Allreduce::relent() {
  if (!call_.active || needed_clock() == needed_clock(bound_.ceiling())) return;
  if (bound_.relent(engine_.trace(), id())) wake_all_segments();
}

std::shared_ptr<rdma::Region> Allreduce::region_to_commit() const {
  return has_lent_ || widens() || gpu_ ? nullptr : region();
}

std::shared_ptr<std::byte> Allreduce::lend() {
  if (widens() || !taken()) return nullptr;
  if (!gpu_) stats_.memory_bytes = layout_.bytes;
  has_lent_ = true;
  if (lent_ < 0) lent_ = reserve_whole_slot();
  if (lent_ < 0) return nullptr;
  std::byte* slot = at(layout_.whole_slot(lent_));
  return gpu_ ? std::shared_ptr<std::byte>(gpu_->slots(), slot)
              : std::shared_ptr<std::byte>(region(), slot);
}

bool Allreduce::owns(const void* address) const {
  return has_lent_ && address >= at(0) && address < at(layout_.bytes);
}

uint32_t Allreduce::divisor(uint32_t contributors) const {
  if (!spec_.mean) return 1;
  return spec_.once ? size_ : contributors;
}

uint64_t Allreduce::needed_clock(uint64_t bound) const {
  if (call_.flush) return kForever;
  return clock_ > bound ? clock_ - bound : 1;
}

Position Allreduce::position() const {
  return {round_, call_.active && call_.flush ? kForever : clock_};
}

std::optional<Position> Allreduce::need() const {
  if (!call_.active) return std::nullopt;
  // A lower bound gives way by itself, so it is no part of a deadlock.
  return Position{round_, needed_clock(bound_.ceiling())};
}

void Allreduce::send_value(int reader, ValueNotice notice, size_t source, size_t begin,
                           uint64_t turn, bool urgent) {
  const Layout::Part& part = layout_.parts[notice.segment];
  notice.segment = part.twin;
  notice.is_inline = !layout_.piece && part.bytes <= sizeof notice.inline_payload &&
                     notice.contributors > 0 && !gpu_ && !compressor_ && !address(reader).on_gpu;
  if (notice.is_inline) {
    std::memcpy(notice.inline_payload, at(source), part.bytes);
    stats_.bytes_sent += part.bytes;
    return send(reader, notice, urgent);
  }
  const size_t mailbox = address(reader).inbox + part.mailboxes.at(reader) +
                         (turn & (layout_.window - 1)) * part.stride;
  notice.at.mailbox = mailbox;
  notice.at.offset = arrival_offset(reader, {source, mailbox, 0});
  const size_t skipped = sent_bytes(notice.header.flags, begin);
  const size_t bytes =
      notice.contributors > 0 ? sent_bytes(notice.header.flags, notice.extent) - skipped : 0;
  const Payload payload{source + skipped, mailbox + skipped, bytes};
  if (!gpu_) return send(reader, notice, urgent, payload);
  gpu_->publish(reader, payload.source, bytes);
  send_after_gpu(reader, notice, urgent, payload);
}

void Allreduce::send_credit(int sender, uint32_t segment, uint64_t released, uint64_t wanted) {
  ValueNotice credit{
      {0, NoticeKind::credit}, layout_.parts[segment].twin, 0, wanted, released, -1, 0, {}};
  // The kernels that read the released values may not have run yet.
  gpu_ ? send_after_gpu(sender, credit, wanted > 0) : send(sender, credit, wanted > 0);
}

size_t Allreduce::admit_value(int sender, const ValueNotice& notice, size_t begin) {
  if (notice.contributors == 0) return 0;
  const size_t from = sent_bytes(notice.header.flags, begin);
  const size_t to = sent_bytes(notice.header.flags, notice.extent);
  stats_.bytes_received += to - from;
  if (!gpu_) return notice.at.offset;
  return gpu_->admit(sender, notice.at.offset, notice.at.mailbox, from, to);
}

bool Allreduce::has_inline_payload(const ValueNotice& notice) const {
  return notice.is_inline && !gpu_ &&
         layout_.parts[notice.segment].bytes <= sizeof notice.inline_payload;
}

void Allreduce::prefetch_value(int sender, const ValueNotice& notice, size_t offset) const {
  constexpr size_t kLineBytes = 64, kLines = 20;
  if (gpu_ || !flowing() || notice.is_inline || notice.contributors == 0) return;
  const size_t bytes =
      std::min(sent_bytes(notice.header.flags, notice.extent), kLines * kLineBytes);
  const std::byte* value = payload(sender, offset, bytes);
  for (size_t line = 0; line < bytes; line += kLineBytes) __builtin_prefetch(value + line);
}

void Allreduce::on_notice(int peer, std::string_view bytes) {
  const auto notice = Decoder(bytes).get<ValueNotice>();
  if (notice.segment >= layout_.parts.size() || notice.cause >= size_) {
    throw rdma::TransportError("a notice names a segment or rank that does not exist");
  }
  if (gpu_ && !flowing_) return on_early_notice(peer, notice);
  on_value(peer, notice);
  wake_segment(notice.segment);
}

void Allreduce::on_running() { gpu_ ? connect_gpu() : start_flowing(); }

void Allreduce::start_flowing() {
  flowing_ = true;
  wake_all_segments();
}

void Allreduce::wake_segment(size_t segment) {
  if (std::exchange(is_awake_[segment], true)) return;
  const size_t last = awake_first_ + awake_count_++;
  awake_[last < awake_.size() ? last : last - awake_.size()] = segment;
}

bool Allreduce::advance() {
  // A step on few elements still takes time, and many of them must not prolong a turn.
  constexpr size_t kStepOverheadBytes = 256;
  for (size_t worked = 0; awake_count_ > 0 && worked < kTurnBytes;) {
    const size_t segment = awake_[awake_first_];
    if (++awake_first_ == awake_.size()) awake_first_ = 0;
    --awake_count_;
    is_awake_[segment] = false;
    if (const size_t bytes = step(segment)) {
      worked += bytes + kStepOverheadBytes;
      wake_segment(segment);
    }
  }
  return awake_count_ > 0;
}

}  // namespace ssp
