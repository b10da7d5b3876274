// Streams an array above staleness 0. Waves run behind the calls, one at a time.
//
// A rank enters a wave with its clock and all that it has not sent, and learns from it the *level*:
// the least clock that any rank entered with. It enters the next once its own clock is above that.
// So waves go on exactly while they can raise the level, and calls that come in between merge.
// A flush is the clock kForever, and ends with the wave that has that level.
//
// What comes down to a rank leaves out its own side, so a result adds the caller's contribution and
// needs no subtraction. Three whole slots hold what the others have sent, what this rank has in the
// wave, and what it has for the next.
#pragma once

#include "ssp_coll/native/allreduce/streamed/streamed.hpp"

namespace ssp {

class WaveAllreduce final : public StreamedAllreduce {
 public:
  WaveAllreduce(Group&, Identity, const Blueprint&);
  uint64_t least_clock_heard() const override { return level_; }

 private:
  static constexpr int kOthersSlot = 0;

  // What the other ranks have sent for one piece of the array.
  struct Heard {
    Provenance provenance = {0};
    bool gathered = false;            // some of it is in kOthersSlot
    const std::byte* held = nullptr;  // the newest, if that still lies where it arrived
  };
  // A lane's part in the results.
  struct Outlet {
    std::vector<Heard> pieces;
    size_t taken;  // in this call
    size_t delivered;
  };

  void start_segments() override;
  size_t step(size_t segment) override;
  int reserve_whole_slot() override;
  void on_segments_finished() override;
  bool attentive() const override { return call_.active || lanes_in_wave_ > 0 || wants_wave(); }

  // The caller's side.
  int free_slot(int besides) const;
  size_t take_piece(Lane&, Outlet&);
  bool can_deliver(const Outlet&) const;
  // `own` is the caller's part, unless that is null. With `keep_in`, it is taken there meanwhile.
  size_t deliver_piece(Lane&, Outlet&, const std::byte* own, bool waited,
                       std::byte* keep_in = nullptr);

  // The waves' side.
  bool wants_wave() const { return lanes_in_wave_ == 0 && taken() && clock_to_send_ > level_; }
  bool can_enter_wave() const;
  void enter_wave();
  size_t move_wave(Lane&);
  size_t come_down(Lane&);
  void serve_children(Lane&, uint64_t piece, Heard&);
  void fold_sides(const Lane&, uint64_t piece, size_t first, size_t count, const Heard&);
  // Folds the terms that are not null. Returns `target`, or null if there are none.
  const std::byte* fold(std::byte* target, std::initializer_list<const std::byte*>, size_t count);
  size_t set_aside(Lane&, uint64_t piece);
  void release(Lane&, Heard&);

  std::vector<Outlet> outlets_;
  int next_slot_ = -1;  // for the next wave: what has not been sent (`once`), or the newest
  int call_slot_ = -1;  // this call's contribution alone, if a slot has that
  bool merging_ = false;
  uint64_t clock_to_send_ = 0;
  uint8_t activity_to_send_ = 0;
  uint64_t level_ = 0;
  uint64_t wave_level_ = 0;  // as far as this wave has shown it
  size_t lanes_in_wave_ = 0;
  std::vector<const std::byte*> sides_;
  std::vector<Provenance> provenances_;
};

}  // namespace ssp
