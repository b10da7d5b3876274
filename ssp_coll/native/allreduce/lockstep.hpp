// Runs a plan at staleness 0. Nodes combine only values of the same step, and stream them in
// pieces.
//
// Edges need no credits. A rank that has finished step n knows that every rank has begun it, and so
// has finished step n - 1: two slots, used in turn, are never overwritten while they are read.
// That takes a program in which some result of each rank depends on each other rank.
//
// A flushing or ended rank keeps taking steps, with its last contribution or with none, until a
// step shows that nobody is calling any more.
#pragma once

#include "ssp_coll/native/allreduce/allreduce.hpp"

namespace ssp {

class LockstepAllreduce final : public Allreduce {
 public:
  LockstepAllreduce(Group&, Identity, const Blueprint&);
  std::set<int> awaited_neighbours() const override;
  uint64_t least_clock_heard() const override;

 private:
  // A value as far as it exists. Nothing else in it counts unless `step` is the current one.
  struct Flow {
    uint64_t step = 0;
    size_t ready = 0;
    size_t offset = 0;
    uint32_t contributors = 0;
    uint8_t activities = 0;
    int cause = -1;
    uint64_t arrival = 0;  // Engine::empty_polls when it began
    bool is_inline = false;
    alignas(16) std::byte inline_payload[sizeof(ValueNotice::inline_payload)] = {};
  };
  struct Inlet {
    int peer;
    Flow by_parity[2];  // a peer can be one step ahead
  };
  struct Input {
    int source;    // as in Node
    size_t inlet;  // if the source is a peer
  };
  struct Stage {
    std::vector<Input> inputs;
    std::vector<int> readers;
    bool is_contribution;
    size_t slots[2];
    Flow flow;
    bool packs = false;
    Compressor::Residual* residual = nullptr;  // unless it only passes a peer's value on
  };
  struct Lane {
    size_t start;
    size_t count;
    size_t target;
    bool contributes;
    std::vector<Inlet> inlets;  // sorted by peer
    std::vector<Stage> stages;
    Flow own;
    size_t stages_left = 0;
    bool taking = false;
    uint64_t calls = 0;  // this round's steps in which a rank behind the result was calling
  };

  void start_segments() override;
  size_t step(size_t segment) override;
  void on_value(int peer, const ValueNotice&) override;
  int reserve_whole_slot() override;
  void on_segments_finished() override;

  int free_whole_slot() const;
  size_t take_piece(Lane&);
  void announce(size_t segment, const Stage&, size_t begin);
  size_t advance_stage(size_t segment, Stage&);
  const Flow& flow_of(const Lane&, const Input&) const;
  void begin_flow(const Lane&, Stage&);
  void gather_operands(const Lane&, const Stage&, size_t begin, size_t end);
  void pack_piece(const Stage&, size_t begin, size_t end, bool is_result);
  void deliver(size_t segment, const Flow& result, size_t begin, size_t end);

  std::vector<Lane> lanes_;
  std::vector<int> first_readers_;
  Operands packed_;  // beside `operands_`
  uint64_t step_ = 0;
  uint64_t steps_in_flush_ = 0;
  int slot_ = -1;  // whole slots of this step and the one before
  int previous_slot_ = -1;
  bool has_contribution_ = false;  // `latest`: slot_ holds one that stands
  bool has_undelivered_ = false;   // `once`, in a flush: slot_ holds the sum so far
};

}  // namespace ssp
