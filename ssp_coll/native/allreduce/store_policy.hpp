// Chooses, by timing each, how a contribution is copied into its slot. The fastest way depends on
// the processor and on which caches the reader's core shares with this one, which the scheduler can
// change at any time. The slowest can take three times as long.
//
// Much of a store's cost falls on its reader. So trials go by the count of calls, which has all
// ranks try the same way together, and they time all of a call's work.
#pragma once

#include <atomic>
#include <vector>

#include "ssp_coll/native/engine/clock.hpp"
#include "ssp_coll/native/kernels/kernels.hpp"

namespace ssp {

class StorePolicy {
 public:
  explicit StorePolicy(std::vector<Store> candidates) : candidates_(std::move(candidates)) {}

  Store store() const { return store_; }

  void begin_call() {
    if (candidates_.size() == 1) return;
    // The quickest call counts, since one that was preempted says nothing.
    if (timing_ && spent_ < best_time_) {
      best_time_ = spent_;
      best_ = store_;
    }
    const unsigned phase = calls_++ % kCallsPerRound;
    if (phase == 0) best_time_ = Nanos::max();
    const bool on_trial = phase < candidates_.size() * kCallsPerTrial;
    store_ = on_trial ? candidates_[phase / kCallsPerTrial] : best_;
    timing_ = on_trial && phase % kCallsPerTrial >= kSettlingCalls;
    spent_ = {};
  }

  template <class Work>
  void measure(const Work& work) {
    if (!timing_) return work();
    const Instant began = now();
    work();
    // Stores that still wait for their cache lines are part of the cost.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    spent_ += now() - began;
  }

 private:
  // One for each of the slots that are used in turn: they are still as the last way left them.
  static constexpr unsigned kSettlingCalls = 2;
  static constexpr unsigned kCallsPerTrial = kSettlingCalls + 2;
  static constexpr unsigned kCallsPerRound = 512;

  const std::vector<Store> candidates_;
  Store store_ = candidates_.front();
  Store best_ = store_;
  Nanos best_time_{0};
  Nanos spent_{0};
  unsigned calls_ = 0;
  bool timing_ = false;
};

}  // namespace ssp
