// Streams an array above staleness 0. Waves run behind the calls, one at a time.
//
// A rank enters a wave with its clock and all that it has not sent, and learns from it the *level*:
// the least clock that any rank entered with. It enters the next once its own clock is above that.
// So waves go on exactly while they can raise the level, and calls that come in between merge.
// A flush is the clock kForever, and ends with the wave that has that level.
//
// Two whole slots hold what this rank has in the wave, and what it has for the next.
#pragma once

#include "ssp_coll/native/allreduce/streamed/stale_stream.hpp"

namespace ssp {

class WaveAllreduce final : public StaleStream {
 public:
  WaveAllreduce(Group& group, Identity identity, const Blueprint& blueprint)
      : StaleStream(group, std::move(identity), blueprint) {}
  uint64_t least_clock_heard() const override { return level_; }

 private:
  void start_segments() override;
  size_t step(size_t segment) override;
  int reserve_whole_slot() override;
  void on_segments_finished() override;
  bool attentive() const override { return call_.active || lanes_in_wave_ > 0 || wants_wave(); }
  bool can_deliver(const Lane&) const override;

  int free_slot(int besides) const;
  bool wants_wave() const { return lanes_in_wave_ == 0 && taken() && clock_to_send_ > level_; }
  bool has_room(const Lane&) const;
  bool can_enter_wave() const;
  void enter_wave();
  size_t move_wave(Lane&);
  size_t come_down(Lane&);
  void serve_children(Lane&, uint64_t piece, Heard&);
  // Returns how many elements it has done.
  size_t sum_sides_at_once(const Lane&, uint64_t piece, const Heard&);
  void fold_sides(const Lane&, uint64_t piece, size_t first, size_t count, const Heard&);

  int next_slot_ = -1;  // for the next wave: what has not been sent (`once`), or the newest
  int call_slot_ = -1;  // this call's contribution alone, if a slot has that
  bool merging_ = false;
  uint64_t clock_to_send_ = 0;
  uint8_t activity_to_send_ = 0;
  uint64_t level_ = 0;
  uint64_t wave_level_ = 0;  // as far as this wave has shown it
  size_t lanes_in_wave_ = 0;
  std::vector<const std::byte*> sides_;
  std::vector<void*> targets_;
  std::vector<Provenance> provenances_;
};

}  // namespace ssp
