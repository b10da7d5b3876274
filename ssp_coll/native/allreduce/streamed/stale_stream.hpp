// The caller's side of a streamed array above staleness 0, whichever way its pieces travel.
//
// What comes to a rank leaves out its own side, so a result adds the caller's contribution and
// needs no subtraction. One whole slot holds what the others have sent, and the rest are the
// rank's.
#pragma once

#include "ssp_coll/native/allreduce/streamed/streamed.hpp"

namespace ssp {

class StaleStream : public StreamedAllreduce {
 protected:
  static constexpr int kOthersSlot = 0;
  static constexpr int kNoWholeSlot = -1;

  // What the other ranks have sent for one piece of the array.
  struct Heard {
    Provenance provenance = {0};
    bool gathered = false;                   // some of it is in kOthersSlot
    const std::byte* held = nullptr;         // the newest, if that still lies where it arrived
    const std::byte* held_before = nullptr;  // `once`: likewise, the one before it
  };
  // A lane's part in the results.
  struct Outlet {
    std::vector<Heard> pieces;
    size_t taken;  // in this call
    size_t delivered;
  };

  StaleStream(Group&, Identity, const Blueprint&);

  // Whether the next piece of the result is due.
  virtual bool can_deliver(const Lane&) const = 0;

  void start_outlets();
  void forget_round();
  // Copies the next piece of x to `slot`, or `merges` it with what is there.
  size_t take_piece(Lane&, int slot, bool merges);
  // `slot` has the caller's part alone, unless it is kNoWholeSlot.
  size_t deliver_awaited_piece(Lane&, int slot);
  // Folds the terms that are not null. Returns `target`, or null if there are none.
  const std::byte* fold(std::byte* target, std::initializer_list<const std::byte*>, size_t count);
  // Notes where the value that has just come down lies, or with null that it is empty.
  void hold(Lane&, Heard&, const std::byte* value);
  // Moves what is held of a piece into kOthersSlot.
  size_t set_aside(Lane&, uint64_t piece);
  // Counts the oldest arrivals as released, as far as they are not held.
  void release(Lane&);

  std::vector<Outlet> outlets_;

 private:
  // `own` is the caller's part, unless that is null. With `keep_in`, it is taken there meanwhile.
  size_t deliver_piece(Lane&, const std::byte* own, bool waited, std::byte* keep_in);
};

}  // namespace ssp
