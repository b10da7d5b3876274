// How to open the verbs transport. Python chooses the values; rdma/verbs_options.py explains them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rdma::verbs {

struct Rail {
  std::string device;
  uint8_t port;
  uint8_t gid_index;
  uint16_t pkey_index;
};

struct Config {
  int rank;
  int size;
  std::vector<Rail> rails;
  uint8_t service_level;
  uint8_t traffic_class;
  double timeout_seconds;
  uint32_t queue_pairs;
  bool use_inline;
  bool relaxed_ordering;
  uint32_t signal_every;
  uint32_t poll_batch;
  int numa_node;  // where to put registered memory, or -1
};

}  // namespace rdma::verbs
