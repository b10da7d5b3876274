#include "ssp_coll/native/kernels/bindings.hpp"
#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {
void bind_ledger(nanobind::module_&);
}

NB_MODULE(_engine, module) {
  // That module defines the fabric's type and translates its exceptions.
  nanobind::module_::import_("rdma._fabric");
  // A forked child keeps its parent's objects to the end, on purpose.
  nanobind::set_leak_warnings(false);
  ssp::bind_kernels(module);
  ssp::bind_types(module);
  ssp::bind_driver(module);
  ssp::bind_allreduce(module);
  ssp::bind_broadcast(module);
  ssp::bind_fast_call(module);
  ssp::bind_by_name(module);
  ssp::bind_ledger(module);
  ssp::bind_cuda(module);
  ssp::bind_table(module);
  ssp::bind_exit_status(module);
  module.def("sources_digest", [] { return SSP_SOURCES_DIGEST; });
}
