#include "ssp_coll/native/allreduce/stale.hpp"

#include <algorithm>
#include <utility>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {
namespace {

// In a notice's clock, which is then the last one before the flush.
constexpr uint64_t kInFlush = uint64_t{1} << 63;
constexpr size_t kTinyTaskBytes = 4 << 10;

}  // namespace

StaleAllreduce::StaleAllreduce(Group& group, Identity identity, const Blueprint& blueprint)
    : Allreduce(group, std::move(identity), blueprint) {
  for (const Segment& segment : blueprint.program) {
    const auto index = static_cast<uint32_t>(lanes_.size());
    Lane lane{index,
              segment.start,
              segment.count,
              segment.target,
              segment.contributes(),
              {layout_, layout_.parts[index]},
              {{kOwn}},
              {}};
    for (int peer : segment.senders()) lane.inlets.push_back({peer});
    for (const Node& node : segment.nodes) {
      Sink& sink = lane.sinks.emplace_back();
      for (int input : node.inputs) {
        const Inlet* inlet = find_inlet(lane, input);
        if (!inlet) throw std::invalid_argument("a stale plan's nodes cannot feed each other");
        sink.taps.push_back({static_cast<size_t>(inlet - lane.inlets.data())});
      }
      for (int reader : node.readers) sink.readers.push_back({reader});
      if (compressor_ && !node.readers.empty())
        sink.residual = compressor_->add_residual(lane.count);
    }
    lanes_.push_back(std::move(lane));
  }
}

StaleAllreduce::Inlet* StaleAllreduce::find_inlet(Lane& lane, int peer) {
  auto inlet = std::lower_bound(lane.inlets.begin(), lane.inlets.end(), peer,
                                [](const Inlet& inlet, int peer) { return inlet.peer < peer; });
  return inlet != lane.inlets.end() && inlet->peer == peer ? &*inlet : nullptr;
}

bool StaleAllreduce::forwards() const {
  for (const Lane& lane : lanes_) {
    for (const Sink& sink : lane.sinks) {
      if (!sink.readers.empty() && (sink.taps.size() > 1 || sink.taps[0].inlet != 0)) return true;
    }
  }
  return false;
}

int StaleAllreduce::reserve_whole_slot() {
  for (int slot = 0; slot < static_cast<int>(layout_.whole_slots); ++slot) {
    auto in_use = [&](const Lane& lane) { return lane.pool.references(lane.pool.whole(slot)) > 0; };
    if (std::any_of(lanes_.begin(), lanes_.end(), in_use)) continue;
    for (Lane& lane : lanes_) lane.pool.retain(lane.pool.whole(slot));
    return slot;
  }
  return -1;
}

void StaleAllreduce::start_segments() {
  // The result should hold whatever has arrived, and not just enough.
  if (!call_.flush) engine_.catch_up();
  for (Lane& lane : lanes_) {
    lane.phase = lane.contributes && !call_.flush ? Lane::Phase::taking : Lane::Phase::awaiting;
    Value& own = lane.inlets[0].newest;
    if (call_.flush) {
      own = {kForever, own.offset, own.contributors, call_.activity, rank_, own.calls};
    } else if (lane.contributes && !call_.x) {
      own = {clock(), own.offset, own.contributors, kCalling, rank_, clock()};
      lane.phase = Lane::Phase::awaiting;
      segment_taken();
    }
  }
}

void StaleAllreduce::on_value(int peer, const ValueNotice& notice) {
  Lane& lane = lanes_[notice.segment];
  if (notice.header.kind == NoticeKind::credit) return take_credit(lane, peer, notice.extent);
  if (notice.header.spare) take_credit(lane, peer, notice.header.spare);
  Inlet* inlet = find_inlet(lane, peer);
  if (!inlet || notice.extent != lane.count ||
      inlet->received - inlet->credited == layout_.window) {
    throw rdma::TransportError("a value arrived that its mailbox has no room for");
  }
  Value& value = inlet->mailbox[inlet->received++ % kMaxWindow];
  value = {notice.clock & kInFlush ? kForever : notice.clock,
           admit_value(peer, notice, 0),
           notice.contributors,
           notice.header.flags,
           notice.cause,
           notice.clock & ~kInFlush,
           has_inline_payload(notice)};
  std::memcpy(value.inline_payload, notice.inline_payload, sizeof value.inline_payload);
  if (call_.active) prefetch_value(peer, notice, value.offset);
}

void StaleAllreduce::take_credit(Lane& lane, int peer, uint64_t values) {
  for (Sink& sink : lane.sinks) {
    uint64_t released_by_all = sink.sent;
    for (Reader& reader : sink.readers) {
      if (reader.peer == peer) reader.released += std::min(values, sink.sent - reader.released);
      released_by_all = std::min(released_by_all, reader.released);
    }
    for (; sink.freed < released_by_all; ++sink.freed) {
      lane.pool.drop(sink.in_flight[sink.freed % kMaxWindow]);
    }
  }
}

size_t StaleAllreduce::step(size_t segment) {
  Lane& lane = lanes_[segment];
  // A tiny task takes less time than going back for the next. A mailbox bounds their number.
  while (lane.task.kind != Task::Kind::none || choose_task(lane)) {
    const size_t bytes = run_task(lane);
    if (lane.task.done == lane.count) finish_task(lane);
    if (bytes > kTinyTaskBytes) return bytes;
  }
  return 0;
}

bool StaleAllreduce::only_drains(const Lane& lane) const {
  return spec_.pairwise && !lane.contributes && call_.flush && call_.activity == 0;
}

const std::byte* StaleAllreduce::source_of(const Lane& lane) const {
  if (spec_.pairwise) return reinterpret_cast<const std::byte* const*>(call_.x)[lane.index];
  return call_.x + lane.start * user_size_;
}

// Null if nobody wants the segment's result.
std::byte* StaleAllreduce::target_of(const Lane& lane) const {
  if (!call_.out || lane.target == kNowhere) return nullptr;
  if (spec_.pairwise) return reinterpret_cast<std::byte* const*>(call_.out)[lane.target];
  return call_.out + lane.target * user_size_;
}

// Admits this round's arrivals, and releases the values that no node will read again.
void StaleAllreduce::settle_inlets(Lane& lane) {
  const uint64_t enough = spec_.staleness == 0 ? needed_clock() : kForever;
  for (Inlet& inlet : lane.inlets) {
    while (inlet.admitted < inlet.received && (inlet.newest.clock < enough || only_drains(lane))) {
      inlet.newest = inlet.mailbox[inlet.admitted++ % kMaxWindow];
    }
    const bool newest_stands = !spec_.once && inlet.newest.contributors > 0;
    inlet.released = inlet.admitted - newest_stands;
  }
  if (spec_.once) {
    for (const Sink& sink : lane.sinks) {
      for (const Tap& tap : sink.taps) {
        uint64_t& released = lane.inlets[tap.inlet].released;
        released = std::min(released, tap.read);
      }
    }
  }
  if (lane.inlets[0].released == lane.inlets[0].admitted) lane.pool.drop(lane.own_slot);
  for (size_t index = 1; index < lane.inlets.size(); ++index) {
    Inlet& inlet = lane.inlets[index];
    // Until the peer could be waiting for it, a credit rides along with the next value.
    if (inlet.received - inlet.credited == layout_.window) return_credit(lane, inlet);
  }
}

void StaleAllreduce::return_credit(const Lane& lane, Inlet& inlet) {
  if (inlet.credited == inlet.released) return;
  send_credit(inlet.peer, lane.index, inlet.take_credit_due());
}

bool StaleAllreduce::reaches(Lane& lane, Sink& sink, uint64_t clock) {
  for (const Tap& tap : sink.taps) {
    if (lane.inlets[tap.inlet].newest.clock < clock) {
      sink.holdup = tap.inlet;
      return false;
    }
  }
  return true;
}

bool StaleAllreduce::choose_task(Lane& lane) {
  if (flowing()) settle_inlets(lane);
  if (lane.phase == Lane::Phase::taking) return choose_intake(lane);
  if (!flowing() || only_drains(lane)) return false;
  if (choose_send(lane)) return true;
  if (lane.phase == Lane::Phase::delivered) note_delivery(lane, lane.result);
  // At staleness 0, the next call must not replace a value that has yet to be sent.
  if (spec_.staleness == 0 && lane.lacks_credit) return false;

  Sink& result = lane.sinks.back();
  if (lane.phase == Lane::Phase::awaiting && reaches(lane, result, needed_clock())) {
    plan_task(lane, Task::Kind::deliver, result);
    return true;
  }
  if (lane.phase == Lane::Phase::ending_round && !lane.lacks_credit) {
    end_round(lane);
    return choose_task(lane);
  }
  for (size_t index = 1; index < lane.inlets.size(); ++index) {
    const Inlet& inlet = lane.inlets[index];
    const bool full = inlet.received - inlet.released == layout_.window;
    if (full && choose_set_aside(lane, index)) return true;
  }
  return false;
}

bool StaleAllreduce::choose_intake(Lane& lane) {
  if (choose_set_aside(lane, 0)) return true;
  lane.pool.drop(lane.own_slot);
  Task& task = lane.task;
  task.kind = Task::Kind::take;
  const bool passed = call_.passed_slot >= 0;
  task.target = passed ? lane.pool.whole(call_.passed_slot) : lane.pool.acquire();
  task.done = passed ? lane.count : 0;
  if (passed || !can_deliver_at_once(lane)) return true;

  admit_contribution(lane, std::exchange(task.target, kNoSlot));
  plan_task(lane, Task::Kind::take_and_deliver, lane.sinks.back());
  auto own =
      std::find(task.operands.begin(), task.operands.end(), at(lane.inlets[0].newest.offset));
  *own = task.operands[0];
  task.operands[0] = source_of(lane);
  return true;
}

// If the peers' values are already there, one pass over x makes both its copy and the result.
bool StaleAllreduce::can_deliver_at_once(const Lane& lane) const {
  if (!flowing() || spec_.pairwise || widens() || compressor_ || gpu_ || !target_of(lane))
    return false;
  bool has_own = false;
  for (const Tap& tap : lane.sinks.back().taps) {
    has_own |= tap.inlet == 0;
    if (tap.inlet != 0 && lane.inlets[tap.inlet].newest.clock < needed_clock()) return false;
  }
  return has_own;
}

bool StaleAllreduce::choose_send(Lane& lane) {
  bool lacks_credit = false;
  for (Sink& sink : lane.sinks) {
    if (sink.readers.empty() || sink.sent_clock == kForever) continue;
    if (!reaches(lane, sink, sink.sent_clock + 1)) continue;
    if (sink.sent - sink.freed < layout_.window) {
      plan_task(lane, Task::Kind::send, sink);
      return true;
    }
    lacks_credit = true;
  }
  lanes_lacking_credit_ += int{lacks_credit} - int{lane.lacks_credit};
  lane.lacks_credit = lacks_credit;
  return false;
}

// `once`: moves an inlet's unread values into the waiting sum of a node, so that it can be
// released.
bool StaleAllreduce::choose_set_aside(Lane& lane, size_t inlet) {
  if (!spec_.once) return false;
  for (Sink& sink : lane.sinks) {
    for (const Tap& tap : sink.taps) {
      if (tap.inlet != inlet || tap.read == lane.inlets[inlet].admitted) continue;
      plan_task(lane, Task::Kind::set_aside, sink);
      return true;
    }
  }
  return false;
}

void StaleAllreduce::plan_task(Lane& lane, Task::Kind kind, Sink& sink) {
  Task& task = lane.task;
  task.kind = kind;
  task.sink = &sink;
  task.done = 0;
  task.value = {kForever, 0, 0, 0, lane.inlets[std::max(sink.holdup, 0)].newest.cause, ~kInFlush};
  task.operands.clear();
  task.packed.clear();
  task.spent = std::exchange(sink.waiting_sum, kNoSlot);
  int local_operand = task.spent;
  if (task.spent != kNoSlot) task.operands.push_back(at(lane.pool.offset(task.spent)));

  auto add_operand = [&](const Inlet& inlet, const Value& value) {
    if (value.contributors == 0) return;
    task.value.contributors += value.contributors;
    if (inlet.peer == kOwn) local_operand = lane.own_slot;
    const bool packed = inlet.peer != kOwn && is_packed(value.activities);
    (packed ? task.packed : task.operands)
        .push_back(inlet.peer == kOwn ? at(value.offset)
                   : value.is_inline
                       ? value.inline_payload
                       : value_from(inlet.peer, value.offset, lane.count * wire_size_));
  };
  for (Tap& tap : sink.taps) {
    const Inlet& inlet = lane.inlets[tap.inlet];
    task.value.clock = std::min(task.value.clock, inlet.newest.clock);
    task.value.calls = std::min(task.value.calls, inlet.newest.calls);
    task.value.activities |= inlet.newest.activities;
    if (!spec_.once) add_operand(inlet, inlet.newest);
    for (; spec_.once && tap.read < inlet.admitted; ++tap.read) {
      add_operand(inlet, inlet.mailbox[tap.read % kMaxWindow]);
    }
  }
  const bool rounds = kind == Task::Kind::send && sink.residual;
  const bool pays_residual = rounds && sink.residual->owes && !is_packed(task.value.activities);
  const bool is_empty = task.operands.empty() && task.packed.empty() && !pays_residual;
  if (spec_.once) task.value.contributors = !is_empty;
  if (kind == Task::Kind::deliver || kind == Task::Kind::take_and_deliver) return;

  if (is_empty) {
    task.done = lane.count;
  } else if (task.operands.size() == 1 && local_operand != kNoSlot && task.packed.empty() &&
             !rounds) {
    task.target = lane.pool.retain(local_operand);
    task.done = lane.count;
  } else if (task.spent != kNoSlot && lane.pool.references(task.spent) == 1) {
    task.target = lane.pool.retain(task.spent);
  } else {
    task.target = lane.pool.acquire();
  }
}

size_t StaleAllreduce::run_task(Lane& lane) {
  Task& task = lane.task;
  if (task.kind == Task::Kind::deliver && !target_of(lane)) task.done = lane.count;
  const size_t count = std::min(piece_, lane.count - task.done);
  if (count == 0) return 0;

  const size_t user_offset = task.done * user_size_;
  operands_ = task.operands;
  if (compressor_ && task.kind != Task::Kind::take)
    compressor_->unpack(operands_, task.packed, task.done, count);
  if (task.kind == Task::Kind::deliver) {
    arithmetic_->deliver(target_of(lane) + user_offset, operands_, count,
                         divisor(task.value.contributors));
  } else if (task.kind == Task::Kind::take_and_deliver) {
    std::byte* slot = at(lane.pool.offset(lane.own_slot) + user_offset);
    if (std::byte* out = target_of(lane)) {
      arithmetic_->take_and_deliver(slot, operands_[0], out + user_offset, operands_, count,
                                    divisor(task.value.contributors));
    } else {
      arithmetic_->take(slot, operands_[0], count);
    }
  } else if (task.kind == Task::Kind::send && task.sink->residual) {
    compressor_->write(at(lane.pool.offset(task.target)), is_packed(task.value.activities),
                       operands_, *task.sink->residual, task.done, count);
  } else {
    std::byte* target = at(lane.pool.offset(task.target) + task.done * wire_size_);
    if (task.kind == Task::Kind::take) {
      arithmetic_->take(target, source_of(lane) + user_offset, count);
    } else {
      arithmetic_->combine(target, operands_, count);
    }
  }
  const size_t bytes = count * wire_size_;
  for (const void*& operand : task.operands) operand = static_cast<const char*>(operand) + bytes;
  task.done += count;
  return bytes;
}

void StaleAllreduce::finish_task(Lane& lane) {
  Task& task = lane.task;
  const int target = std::exchange(task.target, kNoSlot);
  lane.pool.drop(task.spent);
  task.operands.clear();
  switch (std::exchange(task.kind, Task::Kind::none)) {
    case Task::Kind::take:
      admit_contribution(lane, target);
      lane.phase = Lane::Phase::awaiting;
      return segment_taken();
    case Task::Kind::take_and_deliver:
      lane.result = task.value;
      lane.phase = Lane::Phase::delivered;
      return segment_taken();
    case Task::Kind::set_aside:
      task.sink->waiting_sum = target;
      return;
    case Task::Kind::send:
      return send_node(lane, *task.sink, task.value, target);
    default:
      note_delivery(lane, task.value);
  }
}

void StaleAllreduce::admit_contribution(Lane& lane, int slot) {
  Inlet& own = lane.inlets[0];
  lane.own_slot = slot;
  const Value value{clock(), lane.pool.offset(slot), 1, call_.activity, rank_, clock()};
  own.newest = value;
  own.mailbox[own.admitted++ % kMaxWindow] = value;
}

void StaleAllreduce::note_delivery(Lane& lane, const Value& result) {
  lane.sinks.back().holdup = -1;
  source_clocks_[lane.index] = result.calls;
  note_result(result.activities, result.clock, result.cause);
  lane.phase = call_.flush ? Lane::Phase::ending_round : Lane::Phase::idle;
  if (!call_.flush) segment_finished();
}

void StaleAllreduce::send_node(Lane& lane, Sink& sink, const Value& value, int slot) {
  const uint64_t turn = sink.sent++;
  sink.in_flight[turn % kMaxWindow] = slot;
  sink.sent_clock = value.clock;
  ValueNotice notice{{0, NoticeKind::data, value.activities},
                     lane.index,
                     value.contributors,
                     value.clock == kForever ? kInFlush | value.calls : value.clock,
                     lane.count,
                     value.cause,
                     0,
                     {}};
  const size_t source = slot == kNoSlot ? 0 : lane.pool.offset(slot);
  // A credit is part of the value's notice, unless that would hold it up.
  const bool is_slow = layout_.window < kMaxWindow || engine_.injects_latency();
  for (const Reader& reader : sink.readers) {
    Inlet* inlet = find_inlet(lane, reader.peer);
    if (inlet && is_slow) return_credit(lane, *inlet);
    notice.header.spare = inlet ? inlet->take_credit_due() : 0;
    const bool fills_mailbox = sink.sent - reader.released == layout_.window;
    send_value(reader.peer, notice, source, 0, turn,
               fills_mailbox || address(reader.peer).forwards);
  }
}

void StaleAllreduce::end_round(Lane& lane) {
  for (Inlet& inlet : lane.inlets) {
    const bool has_ended = spec_.pairwise && inlet.peer != kOwn && inlet.newest.activities == 0;
    inlet.newest = {has_ended ? kForever : 0};
  }
  for (Sink& sink : lane.sinks) sink.sent_clock = 0;
  lane.phase = Lane::Phase::idle;
  segment_finished();
}

uint64_t StaleAllreduce::least_clock_heard() const {
  uint64_t least = kForever;
  for (const Lane& lane : lanes_) {
    for (const Inlet& inlet : lane.inlets) {
      if (inlet.peer != kOwn || lane.contributes) least = std::min(least, inlet.newest.clock);
    }
  }
  return least;
}

std::set<int> StaleAllreduce::awaited_neighbours() const {
  std::set<int> peers;
  for (const Lane& lane : lanes_) {
    for (const Inlet& inlet : lane.inlets) {
      const bool behind =
          lane.phase == Lane::Phase::awaiting && inlet.newest.clock < needed_clock();
      if (behind && inlet.peer != kOwn) peers.insert(inlet.peer);
    }
    for (const Sink& sink : lane.sinks) {
      for (const Reader& reader : sink.readers) {
        const bool full = sink.sent - reader.released == layout_.window;
        const bool must_send = lane.phase == Lane::Phase::ending_round ||
                               (lane.phase == Lane::Phase::awaiting && spec_.staleness == 0);
        if (full && must_send) peers.insert(reader.peer);
      }
    }
  }
  return peers;
}

}  // namespace ssp
