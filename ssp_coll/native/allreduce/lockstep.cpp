#include "ssp_coll/native/allreduce/lockstep.hpp"

#include <algorithm>
#include <utility>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {
namespace {

// After a piece this large, peers are told at once, so that they work while this rank does.
constexpr size_t kPromptBytes = 16 << 10;

}  // namespace

LockstepAllreduce::LockstepAllreduce(Group& group, Identity identity, const Blueprint& blueprint)
    : Allreduce(group, std::move(identity), blueprint) {
  for (const Segment& segment : blueprint.program) {
    auto scratch = layout_.parts[lanes_.size()].scratch.begin();
    Lane lane{segment.start, segment.count, segment.target, segment.contributes(), {}, {}, {}};
    std::map<int, size_t> inlet_of;
    for (int peer : segment.senders()) {
      inlet_of[peer] = lane.inlets.size();
      lane.inlets.push_back({peer, {}});
    }
    for (const Node& node : segment.nodes) {
      Stage stage{{}, node.readers, node.is_contribution(), {}, {}};
      for (int input : node.inputs) {
        stage.inputs.push_back({input, input < 0 ? 0 : inlet_of[input]});
      }
      if (const size_t slots = lockstep_slots(node, segment.is_result(node))) {
        stage.slots[0] = scratch[0];
        stage.slots[1] = scratch[slots - 1];
        scratch += slots;
      }
      stage.packs = node.packs;
      if (node.packs && (node.inputs.size() > 1 || node.inputs[0] < 0)) {
        stage.residual = compressor_->add_residual(segment.count);
      }
      if (first_readers_.empty()) first_readers_ = node.readers;
      lane.stages.push_back(std::move(stage));
    }
    lanes_.push_back(std::move(lane));
  }
}

int LockstepAllreduce::free_whole_slot() const {
  int slot = 0;
  while (slot == slot_ || slot == previous_slot_ || slot == lent_) ++slot;
  return slot;
}

int LockstepAllreduce::reserve_whole_slot() { return free_whole_slot(); }

void LockstepAllreduce::start_segments() {
  ++step_;
  for (int reader : first_readers_) prepare_to_send(reader);
  // A flush keeps its slot: for the contribution that stands, or to sum what it will return.
  if (!call_.flush || (spec_.once && !has_undelivered_)) {
    const int slot = call_.passed_slot >= 0 ? call_.passed_slot : free_whole_slot();
    previous_slot_ = std::exchange(slot_, slot);
  }
  if (!call_.flush) has_contribution_ = !spec_.once && !spec_.fleeting && call_.x;

  const bool copies = call_.x && call_.passed_slot < 0;
  const uint32_t contributors = call_.x || has_contribution_;
  const size_t slot_offset = layout_.whole_slot(std::max(slot_, 0));
  for (Lane& lane : lanes_) {
    lane.own = {step_,
                copies ? 0 : lane.count,
                slot_offset + lane.start * wire_size_,
                contributors,
                call_.activity,
                rank_,
                engine_.empty_polls()};
    lane.taking = lane.contributes && !call_.flush;
    lane.stages_left = lane.stages.size();
  }
}

void LockstepAllreduce::on_segments_finished() {
  previous_slot_ = -1;
  if (call_.flush && (call_.activities & kCalling)) {
    has_undelivered_ = spec_.once;
    ++steps_in_flush_;
    return restart_segments();
  }
  if (call_.flush) {
    has_contribution_ = has_undelivered_ = false;
    for (Lane& lane : lanes_) lane.calls = 0;
  }
  steps_in_flush_ = 0;
  finish_call();
}

void LockstepAllreduce::on_value(int peer, const ValueNotice& notice) {
  Lane& lane = lanes_[notice.segment];
  auto inlet = std::lower_bound(lane.inlets.begin(), lane.inlets.end(), peer,
                                [](const Inlet& inlet, int peer) { return inlet.peer < peer; });
  if (inlet == lane.inlets.end() || inlet->peer != peer || notice.extent > lane.count) {
    throw rdma::TransportError("a value arrived that the plan does not have");
  }
  Flow& flow = inlet->by_parity[notice.clock & 1];
  if (flow.step != notice.clock) {
    flow = {notice.clock,         0, 0, notice.contributors, notice.header.flags, notice.cause,
            engine_.empty_polls()};
  }
  flow.offset = admit_value(peer, notice, std::min(flow.ready, notice.extent));
  if (flow.ready == 0) prefetch_value(peer, notice, flow.offset);
  flow.ready = notice.extent;
  flow.is_inline = has_inline_payload(notice);
  std::memcpy(flow.inline_payload, notice.inline_payload, sizeof flow.inline_payload);
}

size_t LockstepAllreduce::step(size_t segment) {
  Lane& lane = lanes_[segment];
  if (lane.stages_left == 0) return 0;
  size_t worked = lane.taking ? take_piece(lane) : 0;
  if (!flowing()) return worked;
  for (Stage& stage : lane.stages) worked += advance_stage(segment, stage);
  if (lane.stages_left > 0) return worked;
  segment_finished();
  return 0;
}

size_t LockstepAllreduce::take_piece(Lane& lane) {
  Flow& own = lane.own;
  const size_t count = std::min(piece_, lane.count - own.ready);
  if (count > 0) {
    arithmetic_->take(at(own.offset + own.ready * wire_size_),
                      call_.x + (lane.start + own.ready) * user_size_, count);
  }
  own.ready += count;
  const size_t bytes = count * wire_size_;
  if (own.ready < lane.count) return bytes;
  lane.taking = false;
  segment_taken();
  return bytes >= kPromptBytes ? bytes : 0;
}

const LockstepAllreduce::Flow& LockstepAllreduce::flow_of(const Lane& lane,
                                                          const Input& input) const {
  if (input.source >= 0) return lane.inlets[input.inlet].by_parity[step_ & 1];
  return input.source == kOwn ? lane.own : lane.stages[node_index(input.source)].flow;
}

void LockstepAllreduce::begin_flow(const Lane& lane, Stage& stage) {
  Flow& flow = stage.flow;
  flow = {step_, 0, stage.is_contribution ? lane.own.offset : stage.slots[step_ & 1]};
  for (const Input& input : stage.inputs) {
    const Flow& from = flow_of(lane, input);
    flow.contributors += from.contributors;
    flow.activities |= from.activities;
    // What was found waiting when this rank came was not late.
    if (flow.cause < 0 || from.arrival > flow.arrival ||
        (from.arrival == flow.arrival && from.cause == rank_)) {
      flow.arrival = from.arrival;
      flow.cause = from.cause;
    }
  }
  flow.contributors += stage.residual && stage.residual->owes && !is_packed(flow.activities);
}

void LockstepAllreduce::gather_operands(const Lane& lane, const Stage& stage, size_t begin,
                                        size_t end) {
  // x has just been read, so it is nearer than its copy; but the result may overwrite it.
  const bool use_x =
      call_.x && !widens() && (call_.x != call_.out || &stage == &lane.stages.back());
  operands_.clear();
  packed_.clear();
  for (const Input& input : stage.inputs) {
    const Flow& from = flow_of(lane, input);
    if (from.contributors == 0) continue;
    const std::byte* value;
    if (from.is_inline) {
      value = from.inline_payload;
    } else if (input.source >= 0) {
      value = value_from(input.source, from.offset, end * wire_size_);
    } else if (input.source == kOwn && use_x) {
      value = call_.x + lane.start * user_size_;
    } else {
      value = at(from.offset);
    }
    if (is_packed(from.activities) && input.source != kOwn &&
        (input.source >= 0 || lane.stages[node_index(input.source)].packs)) {
      packed_.push_back(value);
    } else {
      operands_.push_back(value + begin * wire_size_);
    }
  }
}

// Writes a range of the stage's value. For a result, that becomes the one operand.
void LockstepAllreduce::pack_piece(const Stage& stage, size_t begin, size_t end, bool is_result) {
  if (stage.flow.contributors == 0) return;
  std::byte* value = at(stage.flow.offset);
  const bool packed = is_packed(stage.flow.activities);
  if (stage.residual) {
    compressor_->unpack(operands_, packed_, begin, end - begin);
    compressor_->write(value, packed, operands_, *stage.residual, begin, end - begin);
  } else if (packed) {
    compressor_->relay(value, packed_.front(), begin, end - begin);
  } else {
    arithmetic_->combine(value + begin * wire_size_, operands_, end - begin);
  }
  operands_.clear();
  packed_.assign(1, value);
  if (!packed) operands_.push_back(value + begin * wire_size_);
  if (packed && is_result) compressor_->unpack(operands_, packed_, begin, end - begin);
}

size_t LockstepAllreduce::advance_stage(size_t segment, Stage& stage) {
  Lane& lane = lanes_[segment];
  Flow& flow = stage.flow;
  const bool begun = flow.step == step_;
  const size_t begin = begun ? flow.ready : 0;
  if (begun && begin == lane.count) return 0;
  size_t end = lane.count;
  for (const Input& input : stage.inputs) {
    const Flow& from = flow_of(lane, input);
    if (from.step != step_) return 0;
    end = std::min(end, from.ready);
  }
  if (end == begin && lane.count > 0) return 0;
  if (!begun) begin_flow(lane, stage);

  const bool is_result = lane.target != kNowhere && &stage == &lane.stages.back();
  if (is_result || (flow.contributors > 0 && !stage.is_contribution)) {
    end = std::min(end, begin + piece_);
    gather_operands(lane, stage, begin, end);
    if (!stage.packs && !packed_.empty())
      compressor_->unpack(operands_, packed_, begin, end - begin);
    if (stage.packs) {
      pack_piece(stage, begin, end, is_result);
    } else if (!operands_.empty() && !stage.is_contribution &&
               !(is_result && stage.readers.empty())) {
      std::byte* value = at(flow.offset + begin * wire_size_);
      arithmetic_->combine(value, operands_, end - begin);
      operands_.assign(1, value);
    }
  }
  flow.ready = end;

  const size_t bytes = (end - begin) * wire_size_;
  if (!stage.readers.empty()) {
    announce(segment, stage, begin);
    if (bytes >= kPromptBytes) engine_.fabric().flush();
  }
  if (is_result) deliver(segment, flow, begin, end);
  if (end == lane.count) --lane.stages_left;
  // Only a stage that stopped at a piece's end can go on without news.
  return end < lane.count || bytes >= kPromptBytes ? bytes : 0;
}

void LockstepAllreduce::announce(size_t segment, const Stage& stage, size_t begin) {
  const Flow& flow = stage.flow;
  ValueNotice notice{{0, NoticeKind::data, flow.activities},
                     static_cast<uint32_t>(segment),
                     flow.contributors,
                     step_,
                     flow.ready,
                     flow.cause,
                     0,
                     {}};
  for (int reader : stage.readers) send_value(reader, notice, flow.offset, begin, step_, false);
}

// `operands_` make up elements [begin, end) of the step's result.
void LockstepAllreduce::deliver(size_t segment, const Flow& result, size_t begin, size_t end) {
  Lane& lane = lanes_[segment];
  if (begin == 0) source_clocks_[segment] = lane.calls += (result.activities & kCalling) != 0;
  note_result(result.activities, kForever, result.cause);
  call_.contributors = result.contributors;
  if (!call_.out) return;

  const bool others_still_call = call_.flush && (result.activities & kCalling);
  if (call_.flush && spec_.once) {
    std::byte* undelivered = at(lane.own.offset + begin * wire_size_);
    if (has_undelivered_) operands_.push_back(undelivered);
    if (others_still_call) arithmetic_->combine(undelivered, operands_, end - begin);
  }
  if (others_still_call) return;
  arithmetic_->deliver(call_.out + (lane.target + begin) * user_size_, operands_, end - begin,
                       divisor(result.contributors));
}

uint64_t LockstepAllreduce::least_clock_heard() const {
  return call_.active && !call_.flush ? clock() - 1 : clock() + steps_in_flush_;
}

std::set<int> LockstepAllreduce::awaited_neighbours() const {
  std::set<int> peers;
  for (const Lane& lane : lanes_) {
    for (const Inlet& inlet : lane.inlets) {
      const Flow& flow = inlet.by_parity[step_ & 1];
      if (call_.active && (flow.step != step_ || flow.ready < lane.count)) peers.insert(inlet.peer);
    }
  }
  return peers;
}

}  // namespace ssp
