// Runs a plan at staleness above 0.
//
// A node's clock is the least of its inputs', and the node is sent when that rises and its readers
// have credit. Until then `latest` lets newer inputs replace older ones, and `once` adds them up,
// so a caller never waits for a mailbox. A flush is a call with the clock kForever.
//
// Arrivals are read where they lie, as late as possible. A reader is woken only if it forwards, or
// if its mailbox is full: then it frees the mailbox, which lets the newest data through.
//
// It also runs an exchange at staleness 0, where an inlet admits no value before its call. In an
// exchange, ranks cannot see when all have ended. So one that has ended says so once, which stands
// for every later round, and from then on only frees its mailboxes.
#pragma once

#include <utility>

#include "ssp_coll/native/allreduce/allreduce.hpp"
#include "ssp_coll/native/allreduce/slot_pool.hpp"

namespace ssp {

class StaleAllreduce final : public Allreduce {
 public:
  StaleAllreduce(Group&, Identity, const Blueprint&);
  std::set<int> awaited_neighbours() const override;
  uint64_t least_clock_heard() const override;

 private:
  struct Value {
    uint64_t clock = 0;
    size_t offset = 0;
    uint32_t contributors = 0;
    uint8_t activities = 0;
    int cause = -1;
    uint64_t calls = 0;  // the clock, or in a flush the last one before it
    bool is_inline = false;
    alignas(16) std::byte inline_payload[sizeof(ValueNotice::inline_payload)] = {};
  };
  // An incoming edge, or this rank's own contributions. The counts are of values since the start.
  struct Inlet {
    int peer;
    Value mailbox[kMaxWindow] = {};
    Value newest = {};
    uint64_t received = 0;
    uint64_t admitted = 0;  // the rest belong to the next round
    uint64_t released = 0;
    uint64_t credited = 0;  // releases that the peer has been told of

    uint64_t take_credit_due() { return released - std::exchange(credited, released); }
  };
  struct Tap {
    size_t inlet;
    uint64_t read = 0;  // `once`: values already counted
  };
  struct Reader {
    int peer;
    uint64_t released = 0;
  };
  // A node: an outgoing edge, or the result.
  struct Sink {
    std::vector<Tap> taps;
    std::vector<Reader> readers;
    int waiting_sum = kNoSlot;  // `once`: counted, but not yet sent or delivered
    int in_flight[kMaxWindow] = {kNoSlot, kNoSlot, kNoSlot, kNoSlot};
    uint64_t sent = 0;
    uint64_t freed = 0;
    uint64_t sent_clock = 0;
    int holdup = -1;  // the inlet that last kept it waiting
    Compressor::Residual* residual = nullptr;
  };
  // Element-wise work, done a piece at a time. Nothing is released while one is under way.
  struct Task {
    enum class Kind { none, take, set_aside, send, deliver, take_and_deliver } kind = Kind::none;
    Sink* sink = nullptr;
    Value value;
    Operands operands;
    Operands packed;  // more of them, which point to their element 0 throughout
    int target = kNoSlot;
    int spent = kNoSlot;  // the waiting sum among the operands
    size_t done = 0;
  };
  struct Lane {
    uint32_t index;
    size_t start;
    size_t count;
    size_t target;
    bool contributes;
    SlotPool pool;
    std::vector<Inlet> inlets;  // this rank first, then sorted by peer
    std::vector<Sink> sinks;    // the result last
    Task task = {};
    int own_slot = kNoSlot;
    Value result = {};  // in the phase `delivered`, which lasts until the contribution is sent
    enum class Phase { idle, taking, awaiting, delivered, ending_round } phase = Phase::idle;
    bool lacks_credit = false;
  };

  void start_segments() override;
  size_t step(size_t segment) override;
  void on_value(int peer, const ValueNotice&) override;
  int reserve_whole_slot() override;
  bool attentive() const override { return call_.active || lanes_lacking_credit_ > 0; }
  bool forwards() const override;

  bool choose_task(Lane&);
  bool choose_intake(Lane&);
  bool can_deliver_at_once(const Lane&) const;
  bool choose_send(Lane&);
  bool choose_set_aside(Lane&, size_t inlet);
  void plan_task(Lane&, Task::Kind, Sink&);
  size_t run_task(Lane&);
  void finish_task(Lane&);
  void admit_contribution(Lane&, int slot);
  void note_delivery(Lane&, const Value&);

  bool only_drains(const Lane&) const;
  const std::byte* source_of(const Lane&) const;
  std::byte* target_of(const Lane&) const;
  bool reaches(Lane&, Sink&, uint64_t clock);
  void settle_inlets(Lane&);
  void return_credit(const Lane&, Inlet&);
  void send_node(Lane&, Sink&, const Value&, int slot);
  void take_credit(Lane&, int peer, uint64_t values);
  void end_round(Lane&);
  static Inlet* find_inlet(Lane&, int peer);

  std::vector<Lane> lanes_;
  size_t lanes_lacking_credit_ = 0;
};

}  // namespace ssp
