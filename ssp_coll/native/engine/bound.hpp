// The staleness bound in force on this rank for one name: a fixed one, or staleness="auto".
//
// While some rank never waits, the job runs at that rank's own pace, and more staleness would buy
// nothing. So each rank tells the others whether it is such a pacesetter. A rank raises its bound
// when it waits and there is none, and after a pause. It lowers it when there is one and it waits
// at every step, since its lead then only makes its data older, and after a long calm.
#pragma once

#include <cstdint>
#include <optional>

#include "ssp_coll/native/engine/trace.hpp"

namespace ssp {

// In the flags of a notice: some rank behind it is a pacesetter.
inline constexpr uint8_t kSetsThePace = 0x80;

// The rule of staleness="auto". It reads no clock, so that a test can simulate a job with it.
class BoundRule {
 public:
  // What happened from one of this rank's clocks to the next, in seconds.
  struct Step {
    double length = 0;
    double waited = 0;           // for this name
    double waited_anywhere = 0;  // for any name
    uint64_t lag = 0;            // the staleness of the result
    bool hears_of_pacesetter = false;
  };

  explicit BoundRule(uint64_t ceiling) : ceiling_(ceiling) {}

  uint64_t value() const { return value_; }
  bool sets_the_pace() const;
  double step_seconds() const { return length_; }
  void adapt(const Step&);
  // Raises the bound for a wait that goes on, and keeps it until that lead can have been used.
  void give_way(double value);

 private:
  void raise_to(double value);

  const uint64_t ceiling_;
  uint64_t value_ = 1;
  // Moving averages over steps.
  double length_ = 0;
  double waited_ = 0;
  double hindered_share_ = 1;  // of steps with a wait; at first, no wait counts as a pause
  double usual_work_ = 0;      // a step without its waits, going by the quicker ones
  double spent_lead_ = 0;      // the largest recent fall of the lag, fading
  uint64_t lag_ = 0;
  uint64_t steps_ = 0;
  uint64_t long_waits_ = 0;  // in a row
  uint64_t pauses_ = 0;      // this rank's own, in a row
  uint64_t kept_until_ = 0;
  uint64_t calm_steps_ = 0;  // since the last reason to raise the bound
};

class Bound {
 public:
  // With `patience`, the bound adapts, and a wait of that many seconds lifts it to the ceiling.
  Bound(uint64_t ceiling, std::optional<double> patience);

  uint64_t value() const { return rule_ ? rule_->value() : ceiling_; }
  uint64_t ceiling() const { return ceiling_; }
  uint8_t flags() const { return rule_ && rule_->sets_the_pace() ? kSetsThePace : 0; }

  // The caller has come to a clock, counted from 1 in each round.
  // Changes of the bound go to the trace, if there is one.
  void enter(uint64_t clock, Trace* trace, uint32_t channel) {
    if (rule_) end_step(clock, trace, channel);
  }
  // Every name reports its waits, since a rank that waits for any of them is no pacesetter.
  void count_wait(Nanos);
  void note_result(uint64_t lag, uint8_t flags) {
    step_.lag = lag;
    step_.hears_of_pacesetter = flags & kSetsThePace;
  }
  // A program may rely on the ceiling, and have the awaited rank wait for this one. So a wait that
  // lasts for several steps doubles the bound. Returns whether it did, for a wait that goes on.
  bool relent(Trace*, uint32_t channel);

 private:
  void end_step(uint64_t clock, Trace*, uint32_t channel);
  void show(Trace*, uint32_t channel, Instant);

  const uint64_t ceiling_;
  const double patience_;
  std::optional<BoundRule> rule_;
  BoundRule::Step step_;
  Instant entered_{};
  Instant relented_{};
  double waited_before_ = 0;  // anywhere, when the step began
  uint64_t calls_ = 0;        // in this round, which a replacement rank enters at any clock
  uint64_t shown_ = 0;
};

}  // namespace ssp
