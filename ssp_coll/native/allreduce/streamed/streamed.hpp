// What the streamed executors share: a segment's pieces go up its tree and come down again,
// through rings that hold a few of them. One pass of the whole array is a *wave*.
//
// Pieces are numbered from the name's start, and piece q uses slot q mod W of each ring. A rank
// sends q up only once it has released q - W, which came down. So a piece that goes up is the
// credit for the ring that leads down, and a piece that comes down is the credit for the one that
// leads up. Only a pair, whose pieces cross, sends credits of their own.
//
// A parent in shared memory may keep a whole wave or two for each child, which then releases them
// at leisure.
#pragma once

#include "ssp_coll/native/allreduce/allreduce.hpp"
#include "ssp_coll/native/allreduce/streamed/rings.hpp"

namespace ssp {

class StreamedAllreduce : public Allreduce {
 public:
  std::set<int> awaited_neighbours() const override;

 protected:
  // What a notice says of the ranks behind a piece.
  struct Provenance {
    uint64_t clock = kForever;  // the least
    uint32_t contributors = 0;  // a piece with none has no payload
    uint8_t activities = 0;
    int cause = -1;
    uint64_t arrival = 0;  // Engine::empty_polls when the piece that brought `cause` came
  };
  struct Value {
    Provenance provenance;
    size_t offset = 0;
  };
  struct Inlet {
    int peer;
    std::vector<Value> ring;
    uint64_t received = 0;

    const Value& operator[](uint64_t piece) const { return ring[piece % ring.size()]; }
  };
  // One segment. The counters are of pieces.
  struct Lane {
    uint32_t index;
    size_t start;
    size_t count;
    size_t pieces;  // in a wave
    Tree tree;
    OwnRings rings;
    std::vector<Inlet> inlets = {};  // the children, then the parent
    std::vector<int> subtree = {};   // Tree::subtree, with indices into `inlets` for the children
    uint64_t offered = 0;            // this rank's own value exists
    uint64_t sent_up = 0;
    uint64_t come_down = 0;
    uint64_t released = 0;      // the parent's value will not be read again
    uint64_t acknowledged = 0;  // the parent will not read this rank's value again
    uint64_t credited = 0;      // releases that the other of a pair has been told of
    uint64_t wanted = 0;        // and those that it has asked for
    size_t waves_kept = 0;      // by the parent, as its notices say, in NoticeHeader::spare
  };
  // Elements of the array.
  struct Range {
    size_t start;
    size_t count;
  };

  StreamedAllreduce(Group&, Identity, const Blueprint&);

  // The piece that the rank itself adds to this wave. It has contributors.
  virtual const std::byte* own_piece(Range range) const { return in_slot(own_slot_, range); }

  Range range_of(const Lane&, uint64_t piece) const;
  size_t slot_offset(int slot, Range range) const {
    return layout_.whole_slot(slot) + range.start * wire_size_;
  }
  std::byte* in_slot(int slot, Range range) const { return at(slot_offset(slot, range)); }
  size_t down_offset(const Lane&, size_t ring, uint64_t piece) const;
  // Null if the piece has no contributors.
  const std::byte* read(const Lane&, const Inlet&, uint64_t piece) const;
  void merge(Provenance& into, const Provenance&) const;
  // Makes `operands_` the subtree's values of a piece.
  Provenance gather_subtree(const Lane&, uint64_t piece);
  // In a tree, a rank is attentive while it is in a wave, and has no use for a piece before.
  void send_piece(const Lane&, int reader, uint64_t piece, const Provenance&, size_t offset,
                  bool urgent = false);
  // Returns the bytes that it worked on, or 0 if no piece can go up.
  size_t send_up(Lane&);
  bool can_come_down(const Lane&) const;
  // How many of the parent's whole waves can wait where they are.
  size_t waves_held(const Lane&) const;
  bool holds_a_wave(const Lane& lane) const { return waves_held(lane) > 0; }
  // What `step` returns for a piece.
  size_t work_on(Range range) const { return std::max<size_t>(range.count * wire_size_, 1); }
  bool has_spare_slot() const { return layout_.whole_slots > streamed_whole_slots(spec_); }

  const bool is_pair_;
  std::vector<Lane> lanes_;
  Provenance own_;  // of this wave
  int own_slot_ = -1;

 private:
  void on_value(int peer, const ValueNotice&) final;
  bool children_have_sent(const Lane&, uint64_t piece) const;
  bool has_credit(const Lane&) const;
};

}  // namespace ssp
