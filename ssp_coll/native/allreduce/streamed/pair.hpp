// Streams an array between two ranks above staleness 0. Neither forwards, so each piece leaves as
// soon as it has been taken, and is read where it lies by the peer's next call that comes to it.
// With `once`, ranks that keep within a call of each other move no more data than at staleness 0.
//
// Pieces leave in *passes* over the array. A piece waits until the peer has released the one of the
// pass before, and calls that come meanwhile merge into it. A sender that has to wait says so, and
// only then does the peer spend a copy on setting pieces aside.
//
// A piece takes two slots at most: one that the peer may read, and one that waits.
#pragma once

#include "ssp_coll/native/allreduce/streamed/stale_stream.hpp"

namespace ssp {

class PairAllreduce final : public StaleStream {
 public:
  PairAllreduce(Group&, Identity, const Blueprint&);
  std::set<int> awaited_neighbours() const override;
  uint64_t least_clock_heard() const override;

 private:
  // This rank's side of one piece of the array.
  struct Own {
    uint64_t clock = 0;
    uint8_t activity = 0;
    int slot = kNoWholeSlot;       // what has not been sent (`once`), or the newest
    int call_slot = kNoWholeSlot;  // this call's contribution alone
    int sent_slot = kNoWholeSlot;
    uint64_t read_until = 0;  // the peer may read `sent_slot` until it has released so many
  };
  struct Source {
    std::vector<Own> pieces;
    uint64_t pass_clock = 0;  // that of the newest pass's first piece
    uint64_t asked = 0;       // releases that the peer has been woken for
  };

  void start_segments() override;
  size_t step(size_t segment) override;
  int reserve_whole_slot() override;
  void on_segments_finished() override;
  bool attentive() const override;
  bool can_deliver(const Lane&) const override;

  size_t work(Lane&);
  size_t take_next(Lane&);
  int slot_being_read(const Lane&, const Own&) const;
  void admit_arrivals(Lane&);
  bool is_in_the_way(const Lane&) const;
  bool has_piece_to_send(const Lane&) const;
  size_t send_pieces(Lane&);

  std::vector<Source> sources_;  // by lane
};

}  // namespace ssp
