#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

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
      gpu["architecture"] = facts.architecture;
      gpu["dmabuf"] = facts.dmabuf;
      gpu["flush"] = kFlushNames[static_cast<int>(facts.flush)];
      gpu["in_use"] = facts.in_use;
      gpus.append(gpu);
    }
    return gpus;
  });
  module.def("enter_gpu", [](int index) {
    nb::gil_scoped_release released;  // Making a context is slow.
    cuda::Gpu::at(index).enter();
  });
  module.def("leave_gpu", &cuda::Gpu::leave);
  module.def("load_kernels", [](int index, nb::bytes image, const std::vector<std::string>& names) {
    const char* code = image.c_str();
    nb::gil_scoped_release released;
    std::vector<uintptr_t> handles;
    for (cuda::Function kernel : cuda::Gpu::at(index).load(code, names)) {
      handles.push_back(reinterpret_cast<uintptr_t>(kernel));
    }
    return handles;
  });
}

}  // namespace ssp
