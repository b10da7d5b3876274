#include "ssp_coll/native/allreduce/streamed/pair.hpp"

#include <algorithm>
#include <utility>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {

PairAllreduce::PairAllreduce(Group& group, Identity identity, const Blueprint& blueprint)
    : StaleStream(group, std::move(identity), blueprint) {
  for (const Lane& lane : lanes_) sources_.push_back({std::vector<Own>(lane.pieces)});
}

int PairAllreduce::slot_being_read(const Lane& lane, const Own& own) const {
  return lane.acknowledged < own.read_until ? own.sent_slot : kNoWholeSlot;
}

int PairAllreduce::reserve_whole_slot() {
  auto is_free = [&](int slot) {
    for (const Lane& lane : lanes_) {
      for (const Own& own : sources_[lane.index].pieces) {
        if (slot == own.slot || slot == slot_being_read(lane, own)) return false;
        if (slot == own.call_slot && call_.active) return false;
      }
    }
    return true;
  };
  for (int slot = kOthersSlot + 1; slot < static_cast<int>(layout_.whole_slots); ++slot) {
    if (has_spare_slot() && is_free(slot)) return slot;
  }
  return kNoWholeSlot;
}

void PairAllreduce::start_segments() {
  start_outlets();
  if (call_.x) return;
  for (Source& source : sources_) {
    for (Own& own : source.pieces) {
      own.clock = call_.flush ? kForever : clock();
      own.activity = call_.activity;
      own.call_slot = spec_.once ? kNoWholeSlot : own.slot;
    }
  }
}

void PairAllreduce::on_segments_finished() {
  if (call_.flush) {
    forget_round();
    for (Source& source : sources_) {
      source.pass_clock = 0;
      for (Own& own : source.pieces) {
        own.clock = 0;
        own.slot = kNoWholeSlot;
      }
    }
    wake_all_segments();  // The next round's pieces may be waiting.
  }
  finish_call();
}

size_t PairAllreduce::step(size_t segment) {
  Lane& lane = lanes_[segment];
  if (flowing()) admit_arrivals(lane);
  size_t bytes = work(lane);
  if (!flowing()) return bytes;
  bytes += send_pieces(lane);
  if (lane.credited < lane.released) {
    send_credit(lane.tree.parent, lane.index, lane.credited = lane.released);
  }
  return bytes;
}

size_t PairAllreduce::work(Lane& lane) {
  const Outlet& outlet = outlets_[lane.index];
  if (outlet.delivered < outlet.taken && can_deliver(lane)) {
    return deliver_awaited_piece(lane, sources_[lane.index].pieces[outlet.delivered].call_slot);
  }
  if (lane.released < lane.come_down && is_in_the_way(lane)) return set_aside(lane, lane.released);
  return outlet.taken < lane.pieces ? take_next(lane) : 0;
}

size_t PairAllreduce::take_next(Lane& lane) {
  Own& own = sources_[lane.index].pieces[outlets_[lane.index].taken];
  const bool merges = spec_.once && own.slot != kNoWholeSlot;
  own.clock = clock();
  own.activity = call_.activity;
  own.call_slot = call_.passed_slot;
  if (!merges && own.call_slot == kNoWholeSlot) {
    // The lowest, so that ranks which keep pace touch only one.
    own.call_slot = kOthersSlot + 1;
    while (own.call_slot == lent_ || own.call_slot == slot_being_read(lane, own)) ++own.call_slot;
  }
  if (!merges) own.slot = own.call_slot;
  return take_piece(lane, own.slot, merges);
}

bool PairAllreduce::can_deliver(const Lane& lane) const {
  const Outlet& outlet = outlets_[lane.index];
  if (outlet.pieces[outlet.delivered].provenance.clock < needed_clock()) return false;
  // A round ends only once the peer has been sent all of it.
  const bool ends_round = call_.flush && outlet.delivered + 1 == lane.pieces;
  return !ends_round || !has_piece_to_send(lane);
}

void PairAllreduce::admit_arrivals(Lane& lane) {
  const Inlet& inlet = lane.inlets.back();
  while (lane.come_down < inlet.received) {
    Heard& piece = outlets_[lane.index].pieces[lane.come_down % lane.pieces];
    if (piece.provenance.clock == kForever) return;  // The arrival is of the next round.
    piece.provenance = inlet[lane.come_down].provenance;
    if (!spec_.once) piece.gathered = false;
    hold(lane, piece, read(lane, inlet, lane.come_down++));
  }
}

// Of the oldest piece that has not been released. A call that reads it there saves a copy.
bool PairAllreduce::is_in_the_way(const Lane& lane) const {
  if (holds_a_wave(lane)) return taken() && lane.released < lane.wanted;
  return lane.released % lane.pieces != outlets_[lane.index].taken;
}

// A pass that has begun sends every piece, also one whose news has left with the pass before.
bool PairAllreduce::has_piece_to_send(const Lane& lane) const {
  const Source& source = sources_[lane.index];
  const size_t next = lane.sent_up % lane.pieces;
  const uint64_t clock = source.pieces[next].clock;
  return next == 0 ? clock > source.pass_clock : clock >= source.pass_clock;
}

size_t PairAllreduce::send_pieces(Lane& lane) {
  Source& source = sources_[lane.index];
  const bool in_place = holds_a_wave(lane);
  size_t bytes = 0;
  while (has_piece_to_send(lane)) {
    if (lane.sent_up - lane.acknowledged == (in_place ? lane.pieces : layout_.window)) {
      if (in_place && source.asked <= lane.acknowledged) {
        source.asked = lane.sent_up;
        send_credit(lane.tree.parent, lane.index, lane.credited = lane.released, source.asked);
      }
      break;
    }
    const uint64_t number = lane.sent_up++;
    Own& own = source.pieces[number % lane.pieces];
    if (number % lane.pieces == 0) source.pass_clock = own.clock;
    own.sent_slot = spec_.once ? std::exchange(own.slot, kNoWholeSlot) : own.slot;
    own.read_until = lane.sent_up;
    const bool is_empty = own.sent_slot == kNoWholeSlot;
    const Range range = range_of(lane, number);
    size_t offset = is_empty ? 0 : slot_offset(own.sent_slot, range);
    if (lane.rings.up && !is_empty) {
      const size_t staged = layout_.parts[lane.index].scratch[number % layout_.window];
      fold(at(staged), {at(std::exchange(offset, staged))}, range.count);
    }
    // A flush shows in one whole pass, so that the peer knows where the round ends.
    const uint64_t clock = own.clock == kForever ? source.pass_clock : own.clock;
    send_piece(lane, lane.tree.parent, number, {clock, !is_empty, own.activity, rank_}, offset,
               !in_place);
    ++bytes;
  }
  return bytes;
}

bool PairAllreduce::attentive() const {
  return call_.active || std::any_of(lanes_.begin(), lanes_.end(),
                                     [&](const Lane& lane) { return has_piece_to_send(lane); });
}

uint64_t PairAllreduce::least_clock_heard() const {
  uint64_t least = kForever;
  for (const Lane& lane : lanes_) {
    for (const Heard& piece : outlets_[lane.index].pieces) {
      least = std::min(least, piece.provenance.clock);
    }
    least = std::min(least, sources_[lane.index].pieces.back().clock);
  }
  return least;
}

std::set<int> PairAllreduce::awaited_neighbours() const {
  return call_.active ? std::set<int>{lanes_[0].tree.parent} : std::set<int>{};
}

}  // namespace ssp
