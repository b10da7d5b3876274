// Chooses, by timing both, whether a contribution is copied into its slot through the cache or past
// it. If the reader's core shares a cache with this one, through is up to twice as fast. If not, as
// between the chiplets of one processor, each line must first be taken back from the reader's
// cache, and past is twice as fast. The scheduler can change which holds at any time.
#pragma once

#include <algorithm>

#include "ssp_coll/native/engine/clock.hpp"

namespace ssp {

class StorePolicy {
 public:
  // Calls `copy(bool bypass_cache)`.
  template <class Copy>
  void run(size_t bytes, const Copy& copy) {
    if (bytes < kLeastBytes) return copy(false);
    // A tie goes to the cache, which is also better for the reader.
    bool bypass = kMargin * cost_[true] < cost_[false];
    if (++copies_ % kTrialEvery == 0) bypass = !bypass;
    const Instant began = now();
    copy(bypass);
    const double sample = static_cast<double>((now() - began).count()) / bytes;
    // Capped, since a copy that was preempted says nothing.
    double& cost = cost_[bypass];
    cost = cost == 0 ? sample : (cost + std::min(sample, 2 * cost)) / 2;
  }

 private:
  static constexpr size_t kLeastBytes = 16 << 10;
  static constexpr unsigned kTrialEvery = 31;
  static constexpr double kMargin = 1.2;

  double cost_[2] = {0, 0};  // nanoseconds a byte
  unsigned copies_ = 0;
};

}  // namespace ssp
