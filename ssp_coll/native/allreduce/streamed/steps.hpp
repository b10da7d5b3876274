// Streams a large array at staleness 0. Each call is one wave, whose pieces go up as they are taken
// and straight into the result as they come down.
//
// One whole slot is enough, since a call ends only when this rank's pieces have been read.
// A flushing or ended rank keeps taking steps, as in lockstep.hpp.
#pragma once

#include "ssp_coll/native/allreduce/streamed/streamed.hpp"

namespace ssp {

class StepAllreduce final : public StreamedAllreduce {
 public:
  StepAllreduce(Group&, Identity, const Blueprint&);
  uint64_t least_clock_heard() const override;

 private:
  void start_segments() override;
  size_t step(size_t segment) override;
  int reserve_whole_slot() override { return has_spare_slot() ? 1 - own_slot_ : -1; }
  void on_segments_finished() override;
  const std::byte* own_piece(Range) const override;

  uint64_t end_of_step(const Lane& lane) const { return steps_ * lane.pieces; }
  size_t take_piece(Lane&);
  void offer_piece(Lane&);
  size_t come_down(Lane&);
  // Tells the other of a pair what has been released, if it may be waiting for that.
  void credit_pair(Lane&);
  void deliver(Lane&, Range, const Provenance&);

  uint64_t steps_ = 0;
  std::vector<uint64_t> finished_steps_;  // by lane
  uint64_t steps_in_flush_ = 0;
  bool has_contribution_ = false;  // `latest`: the slot holds one that stands
  bool has_undelivered_ = false;   // `once`, in a flush: the slot holds the sum so far
};

}  // namespace ssp
