#pragma once

#include <chrono>

namespace ssp {

using Nanos = std::chrono::nanoseconds;
using Instant = std::chrono::steady_clock::time_point;

inline Instant now() { return std::chrono::steady_clock::now(); }

inline Nanos from_seconds(double seconds) {
  return std::chrono::duration_cast<Nanos>(std::chrono::duration<double>(seconds));
}

inline double to_seconds(Nanos span) { return std::chrono::duration<double>(span).count(); }

}  // namespace ssp
