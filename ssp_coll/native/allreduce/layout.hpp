// Where a collective's values lie in its region: mailboxes, scratch slots and whole slots.
#pragma once

#include <map>
#include <optional>

#include "ssp_coll/native/allreduce/program.hpp"

namespace ssp {

inline constexpr size_t kMaxWindow = 4;
inline constexpr size_t kMaxWavesKept = 2;  // by a parent, for a child that reads them in place
// What the host works on at a time. A piece and its operands stay in the second-level cache.
inline constexpr size_t kPieceBytes = 128 << 10;

struct Layout {
  // `remote` are the peers that do not share memory with this rank.
  Layout(const Program&, const Spec&, const std::set<int>& remote, bool on_gpu = false);

  struct Part {
    size_t offset;  // within a whole slot, or kNowhere if this rank contributes nothing to it
    uint32_t twin;
    size_t bytes;
    size_t stride;
    std::vector<size_t> scratch;  // slots that hold only this segment
    // For each reader, where this segment's mailbox starts within the inbox that it keeps for us.
    std::map<int, size_t> mailboxes;
  };

  size_t whole_slot(size_t slot) const { return whole_start + slot * whole_stride; }

  size_t count = 0;  // of a contribution
  size_t contributed_parts = 0;
  bool outgrows_cache = false;  // a call's arrays and slots together, the last-level one
  size_t window = 0;            // values that an edge can have in flight; a power of two
  size_t piece = 0;             // elements in a value, if the array is streamed
  size_t down_window = 0;       // then, the pieces in a ring for a child: `window`, or whole waves
  std::vector<Part> parts;
  std::set<int> neighbours;
  std::map<int, size_t> inboxes;
  size_t inbox_bytes = 0;
  // Slots that hold the whole array in order, as buffer() needs.
  size_t whole_slots = 0;
  size_t whole_start = 0;
  size_t whole_stride = 0;
  size_t workspace = 0;  // room for a piece that no peer reads
  size_t bytes = 0;
  size_t shared_bytes = 0;  // peers use nothing beyond these
  size_t committed = 0;     // all but the last whole slot, which only buffer() brings into use

 private:
  void place_streamed_slots(const Program&, const Spec&, bool on_gpu);
};

// How many scratch slots a node takes at staleness 0.
size_t lockstep_slots(const Node&, bool is_result);

}  // namespace ssp
