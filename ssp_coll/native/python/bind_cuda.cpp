#include <nanobind/stl/string.h>

#include "ssp_coll/native/cuda/gpu.hpp"
#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {

void bind_cuda(nb::module_& module) {
  module.def("gpus", [] {
    constexpr const char* kFlushNames[] = {"needless", "host", "unavailable"};
    nb::list gpus;
    for (int index = 0, count = cuda::GpuFacts::count(); index < count; ++index) {
      const cuda::GpuFacts facts(index);
      nb::dict gpu;
      gpu["index"] = index;
      gpu["name"] = facts.name;
      gpu["pci"] = facts.pci;
      gpu["dmabuf"] = facts.dmabuf;
      gpu["flush"] = kFlushNames[static_cast<int>(facts.flush)];
      gpu["in_use"] = facts.in_use;
      gpus.append(gpu);
    }
    return gpus;
  });
}

}  // namespace ssp
