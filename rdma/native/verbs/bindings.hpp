#pragma once

#include <nanobind/nanobind.h>

namespace rdma {

// Adds `verbs_problem` and `open_verbs`. Transport must have been bound.
void bind_verbs(nanobind::module_&);

}  // namespace rdma
