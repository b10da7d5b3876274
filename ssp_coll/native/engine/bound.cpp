#include "ssp_coll/native/engine/bound.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ssp {
namespace {

constexpr double kMemorySteps = 12;
// Staleness is not worth having for less than this share of the time.
constexpr double kNegligibleShare = 0.03;
// Waits are steady if most steps have one, or a few in a row have a long one.
constexpr double kSteadyShare = 0.75;
constexpr double kLongWaitShare = 0.2;
constexpr uint64_t kSteadyInARow = 4;
constexpr double kPauseSteps = 2;
constexpr double kLeadFading = 0.95;
constexpr uint64_t kCalmSteps = 64;
constexpr double kLeastWorkSeconds = 1e-7;
constexpr double kPatientSteps = 4;
constexpr double kLeastPatienceSeconds = 0.1;

thread_local double waited_by_this_thread = 0;

}  // namespace

bool BoundRule::sets_the_pace() const { return waited_ <= kNegligibleShare * length_; }

void BoundRule::raise_to(double value) {
  value_ = value >= ceiling_ ? ceiling_ : std::max<uint64_t>(value_, value);
}

void BoundRule::give_way(double value) {
  raise_to(value);
  kept_until_ = steps_ + std::min(value_, kCalmSteps);
  calm_steps_ = 0;
}

void BoundRule::adapt(const Step& step) {
  const double work = std::max(step.length - step.waited_anywhere, kLeastWorkSeconds);
  const double negligible = kNegligibleShare * step.length;
  const double weight = 1 / std::min<double>(++steps_, kMemorySteps);
  length_ += weight * (step.length - length_);
  waited_ += weight * (step.waited_anywhere - waited_);
  hindered_share_ += ((step.waited_anywhere > negligible) - hindered_share_) / kMemorySteps;
  spent_lead_ = std::max(kLeadFading * spent_lead_, double(lag_) - double(step.lag));
  lag_ = step.lag;
  const double usual = steps_ == 1 ? work : usual_work_;
  const double lost_steps = step.waited / usual, paused_steps = work / usual - 1;
  usual_work_ = std::clamp(work, usual / 2, usual * 1.1);
  pauses_ = paused_steps >= kPauseSteps ? pauses_ + 1 : 0;
  if (pauses_ == kSteadyInARow) {  // This rank has become slower.
    usual_work_ = work;
    calm_steps_ = kCalmSteps;
    return;
  }
  long_waits_ = step.waited_anywhere > kLongWaitShare * step.length ? long_waits_ + 1 : 0;

  const bool steady = hindered_share_ >= kSteadyShare || long_waits_ >= kSteadyInARow;
  const bool paced = step.hears_of_pacesetter || sets_the_pace();
  if (paced ? !steady && lost_steps >= kPauseSteps : step.waited > negligible) {
    raise_to(value_ + std::max(lost_steps, 1.0));
    calm_steps_ = 0;
  } else if (!steady && paused_steps >= std::max(kPauseSteps, value_ / 2.0)) {
    raise_to(paused_steps);  // The next such pause may be another rank's.
    calm_steps_ = 0;
  } else if ((++calm_steps_ >= kCalmSteps && !long_waits_) ||
             (paced && steady && steps_ > kept_until_)) {
    // A lead that this rank spends now and then, in pauses of its own, is worth keeping.
    const auto useful = std::max<uint64_t>(1, std::llround(spent_lead_));
    if (value_ > useful) value_ -= 1 + (value_ - useful) / (steady ? 4 : 16);
  }
}

Bound::Bound(uint64_t ceiling, std::optional<double> patience)
    : ceiling_(ceiling), patience_(patience.value_or(0)) {
  if (patience && ceiling > 0) rule_.emplace(ceiling);
}

void Bound::end_step(uint64_t clock, Trace* trace, uint32_t channel) {
  const Instant time = now();
  step_.length = to_seconds(time - entered_);
  // Another thread may have made the last call.
  step_.waited = std::min(step_.waited, step_.length);
  step_.waited_anywhere =
      std::clamp(waited_by_this_thread - waited_before_, step_.waited, step_.length);
  // No bound spares a round's first call its wait.
  calls_ = clock == 1 ? 1 : calls_ + 1;
  if (calls_ > 2) rule_->adapt(step_);
  step_.waited = 0;
  entered_ = relented_ = time;
  waited_before_ = waited_by_this_thread;
  show(trace, channel, time);
}

void Bound::show(Trace* trace, uint32_t channel, Instant time) {
  if (!trace || std::exchange(shown_, value()) == value()) return;
  trace->add({"bound", channel, -1, time, time, 0, value()});
}

void Bound::count_wait(Nanos time) {
  if (time.count() == 0) return;
  waited_by_this_thread += to_seconds(time);
  step_.waited += to_seconds(time);
}

bool Bound::relent(Trace* trace, uint32_t channel) {
  if (value() == ceiling_) return false;
  const Instant time = now();
  const bool overdue = to_seconds(time - entered_) >= patience_;
  const double usual = std::max(kLeastPatienceSeconds, kPatientSteps * rule_->step_seconds());
  if (!overdue && to_seconds(time - relented_) < usual) return false;
  relented_ = time;
  rule_->give_way(overdue ? ceiling_ : 2.0 * value());
  show(trace, channel, time);
  return true;
}

}  // namespace ssp
