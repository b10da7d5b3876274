#include "ssp_coll/native/allreduce/layout.hpp"

#include <algorithm>

#include "ssp_coll/native/allreduce/streamed/rings.hpp"

namespace ssp {
namespace {

constexpr size_t kAlignment = 128;
constexpr size_t kPageBytes = 4096;
// A deeper window saves wake-ups, which matter only while a copy is cheaper than one.
constexpr size_t kDeepWindowBytes = 256 << 10;
constexpr size_t kOutgrowsCacheBytes = 8 << 20;
// A large NumPy array starts 16 bytes into a page. With slots at a page's start, each load would
// share its low address bits with the store before it, and on Zen 3 take up to seven times as long.
constexpr size_t kShiftBytes = kPageBytes / 2;
constexpr size_t kShiftedBytes = 512 << 10;

size_t aligned(size_t bytes, size_t to = kAlignment) {
  return (std::max<size_t>(bytes, 1) + to - 1) / to * to;
}

// The most slots that a segment can hold at once when staleness is above 0.
size_t stale_slots(const Segment& segment, const Spec& spec, size_t window) {
  const size_t outlets = segment.nodes.size() - (segment.target != kNowhere);
  const size_t contribution_and_buffer = segment.contributes() ? 2 : 0;
  const size_t waiting_sums = spec.once ? outlets + 1 : 0;
  return contribution_and_buffer + outlets * window + waiting_sums;
}

}  // namespace

size_t lockstep_slots(const Node& node, bool is_result) {
  if (node.is_contribution()) return 0;
  if (!node.readers.empty()) return 2;
  return is_result && !node.packs ? 0 : 1;
}

Layout::Layout(const Program& program, const Spec& spec, const std::set<int>& remote, bool on_gpu) {
  const size_t element = size_of(spec.wire_dtype());
  const bool stale = !spec.in_lockstep();
  size_t result_count = 0;
  for (const Segment& segment : program) {
    if (segment.contributes()) count = std::max(count, segment.start + segment.count);
    if (segment.target != kNowhere) result_count += segment.count;
  }
  // An exchange's results are new arrays, which take turns in the cache with the last call's.
  outgrows_cache = std::max(count, spec.pairwise ? 2 * result_count : result_count) * element >=
                   kOutgrowsCacheBytes;
  // Both ends of an edge must find the same window.
  const size_t agreed_bytes = spec.pairwise ? spec.largest_block : count * element;
  window = stale && agreed_bytes <= kDeepWindowBytes ? kMaxWindow : 2;
  if (spec.in_flight) {
    const RingShape rings(program, spec);
    piece = rings.piece;
    window = rings.window;
  }

  // At staleness 0: this call's contribution, the last one's, and one for buffer().
  whole_slots = stale ? SIZE_MAX : 3;
  std::map<int, size_t> inbox_sizes;
  std::map<int, size_t> outbox_bytes;
  for (const Segment& segment : program) {
    const bool contributes = segment.contributes();
    contributed_parts += contributes;
    const size_t offset = contributes ? segment.start * element : kNowhere;
    Part part{offset, segment.twin, segment.count * element, 0, {}, {}};
    part.stride = aligned(piece ? piece * element : part.bytes);
    for (int peer : segment.senders()) {
      neighbours.insert(peer);
      if (remote.count(peer)) inbox_sizes[peer] += window * part.stride;
    }
    for (const Node& node : segment.nodes) {
      for (int reader : node.readers) {
        neighbours.insert(reader);
        part.mailboxes[reader] = outbox_bytes[reader];
        outbox_bytes[reader] += window * part.stride;
      }
    }
    if (stale && contributes)
      whole_slots = std::min(whole_slots, stale_slots(segment, spec, window));
    parts.push_back(std::move(part));
  }

  const bool shifted = !on_gpu && count * element >= kShiftedBytes;
  if (shifted) inbox_bytes = kShiftBytes;
  for (const auto& [peer, inbox] : inbox_sizes) {
    inboxes[peer] = inbox_bytes;
    inbox_bytes += inbox;
  }
  // The kernel sends whole pages faster, and the peers' values are then in the mailboxes.
  bytes = shifted && !inboxes.empty() ? aligned(inbox_bytes, kPageBytes) : inbox_bytes;
  whole_stride = aligned(count * element);
  if (piece) {
    place_streamed_slots(program, spec, on_gpu);
    return;
  }
  for (size_t index = 0; index < program.size(); ++index) {
    const Segment& segment = program[index];
    size_t slots = 0;
    if (stale) {
      slots = stale_slots(segment, spec, window) - (segment.contributes() ? whole_slots : 0);
    } else {
      for (const Node& node : segment.nodes) {
        slots += lockstep_slots(node, segment.is_result(node));
      }
    }
    for (; slots > 0; --slots, bytes += parts[index].stride) parts[index].scratch.push_back(bytes);
  }
  whole_start = bytes;
  committed = aligned(whole_slot(whole_slots - 1), kPageBytes);
  shared_bytes = bytes = aligned(whole_slot(whole_slots), kPageBytes);
}

void Layout::place_streamed_slots(const Program& program, const Spec& spec, bool on_gpu) {
  const size_t array_bytes = whole_stride, budget = streamed_budget(spec, array_bytes);
  whole_slots = streamed_whole_slots(spec);
  down_window = window;
  // A child that can leave a whole wave in this rank's rings is spared a copy. With room for two,
  // so is one that is ahead of the waves.
  if (spec.staleness > 0 && !on_gpu && inboxes.empty()) {
    size_t longest = 0, rings = 0;
    for (const Segment& segment : program) {
      const OwnRings own(Tree(segment), spec, on_gpu);
      longest = std::max(longest, (segment.count + piece - 1) / piece);
      rings += own.up + own.down;
    }
    for (size_t pieces = longest; pieces > 0 && pieces <= kMaxWavesKept * longest;
         pieces += longest) {
      const size_t deep_bytes = (rings * pieces + 1) * parts[0].stride;
      if (deep_bytes + (whole_slots + 1) * array_bytes + 2 * kPageBytes > budget) break;
      down_window = std::max(window, pieces);
    }
  }
  for (size_t index = 0; index < program.size(); ++index) {
    const OwnRings rings(Tree(program[index]), spec, on_gpu);
    for (size_t slots = rings.up * window + rings.down * down_window; slots > 0; --slots) {
      parts[index].scratch.push_back(bytes);
      bytes += parts[index].stride;
    }
  }
  const size_t ring_bytes = aligned(bytes, kPageBytes);
  workspace = bytes;
  whole_start = workspace + (spec.staleness > 0 ? parts[0].stride : 0);
  bytes = committed = aligned(whole_slot(whole_slots), kPageBytes);
  // The rings again on the host, and at worst mailboxes for a peer that turns out to be staged.
  const size_t staging = on_gpu ? 3 * ring_bytes : 0;
  const size_t with_spare = aligned(whole_slot(whole_slots + 1), kPageBytes);
  if (with_spare + staging <= budget) {
    ++whole_slots;
    bytes = with_spare;
  }
  shared_bytes = on_gpu ? ring_bytes : bytes;
}

}  // namespace ssp
