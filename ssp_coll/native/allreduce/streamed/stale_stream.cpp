#include "ssp_coll/native/allreduce/streamed/stale_stream.hpp"

#include <algorithm>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {

StaleStream::StaleStream(Group& group, Identity identity, const Blueprint& blueprint)
    : StreamedAllreduce(group, std::move(identity), blueprint) {
  for (const Lane& lane : lanes_) {
    outlets_.push_back({std::vector<Heard>(lane.pieces), lane.pieces, lane.pieces});
  }
}

void StaleStream::start_outlets() {
  // The result should hold whatever has arrived, and not just enough.
  if (!call_.flush) engine_.catch_up();
  for (Outlet& outlet : outlets_) {
    outlet.delivered = 0;
    if (call_.x) outlet.taken = 0;
    if (!call_.x && !call_.flush) segment_taken();
  }
}

void StaleStream::forget_round() {
  for (Outlet& outlet : outlets_) outlet.pieces.assign(outlet.pieces.size(), {});
}

size_t StaleStream::take_piece(Lane& lane, int slot, bool merges) {
  Outlet& outlet = outlets_[lane.index];
  Heard& piece = outlet.pieces[outlet.taken];
  const Range range = range_of(lane, outlet.taken);
  const std::byte* x = call_.x + range.start * user_size_;
  std::byte* kept = in_slot(slot, range);
  std::byte* keep_in = nullptr;
  const bool delivers = outlet.delivered == outlet.taken && can_deliver(lane);
  if (merges) {
    if (widens()) {
      arithmetic_->take(at(layout_.workspace), x, range.count);
      x = at(layout_.workspace);
    }
    fold(kept, {kept, x}, range.count);
  } else if (call_.passed_slot < 0 && delivers && call_.out && !widens()) {
    keep_in = kept;
  } else if (call_.passed_slot < 0) {
    arithmetic_->take(kept, x, range.count);
    if (widens()) x = kept;
  }

  if (++outlet.taken == lane.pieces) {
    segment_taken();
    if (taken()) wake_all_segments();
  }
  if (delivers) return deliver_piece(lane, x, false, keep_in);
  if (merges && call_.passed_slot < 0) {
    // x is the caller's again before the result is due.
    std::byte* others = in_slot(kOthersSlot, range);
    fold(others, {piece.gathered ? others : nullptr, x}, range.count);
    piece.gathered = true;
  }
  return work_on(range);
}

size_t StaleStream::deliver_awaited_piece(Lane& lane, int slot) {
  const Range range = range_of(lane, outlets_[lane.index].delivered);
  return deliver_piece(lane, slot == kNoWholeSlot ? nullptr : in_slot(slot, range), true, nullptr);
}

size_t StaleStream::deliver_piece(Lane& lane, const std::byte* own, bool waited,
                                  std::byte* keep_in) {
  Outlet& outlet = outlets_[lane.index];
  Heard& piece = outlet.pieces[outlet.delivered];
  const Range range = range_of(lane, outlet.delivered);
  if (call_.out) {
    operands_.clear();
    if (own) operands_.push_back(own);
    if (piece.gathered) operands_.push_back(in_slot(kOthersSlot, range));
    if (piece.held_before) operands_.push_back(piece.held_before);
    if (piece.held) operands_.push_back(piece.held);
    std::byte* out = call_.out + range.start * user_size_;
    const uint32_t by = divisor(piece.provenance.contributors + (own != nullptr));
    keep_in ? arithmetic_->take_and_deliver(keep_in, own, out, operands_, range.count, by)
            : arithmetic_->deliver(out, operands_, range.count, by);
  }
  if (spec_.once) piece.gathered = false;
  // With `latest` it has to stand.
  if (piece.held && !spec_.once) set_aside(lane, outlet.delivered);
  piece.held = piece.held_before = nullptr;
  release(lane);
  note_result(piece.provenance.activities | call_.activity, piece.provenance.clock,
              waited && outlet.delivered == 0 ? piece.provenance.cause : rank_);
  if (++outlet.delivered == lane.pieces) segment_finished();
  return work_on(range);
}

const std::byte* StaleStream::fold(std::byte* target, std::initializer_list<const std::byte*> terms,
                                   size_t count) {
  operands_.clear();
  std::copy_if(terms.begin(), terms.end(), std::back_inserter(operands_),
               [](const std::byte* term) { return term != nullptr; });
  if (operands_.empty()) return nullptr;
  arithmetic_->combine(target, operands_, count);
  return target;
}

size_t StaleStream::set_aside(Lane& lane, uint64_t number) {
  Heard& piece = outlets_[lane.index].pieces[number % lane.pieces];
  const Range range = range_of(lane, number);
  std::byte* others = in_slot(kOthersSlot, range);
  if (piece.gathered || piece.held_before || widens()) {
    fold(others, {piece.gathered ? others : nullptr, piece.held_before, piece.held}, range.count);
  } else {
    arithmetic_->take(others, piece.held, range.count);
  }
  piece.gathered = true;
  piece.held = piece.held_before = nullptr;
  release(lane);
  return work_on(range);
}

void StaleStream::hold(Lane& lane, Heard& piece, const std::byte* value) {
  piece.held_before = spec_.once ? piece.held : nullptr;
  piece.held = value;
  release(lane);
}

void StaleStream::release(Lane& lane) {
  for (; lane.released < lane.come_down; ++lane.released) {
    const Heard& piece = outlets_[lane.index].pieces[lane.released % lane.pieces];
    if (lane.released + lane.pieces < lane.come_down ? piece.held_before : piece.held) return;
  }
}

}  // namespace ssp
