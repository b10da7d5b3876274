#include "ssp_coll/native/allreduce/streamed/steps.hpp"

#include <utility>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {

StepAllreduce::StepAllreduce(Group& group, Identity identity, const Blueprint& blueprint)
    : StreamedAllreduce(group, std::move(identity), blueprint), finished_steps_(lanes_.size()) {
  own_slot_ = 0;
}

void StepAllreduce::start_segments() {
  ++steps_;
  if (!call_.flush) {
    own_slot_ = call_.passed_slot >= 0 ? call_.passed_slot : lent_ == 0 ? 1 : 0;
    has_contribution_ = !spec_.once && !spec_.fleeting && call_.x;
  }
  own_ = {0, call_.x || has_contribution_, call_.activity, rank_, engine_.empty_polls()};
  if (call_.x && call_.passed_slot < 0) return;
  for (Lane& lane : lanes_) {
    lane.offered = end_of_step(lane);
    if (!call_.flush) segment_taken();
  }
}

void StepAllreduce::on_segments_finished() {
  if (call_.flush && (call_.activities & kCalling)) {
    has_undelivered_ = spec_.once;
    ++steps_in_flush_;
    return restart_segments();
  }
  if (call_.flush) has_contribution_ = has_undelivered_ = false;
  steps_in_flush_ = 0;
  finish_call();
}

size_t StepAllreduce::step(size_t segment) {
  Lane& lane = lanes_[segment];
  if (flowing()) {
    if (const size_t bytes = send_up(lane)) return bytes;
    if (can_come_down(lane)) return come_down(lane);
  }
  const uint64_t end = end_of_step(lane);
  if (lane.offered < end) return take_piece(lane);
  const bool is_over = lane.come_down == end && (lane.tree.is_root() || lane.acknowledged == end);
  if (is_over && std::exchange(finished_steps_[segment], steps_) < steps_) segment_finished();
  return 0;
}

size_t StepAllreduce::take_piece(Lane& lane) {
  const Range range = range_of(lane, lane.offered);
  arithmetic_->take(in_slot(own_slot_, range), call_.x + range.start * user_size_, range.count);
  offer_piece(lane);
  return work_on(range);
}

void StepAllreduce::offer_piece(Lane& lane) {
  if (++lane.offered == end_of_step(lane)) segment_taken();
  // A leaf's piece can be read at once.
  if (flowing() && !lane.rings.up) send_up(lane);
}

// x has just been read, so it is nearer than its copy. On the host the result overwrites a piece
// only after its last use. A pair of GPUs copies pieces into a ring, which can be later than that.
const std::byte* StepAllreduce::own_piece(Range range) const {
  if (!call_.x || widens() || on_gpu()) return in_slot(own_slot_, range);
  return call_.x + range.start * user_size_;
}

size_t StepAllreduce::come_down(Lane& lane) {
  const uint64_t piece = lane.come_down;
  const Range range = range_of(lane, piece);
  Provenance provenance;
  if (lane.tree.is_root()) {
    provenance = gather_subtree(lane, piece);
  } else {
    operands_.clear();
    if (is_pair_) provenance = gather_subtree(lane, piece);
    merge(provenance, lane.inlets.back()[piece].provenance);
    if (const std::byte* value = read(lane, lane.inlets.back(), piece)) {
      // Both of a pair put rank 0 first, so that they get the same bits.
      operands_.insert(rank_ == 0 ? operands_.end() : operands_.begin(), value);
    }
  }
  if (lane.rings.down) {
    const size_t offset = down_offset(lane, 0, piece);
    if (!operands_.empty()) {
      arithmetic_->combine(at(offset), operands_, range.count);
      operands_.assign(1, at(offset));
    }
    for (int child : lane.tree.children) send_piece(lane, child, piece, provenance, offset);
    engine_.fabric().flush();  // The children then work while this rank does.
  }
  // Only the first piece waits for whoever is late.
  if (piece % lane.pieces == 0) note_result(provenance.activities, kForever, provenance.cause);
  call_.contributors = provenance.contributors;
  if (call_.out) deliver(lane, range, provenance);
  lane.released = ++lane.come_down;
  credit_pair(lane);
  return work_on(range);
}

void StepAllreduce::credit_pair(Lane& lane) {
  if (!is_pair_ || lane.released == lane.credited) return;
  const bool half_used =
      !holds_a_wave(lane) && 2 * (lane.released - lane.credited) >= layout_.window;
  if (!half_used && lane.released % lane.pieces != 0) return;
  lane.credited = lane.released;
  send_credit(lane.tree.parent, lane.index, lane.released);
}

void StepAllreduce::deliver(Lane& lane, Range range, const Provenance& provenance) {
  const bool others_still_call = call_.flush && (provenance.activities & kCalling);
  if (call_.flush && spec_.once) {
    std::byte* undelivered = in_slot(own_slot_, range);
    if (has_undelivered_) operands_.push_back(undelivered);
    if (others_still_call) arithmetic_->combine(undelivered, operands_, range.count);
  }
  if (others_still_call) return;
  std::byte* out = call_.out + range.start * user_size_;
  const uint32_t by = divisor(provenance.contributors);
  const bool pays = is_pair_ && !widens() && (layout_.outgrows_cache || layout_.inboxes.empty());
  const Range next = range_of(lane, lane.offered);
  if (!pays || lane.offered == end_of_step(lane) || next.count != range.count) {
    return arithmetic_->deliver(out, operands_, range.count, by);
  }
  // A core moves two streams to memory in little more time than one.
  arithmetic_->take_and_deliver(in_slot(own_slot_, next), call_.x + next.start * user_size_, out,
                                operands_, range.count, by);
  offer_piece(lane);
}

uint64_t StepAllreduce::least_clock_heard() const {
  return call_.active && !call_.flush ? clock() - 1 : clock() + steps_in_flush_;
}

}  // namespace ssp
