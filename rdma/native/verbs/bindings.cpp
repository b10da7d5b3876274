#include "rdma/native/verbs/bindings.hpp"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "rdma/native/verbs/transport.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace rdma {

void bind_verbs(nb::module_& module) {
  module.def("verbs_problem", &verbs::library_problem);
  module.def(
      "open_verbs",
      [](int rank, int size,
         const std::vector<std::tuple<std::string, uint8_t, uint8_t, uint16_t>>& ports,
         nb::handle options, double timeout, int numa_node) {
        const auto number = [&](const char* name) {
          return nb::cast<uint32_t>(options.attr(name));
        };
        verbs::Config config{};
        config.rank = rank;
        config.size = size;
        for (const auto& [device, port, gid, pkey] : ports) {
          config.rails.push_back({device, port, gid, pkey});
        }
        config.service_level = number("service_level");
        config.traffic_class = number("traffic_class");
        config.timeout_seconds = timeout;
        config.queue_pairs = number("queue_pairs");
        config.use_inline = nb::cast<bool>(options.attr("inline"));
        config.relaxed_ordering = nb::cast<bool>(options.attr("relaxed_ordering"));
        config.signal_every = number("signal_every");
        config.poll_batch = number("poll_batch");
        config.numa_node = numa_node;
        return verbs::open_transport(std::move(config));
      },
      "rank"_a, "size"_a, "rails"_a, "options"_a, "timeout"_a, "numa_node"_a);
}

}  // namespace rdma
