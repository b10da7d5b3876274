#pragma once

#include <nanobind/nanobind.h>

namespace ssp {

// Adds the submodule `_kernels`, through which tests reach every instruction set.
void bind_kernels(nanobind::module_&);

}  // namespace ssp
