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
  start_outlets();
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
    forget_round();
    clock_to_send_ = level_ = 0;
    next_slot_ = -1;
  }
  finish_call();
}

size_t WaveAllreduce::step(size_t segment) {
  Lane& lane = lanes_[segment];
  Outlet& outlet = outlets_[segment];
  if (flowing() && can_enter_wave()) enter_wave();
  if (outlet.delivered < outlet.taken && can_deliver(lane)) {
    return deliver_awaited_piece(lane, call_slot_);
  }
  // A call reads a piece where it lies. That saves a copy, so the piece stays unless it is in the
  // way.
  if (lane.released < lane.come_down &&
      (!holds_a_wave(lane) || (wants_wave() && !has_room(lane)))) {
    return set_aside(lane, lane.released);
  }
  if (const size_t bytes = move_wave(lane)) return bytes;
  return outlet.taken < lane.pieces ? take_piece(lane, next_slot_, merging_) : 0;
}

bool WaveAllreduce::can_deliver(const Lane& lane) const {
  if (call_.flush) return level_ == kForever;
  const Outlet& outlet = outlets_[lane.index];
  return outlet.pieces[outlet.delivered].provenance.clock >= needed_clock();
}

// For the next wave, without a release.
bool WaveAllreduce::has_room(const Lane& lane) const {
  const size_t held = lane.come_down - lane.released;
  return held == 0 || held + lane.pieces <= waves_held(lane) * lane.pieces;
}

bool WaveAllreduce::can_enter_wave() const {
  return wants_wave() && std::all_of(lanes_.begin(), lanes_.end(), [&](const Lane& lane) {
           return has_room(lane) && lane.acknowledged == lane.sent_up;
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
    own_slot_ = -1;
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
    hold(lane, piece, lane.tree.is_root() ? nullptr : read(lane, lane.inlets.back(), number));
    return 1;
  }
  serve_children(lane, number, piece);
  release(lane);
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
  for (size_t first = sum_sides_at_once(lane, number, piece); first < count; first += tile) {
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

size_t WaveAllreduce::sum_sides_at_once(const Lane& lane, uint64_t number, const Heard& piece) {
  if (piece.provenance.contributors == 0) return 0;
  const Range range = range_of(lane, number);
  std::byte* workspace = at(layout_.workspace);
  operands_.assign(1, own_.contributors ? own_piece(range) : nullptr);
  operands_.insert(operands_.end(), sides_.begin(), sides_.end());
  targets_.assign(1, workspace);
  for (size_t child = 0; child < lane.tree.children.size(); ++child) {
    targets_.push_back(at(down_offset(lane, child, number)));
  }
  targets_.push_back(nullptr);  // the parent's
  const size_t done = arithmetic_->sum_all_but_each(targets_.data(), operands_, range.count);
  std::byte* others = in_slot(kOthersSlot, range);
  if (done > 0) fold(others, {piece.gathered ? others : nullptr, workspace}, done);
  return done;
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

}  // namespace ssp
