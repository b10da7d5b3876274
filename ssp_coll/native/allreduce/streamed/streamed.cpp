#include "ssp_coll/native/allreduce/streamed/streamed.hpp"

#include <algorithm>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {

StreamedAllreduce::StreamedAllreduce(Group& group, Identity identity, const Blueprint& blueprint)
    : Allreduce(group, std::move(identity), blueprint),
      is_pair_(Tree(blueprint.program[0]).is_pair) {
  for (const Segment& segment : blueprint.program) {
    const Tree tree(segment);
    const size_t pieces = std::max<size_t>(1, (segment.count + layout_.piece - 1) / layout_.piece);
    Lane lane{static_cast<uint32_t>(lanes_.size()), segment.start, segment.count, pieces, tree,
              OwnRings(tree, spec_, on_gpu())};
    std::map<int, int> inlet_of{{kOwn, kOwn}};
    for (int child : tree.children) {
      inlet_of[child] = lane.inlets.size();
      lane.inlets.push_back({child, std::vector<Value>(layout_.window)});
    }
    if (!tree.is_root()) {
      lane.inlets.push_back(
          {tree.parent, std::vector<Value>(std::max(layout_.window, kMaxWavesKept * pieces))});
    }
    for (int input : tree.subtree) lane.subtree.push_back(inlet_of.at(input));
    lanes_.push_back(std::move(lane));
  }
}

StreamedAllreduce::Range StreamedAllreduce::range_of(const Lane& lane, uint64_t piece) const {
  const size_t first = piece % lane.pieces * layout_.piece;
  return {lane.start + first, std::min(layout_.piece, lane.count - first)};
}

size_t StreamedAllreduce::down_offset(const Lane& lane, size_t ring, uint64_t piece) const {
  const size_t slot =
      lane.rings.up * layout_.window + ring * layout_.down_window + piece % layout_.down_window;
  return layout_.parts[lane.index].scratch[slot];
}

void StreamedAllreduce::on_value(int peer, const ValueNotice& notice) {
  Lane& lane = lanes_[notice.segment];
  if (notice.header.kind == NoticeKind::credit) {
    lane.acknowledged = std::min(notice.extent, lane.sent_up);
    lane.wanted = std::max(lane.wanted, notice.clock);
    return;
  }
  const auto inlet = std::find_if(lane.inlets.begin(), lane.inlets.end(),
                                  [&](const Inlet& inlet) { return inlet.peer == peer; });
  if (inlet == lane.inlets.end() || notice.extent != range_of(lane, inlet->received).count) {
    throw rdma::TransportError("a piece arrived that the plan does not have");
  }
  const uint64_t freed = peer == lane.tree.parent ? lane.released : lane.come_down;
  if (inlet->received - freed == inlet->ring.size()) {
    throw rdma::TransportError("a piece arrived that its ring has no room for");
  }
  inlet->ring[inlet->received++ % inlet->ring.size()] = {
      {notice.clock, notice.contributors, notice.header.flags, notice.cause, engine_.empty_polls()},
      admit_value(peer, notice, 0)};
  if (peer != lane.tree.parent || is_pair_) return;
  lane.acknowledged = inlet->received;
  lane.waves_kept = std::min<size_t>(notice.header.spare, kMaxWavesKept);
}

const std::byte* StreamedAllreduce::read(const Lane& lane, const Inlet& inlet,
                                         uint64_t piece) const {
  const Value& value = inlet[piece];
  if (value.provenance.contributors == 0) return nullptr;
  return value_from(inlet.peer, value.offset, range_of(lane, piece).count * wire_size_);
}

// The cause is the rank that is furthest behind, and of those the one that was heard last. What was
// found waiting when this rank came was not late.
void StreamedAllreduce::merge(Provenance& into, const Provenance& other) const {
  const bool later =
      other.arrival > into.arrival || (other.arrival == into.arrival && other.cause == rank_);
  if (into.cause < 0 || other.clock < into.clock || (other.clock == into.clock && later)) {
    into.cause = other.cause;
    into.arrival = other.arrival;
  }
  into.clock = std::min(into.clock, other.clock);
  into.contributors += other.contributors;
  into.activities |= other.activities;
}

StreamedAllreduce::Provenance StreamedAllreduce::gather_subtree(const Lane& lane, uint64_t piece) {
  Provenance provenance;
  operands_.clear();
  for (int input : lane.subtree) {
    const Provenance& from = input == kOwn ? own_ : lane.inlets[input][piece].provenance;
    merge(provenance, from);
    if (from.contributors == 0) continue;
    operands_.push_back(input == kOwn ? own_piece(range_of(lane, piece))
                                      : read(lane, lane.inlets[input], piece));
  }
  return provenance;
}

void StreamedAllreduce::send_piece(const Lane& lane, int reader, uint64_t piece,
                                   const Provenance& provenance, size_t offset, bool urgent) {
  const uint16_t waves_kept = std::min(layout_.down_window / lane.pieces, kMaxWavesKept);
  ValueNotice notice{{0, NoticeKind::data, provenance.activities, waves_kept},
                     lane.index,
                     provenance.contributors,
                     provenance.clock,
                     range_of(lane, piece).count,
                     provenance.cause,
                     0,
                     {}};
  send_value(reader, notice, offset, 0, piece, urgent);
}

bool StreamedAllreduce::children_have_sent(const Lane& lane, uint64_t piece) const {
  return std::all_of(lane.inlets.begin(), lane.inlets.begin() + lane.tree.children.size(),
                     [&](const Inlet& child) { return child.received > piece; });
}

// What lies in shared host memory is read in place: a pair's whole slots, or a parent's deep ring.
size_t StreamedAllreduce::waves_held(const Lane& lane) const {
  const int peer = lane.tree.parent;
  const bool in_place = !on_gpu() && shares_memory(peer) && !address(peer).on_gpu;
  return std::max<size_t>(lane.pieces <= layout_.window, in_place ? is_pair_ + lane.waves_kept : 0);
}

bool StreamedAllreduce::has_credit(const Lane& lane) const {
  const bool can_go_up = lane.sent_up - lane.acknowledged < layout_.window;
  if (is_pair_) return can_go_up || holds_a_wave(lane);
  return can_go_up && (lane.sent_up - lane.released < layout_.window || holds_a_wave(lane));
}

size_t StreamedAllreduce::send_up(Lane& lane) {
  const uint64_t piece = lane.sent_up;
  if (lane.tree.is_root() || piece == lane.offered || !has_credit(lane) ||
      !children_have_sent(lane, piece)) {
    return 0;
  }
  ++lane.sent_up;
  const Range range = range_of(lane, piece);
  const Provenance provenance = gather_subtree(lane, piece);
  if (operands_.empty() || !lane.rings.up) {
    const size_t offset = operands_.empty() ? 0 : slot_offset(own_slot_, range);
    send_piece(lane, lane.tree.parent, piece, provenance, offset);
    return 1;
  }
  const size_t offset = layout_.parts[lane.index].scratch[piece % layout_.window];
  arithmetic_->combine(at(offset), operands_, range.count);
  send_piece(lane, lane.tree.parent, piece, provenance, offset);
  return work_on(range);
}

bool StreamedAllreduce::can_come_down(const Lane& lane) const {
  const uint64_t piece = lane.come_down;
  if (piece == lane.offered) return false;
  return lane.tree.is_root() ? children_have_sent(lane, piece)
                             : lane.inlets.back().received > piece;
}

std::set<int> StreamedAllreduce::awaited_neighbours() const {
  std::set<int> peers;
  if (!call_.active) return peers;
  for (const Lane& lane : lanes_) {
    for (const Inlet& inlet : lane.inlets) {
      const bool is_parent = inlet.peer == lane.tree.parent;
      const uint64_t next = lane.tree.is_root() ? lane.come_down : lane.sent_up;
      const bool owes = is_parent ? std::min(lane.acknowledged, inlet.received) < lane.sent_up
                                  : inlet.received == next && next < lane.offered;
      if (owes) peers.insert(inlet.peer);
    }
  }
  return peers;
}

}  // namespace ssp
