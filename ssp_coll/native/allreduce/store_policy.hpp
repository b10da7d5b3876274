// Chooses, by timing each, how a slot and a result are written. The fastest way depends on
// the processor and on which caches the reader's core shares with this one, which the scheduler can
// change at any time. The slowest can take three times as long.
//
// Much of a store's cost falls on its reader. So trials go by calls, which all ranks number alike,
// so that they try the same way together, and they time the reading as well as the writing.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <utility>
#include <vector>

#include "ssp_coll/native/engine/clock.hpp"
#include "ssp_coll/native/kernels/kernels.hpp"

namespace ssp {

class StorePolicy {
 public:
  struct Way {
    Store slot;
    bool result_past_cache = false;
  };

  explicit StorePolicy(std::vector<Way> ways)
      : ways_(std::move(ways)), medians_(ways_.size(), INFINITY) {}

  Way way() const { return ways_[way_]; }

  void enter(uint64_t call) {
    if (ways_.size() == 1) return;
    if (timing_) judge();
    const uint64_t phase = call % kCallsPerRound, per_trial = kSettlingCalls + kTimedCalls;
    const bool on_trial = phase < ways_.size() * per_trial;
    way_ = on_trial ? phase / per_trial : best_;
    timing_ = on_trial && phase % per_trial >= kSettlingCalls;
  }

  template <class Work>
  void time_writing(size_t count, const Work& work) {
    timing_ ? writing_.add(count, work) : work();
  }
  template <class Work>
  void time_reading(size_t count, const Work& work) {
    timing_ ? reading_.add(count, work) : work();
  }
  template <class Work>
  void time_both(size_t count, const Work& work) {
    time_writing(count, work);
    if (timing_) reading_.elements += count;
  }

 private:
  // One for each of the slots that are used in turn: they are still as the last way left them.
  static constexpr uint64_t kSettlingCalls = 2;
  static constexpr uint64_t kTimedCalls = 3;  // for each way; their median counts
  static constexpr uint64_t kCallsPerRound = 512;

  struct Tally {
    Nanos time{0};
    size_t elements = 0;

    template <class Work>
    void add(size_t count, const Work& work) {
      const Instant began = now();
      work();
      // Stores that still wait for their cache lines are part of the cost.
      std::atomic_thread_fence(std::memory_order_seq_cst);
      time += now() - began;
      elements += count;
    }
    double cost() const { return elements ? to_seconds(time) / elements : INFINITY; }
  };

  void judge() {
    costs_[sampled_++] = writing_.cost() + reading_.cost();
    writing_ = reading_ = {};
    if (sampled_ < costs_.size()) return;
    sampled_ = 0;
    const auto median = costs_.begin() + costs_.size() / 2;
    std::nth_element(costs_.begin(), median, costs_.end());
    medians_[way_] = *median;
    if (way_ + 1 < ways_.size()) return;
    // A way during which the peers were late has not been judged, so the choice stands.
    if (std::all_of(medians_.begin(), medians_.end(),
                    [](double cost) { return cost < INFINITY; })) {
      best_ = std::min_element(medians_.begin(), medians_.end()) - medians_.begin();
    }
  }

  const std::vector<Way> ways_;
  std::array<double, kTimedCalls> costs_{};
  std::vector<double> medians_;  // by way
  size_t sampled_ = 0;
  size_t way_ = 0;
  size_t best_ = 0;
  bool timing_ = false;
  Tally writing_, reading_;
};

}  // namespace ssp
