#include "ssp_coll/native/allreduce/streamed/waves.hpp"

#include <algorithm>
#include <utility>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {
namespace {

// What the children send and get, for a stretch of a piece, stays in the second-level cache.
constexpr size_t kTileBytes = 128 << 10;
constexpr size_t kLeastTileElements = 1024;

const std::byte* skip(const std::byte* value, size_t bytes) {
  return value ? value + bytes : nullptr;
}

}  // namespace

WaveAllreduce::WaveAllreduce(Group& group, Identity identity, const Blueprint& blueprint)
    : StreamedAllreduce(group, std::move(identity), blueprint) {
  for (const Lane& lane : lanes_) {
    outlets_.push_back({std::vector<Heard>(lane.pieces), lane.pieces, lane.pieces});
  }
}

int WaveAllreduce::free_slot(int besides) const {
  for (int slot = kOthersSlot + 1; slot < static_cast<int>(layout_.whole_slots); ++slot) {
    if (slot != own_slot_ && slot != next_slot_ && slot != besides) return slot;
  }
  return -1;
}

int WaveAllreduce::reserve_whole_slot() {
  return has_spare_slot() ? free_slot(call_.active ? call_slot_ : -1) : -1;
}

void WaveAllreduce::start_segments() {
  // The result should hold whatever has arrived, and not just enough.
  if (!call_.flush) engine_.catch_up();
  for (Outlet& outlet : outlets_) {
    outlet.delivered = 0;
    if (call_.x) outlet.taken = 0;
    if (!call_.x && !call_.flush) segment_taken();
  }
  activity_to_send_ = call_.activity;
  clock_to_send_ = call_.flush ? kForever : clock();
  if (!call_.x) {
    call_slot_ = spec_.once ? -1 : next_slot_;
    return;
  }
  merging_ = spec_.once && next_slot_ >= 0;
  call_slot_ = call_.passed_slot;
  if (merging_) return;
  next_slot_ = -1;
  next_slot_ = call_slot_ = call_slot_ >= 0 ? call_slot_ : free_slot(lent_);
}

void WaveAllreduce::on_segments_finished() {
  if (call_.flush) {
    for (Outlet& outlet : outlets_) outlet.pieces.assign(outlet.pieces.size(), {});
    clock_to_send_ = level_ = 0;
    next_slot_ = -1;
  }
  finish_call();
}

size_t WaveAllreduce::step(size_t segment) {
  Lane& lane = lanes_[segment];
  Outlet& outlet = outlets_[segment];
  if (flowing() && can_enter_wave()) enter_wave();
  if (outlet.delivered < outlet.taken && can_deliver(outlet)) {
    const Range range = range_of(lane, outlet.delivered);
    return deliver_piece(lane, outlet, call_slot_ < 0 ? nullptr : in_slot(call_slot_, range), true);
  }
  // A call reads a piece where it lies. That saves a copy, so the piece stays unless it is in the
  // way.
  if (lane.released < lane.come_down && (wants_wave() || !holds_a_wave(lane))) {
    return set_aside(lane, lane.released);
  }
  if (const size_t bytes = move_wave(lane)) return bytes;
  return outlet.taken < lane.pieces ? take_piece(lane, outlet) : 0;
}

size_t WaveAllreduce::take_piece(Lane& lane, Outlet& outlet) {
  Heard& piece = outlet.pieces[outlet.taken];
  const Range range = range_of(lane, outlet.taken);
  const std::byte* x = call_.x + range.start * user_size_;
  std::byte* next = in_slot(next_slot_, range);
  std::byte* keep_in = nullptr;
  const bool delivers = outlet.delivered == outlet.taken && can_deliver(outlet);
  if (merging_) {
    if (widens()) {
      arithmetic_->take(at(layout_.workspace), x, range.count);
      x = at(layout_.workspace);
    }
    fold(next, {next, x}, range.count);
  } else if (call_.passed_slot < 0 && delivers && call_.out && !widens()) {
    keep_in = next;
  } else if (call_.passed_slot < 0) {
    arithmetic_->take(next, x, range.count);
    if (widens()) x = next;
  }

  if (++outlet.taken == lane.pieces) {
    segment_taken();
    if (taken()) wake_all_segments();
  }
  if (delivers) return deliver_piece(lane, outlet, x, false, keep_in);
  if (call_slot_ < 0) {
    // x is the caller's again before the result is due.
    std::byte* others = in_slot(kOthersSlot, range);
    fold(others, {piece.gathered ? others : nullptr, x}, range.count);
    piece.gathered = true;
  }
  return work_on(range);
}

bool WaveAllreduce::can_deliver(const Outlet& outlet) const {
  if (call_.flush) return level_ == kForever;
  return outlet.pieces[outlet.delivered].provenance.clock >= needed_clock();
}

size_t WaveAllreduce::deliver_piece(Lane& lane, Outlet& outlet, const std::byte* own, bool waited,
                                    std::byte* keep_in) {
  Heard& piece = outlet.pieces[outlet.delivered];
  const Range range = range_of(lane, outlet.delivered);
  if (call_.out) {
    operands_.clear();
    if (own) operands_.push_back(own);
    if (piece.gathered) operands_.push_back(in_slot(kOthersSlot, range));
    if (piece.held) operands_.push_back(piece.held);
    std::byte* out = call_.out + range.start * user_size_;
    const uint32_t by = divisor(piece.provenance.contributors + (own != nullptr));
    keep_in ? arithmetic_->take_and_deliver(keep_in, out, operands_, range.count, by)
            : arithmetic_->deliver(out, operands_, range.count, by);
  }
  if (spec_.once) piece.gathered = false;
  // With `latest` it has to stand.
  if (piece.held && !spec_.once) set_aside(lane, outlet.delivered);
  if (piece.held) release(lane, piece);
  note_result(piece.provenance.activities | call_.activity, piece.provenance.clock,
              waited && outlet.delivered == 0 ? piece.provenance.cause : rank_);
  if (++outlet.delivered == lane.pieces) segment_finished();
  return work_on(range);
}

bool WaveAllreduce::can_enter_wave() const {
  return wants_wave() && std::all_of(lanes_.begin(), lanes_.end(), [](const Lane& lane) {
           return lane.released == lane.come_down && lane.acknowledged == lane.sent_up;
         });
}

void WaveAllreduce::enter_wave() {
  own_slot_ = spec_.once ? std::exchange(next_slot_, -1) : next_slot_;
  own_ = {clock_to_send_, own_slot_ >= 0, activity_to_send_, rank_, engine_.empty_polls()};
  wave_level_ = clock_to_send_;
  lanes_in_wave_ = lanes_.size();
  for (Lane& lane : lanes_) lane.offered += lane.pieces;
  wake_all_segments();
}

size_t WaveAllreduce::move_wave(Lane& lane) {
  size_t bytes = send_up(lane);
  if (bytes == 0 && can_come_down(lane)) bytes = come_down(lane);
  const bool all_sent = lane.tree.is_root() || lane.sent_up == lane.offered;
  if (bytes > 0 && all_sent && lane.come_down == lane.offered && --lanes_in_wave_ == 0) {
    level_ = wave_level_;
    if (!is_pair_) own_slot_ = -1;
    wake_all_segments();
  }
  return bytes;
}

size_t WaveAllreduce::come_down(Lane& lane) {
  const uint64_t number = lane.come_down++;
  Heard& piece = outlets_[lane.index].pieces[number % lane.pieces];
  piece.provenance = {};
  for (const Inlet& inlet : lane.inlets) merge(piece.provenance, inlet[number].provenance);
  wave_level_ = std::min(wave_level_, piece.provenance.clock);
  if (!spec_.once) piece.gathered = false;
  if (lane.tree.children.empty()) {
    if (!lane.tree.is_root()) piece.held = read(lane, lane.inlets.back(), number);
    if (!piece.held) release(lane, piece);
    return 1;
  }
  serve_children(lane, number, piece);
  release(lane, piece);
  return work_on(range_of(lane, number)) * lane.inlets.size();
}

// Each child gets all sides but its own, and kOthersSlot all but this rank's.
void WaveAllreduce::serve_children(Lane& lane, uint64_t number, Heard& piece) {
  const size_t children = lane.tree.children.size(), count = range_of(lane, number).count;
  sides_.clear();
  for (const Inlet& inlet : lane.inlets) sides_.push_back(read(lane, inlet, number));
  if (lane.tree.is_root()) sides_.push_back(nullptr);
  const size_t tile =
      on_gpu() ? count
               : kLeastTileElements * (1 + kTileBytes / wire_size_ / children / kLeastTileElements);
  for (size_t first = 0; first < count; first += tile) {
    fold_sides(lane, number, first, std::min(tile, count - first), piece);
  }
  piece.gathered |= piece.provenance.contributors > 0;

  provenances_.assign(1, own_);
  if (!lane.tree.is_root()) merge(provenances_[0], lane.inlets.back()[number].provenance);
  for (size_t child = 1; child < children; ++child) {
    provenances_.push_back(provenances_.back());
    merge(provenances_.back(), lane.inlets[child - 1][number].provenance);
  }
  for (size_t child = children; child-- > 1;) {
    if (child == children - 1) {
      provenances_.push_back(lane.inlets[child][number].provenance);
    } else {
      merge(provenances_.back(), lane.inlets[child][number].provenance);
    }
    merge(provenances_[child - 1], provenances_.back());
  }
  for (size_t child = 0; child < children; ++child) {
    send_piece(lane, lane.inlets[child].peer, number, provenances_[child],
               down_offset(lane, child, number));
  }
}

// A pass forwards gives each child the sides before it, and one backwards adds those after it. That
// takes three folds for each child, where a sum of its own would take as many as there are sides.
void WaveAllreduce::fold_sides(const Lane& lane, uint64_t number, size_t first, size_t count,
                               const Heard& piece) {
  const size_t children = lane.tree.children.size(), skipped = first * wire_size_;
  const Range range{range_of(lane, number).start + first, count};
  auto side = [&](size_t index) { return skip(sides_[index], skipped); };
  auto target = [&](size_t child) { return at(down_offset(lane, child, number) + skipped); };
  const std::byte* parent = side(children);

  const std::byte* own = own_.contributors ? own_piece(range) : nullptr;
  const std::byte* before = fold(target(0), {own, parent}, count);
  size_t empty_targets = !before;  // they come first
  for (size_t child = 1; child < children; ++child) {
    before = fold(target(child), {before, side(child - 1)}, count);
    empty_targets += !before;
  }
  const std::byte* after = side(children - 1);
  std::byte* workspace = at(layout_.workspace);
  for (size_t child = children - 1; child-- > 0;) {
    std::byte* sum = target(child);
    if (after) fold(sum, {child < empty_targets ? nullptr : sum, after}, count);
    if (side(child)) after = after ? fold(workspace, {after, side(child)}, count) : side(child);
  }
  std::byte* others = in_slot(kOthersSlot, range);
  if (after || parent) fold(others, {piece.gathered ? others : nullptr, after, parent}, count);
}

const std::byte* WaveAllreduce::fold(std::byte* target,
                                     std::initializer_list<const std::byte*> terms, size_t count) {
  operands_.clear();
  std::copy_if(terms.begin(), terms.end(), std::back_inserter(operands_),
               [](const std::byte* term) { return term != nullptr; });
  if (operands_.empty()) return nullptr;
  arithmetic_->combine(target, operands_, count);
  return target;
}

// Moves a piece from where it arrived into kOthersSlot.
size_t WaveAllreduce::set_aside(Lane& lane, uint64_t number) {
  Heard& piece = outlets_[lane.index].pieces[number % lane.pieces];
  const Range range = range_of(lane, number);
  std::byte* others = in_slot(kOthersSlot, range);
  if (piece.gathered || widens()) {
    fold(others, {piece.gathered ? others : nullptr, piece.held}, range.count);
  } else {
    arithmetic_->take(others, piece.held, range.count);
  }
  piece.gathered = true;
  release(lane, piece);
  return work_on(range);
}

void WaveAllreduce::release(Lane& lane, Heard& piece) {
  piece.held = nullptr;
  const std::vector<Heard>& pieces = outlets_[lane.index].pieces;
  while (lane.released < lane.come_down && !pieces[lane.released % lane.pieces].held) {
    ++lane.released;
  }
  credit_pair(lane);
}

}  // namespace ssp
