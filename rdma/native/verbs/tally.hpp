// The transport's counters. docs/verbs.md says what each one counts.
#pragma once

#include "rdma/native/fabric.hpp"

namespace rdma::verbs {

#define RDMA_VERBS_COUNTERS(F) \
  F(arms)                      \
  F(bytes_written)             \
  F(completions)               \
  F(connect_retries)           \
  F(credit_messages)           \
  F(credit_stalls)             \
  F(events)                    \
  F(inline_posts)              \
  F(multi_completion_polls)    \
  F(notices)                   \
  F(peers)                     \
  F(polls)                     \
  F(posts)                     \
  F(queue_pairs)               \
  F(receive_posts)             \
  F(reconnections)             \
  F(send_queue_peak)           \
  F(send_queue_stalls)         \
  F(signaled)                  \
  F(stripes)                   \
  F(work_requests)

struct Tally {
#define RDMA_DECLARE(name) uint64_t name = 0;
  RDMA_VERBS_COUNTERS(RDMA_DECLARE)
#undef RDMA_DECLARE
  uint64_t rail_bytes[kMaxRails] = {};

  void add_to(Counters& counters, size_t rails) const {
#define RDMA_ADD(name) counters["verbs." #name] += name;
    RDMA_VERBS_COUNTERS(RDMA_ADD)
#undef RDMA_ADD
    for (size_t rail = 0; rail < rails; ++rail) {
      counters["verbs.rail" + std::to_string(rail) + "_bytes"] += rail_bytes[rail];
    }
  }
};

}  // namespace rdma::verbs
