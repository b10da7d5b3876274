// Positions in their order: every clock of a round, its flush, the next round, and at last the end.
#pragma once

#include <tuple>

#include "ssp_coll/native/engine/control_plane.hpp"

namespace ssp::table {

inline constexpr Position kEnded{kForever, kForever};

inline bool before(Position first, Position second) {
  return std::tie(first.round, first.clock) < std::tie(second.round, second.clock);
}

}  // namespace ssp::table
