#include "ssp_coll/native/allreduce/streamed/rings.hpp"

#include <algorithm>

namespace ssp {
namespace {

constexpr size_t kMaxPieceBytes = 512 << 10;
// With its header and notice, it fits eight of the packets that TCP hands to a device.
constexpr size_t kRunningPieceBytes = 504 << 10;
constexpr size_t kMaxRingPieces = 4;
// With many segments, a share of Spec::in_flight would be too small to be worth a message.
constexpr size_t kMaxRoundTrips = 16;
constexpr size_t kGrain = 32;  // elements: whole cache lines for every dtype
constexpr size_t kBudgetBytes = 32 << 20;

size_t divide_up(size_t amount, size_t by) { return (amount + by - 1) / by; }

}  // namespace

RingShape::RingShape(const Program& program, const Spec& spec) {
  const size_t element = size_of(spec.wire_dtype());
  size_t longest = 1, count = 0;
  for (const Segment& segment : program) {
    longest = std::max(longest, segment.count);
    count += segment.count;
  }
  const bool holds_all = count * element <= spec.in_flight;
  const size_t share = spec.in_flight / element / program.size();
  const size_t ring = holds_all ? longest : std::max(share, divide_up(longest, kMaxRoundTrips));
  window = holds_all ? 1 : 2;
  while (window < kMaxRingPieces && ring * element > window * kMaxPieceBytes) window *= 2;
  const size_t most = holds_all ? kMaxPieceBytes : kRunningPieceBytes;
  piece = std::min(divide_up(ring, window), most / element);
  if (piece > kGrain) piece = divide_up(piece, kGrain) * kGrain;
}

// A leaf sends straight from its contribution, unless that is on a GPU: only rings are staged.
// Above staleness 0 each child gets a value of its own.
OwnRings::OwnRings(const Tree& tree, const Spec& spec, bool on_gpu)
    : up(!tree.is_root() && (on_gpu || !tree.children.empty())),
      down(spec.staleness > 0 ? tree.children.size() : !tree.children.empty()) {}

size_t streamed_whole_slots(const Spec& spec) { return spec.staleness > 0 ? 3 : 1; }

size_t streamed_budget(const Spec& spec, size_t array_bytes) {
  return kBudgetBytes + (spec.staleness > 0 ? 4 * array_bytes : 5 * array_bytes / 2);
}

}  // namespace ssp
