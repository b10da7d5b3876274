// The rule on a notice's length, which every link enforces.
#pragma once

#include "rdma/native/fabric.hpp"

namespace rdma {

inline void check_notice(std::string_view notice) {
  if (notice.empty() || notice.size() > kMaxNoticeBytes) {
    throw TransportError("a notice must have 1 to " + std::to_string(kMaxNoticeBytes) +
                         " bytes, not " + std::to_string(notice.size()));
  }
}

}  // namespace rdma
