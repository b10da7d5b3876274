// The enums and plain values that Python shares with the engine, so that each is defined once.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "ssp_coll/native/allreduce/program.hpp"
#include "ssp_coll/native/cuda/gpu_memory.hpp"
#include "ssp_coll/native/engine/bound.hpp"
#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {

void bind_types(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Dtype>(module, "Dtype")
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("complex64", Dtype::complex64)
      .value("complex128", Dtype::complex128)
      .value("int32", Dtype::int32)
      .value("int64", Dtype::int64)
      .value("int8", Dtype::int8)
      .value("int16", Dtype::int16)
      .value("uint8", Dtype::uint8)
      .value("uint16", Dtype::uint16)
      .value("uint32", Dtype::uint32)
      .value("uint64", Dtype::uint64)
      .value("float128", Dtype::float128)
      .value("complex256", Dtype::complex256);
  module.def("widened", &widened);
  nb::enum_<Op>(module, "Op")
      .value("sum", Op::sum)
      .value("prod", Op::prod)
      .value("min", Op::min)
      .value("max", Op::max)
      .value("land", Op::land)
      .value("lor", Op::lor)
      .value("lxor", Op::lxor)
      .value("band", Op::band)
      .value("bor", Op::bor)
      .value("bxor", Op::bxor);
  nb::enum_<Compression>(module, "Compression")
      .value("none", Compression::none)
      .value("bfloat16", Compression::bfloat16)
      .value("int8", Compression::int8);
  nb::class_<BoundRule>(module, "BoundRule", "For simulations.")
      .def(nb::init<uint64_t>())
      .def_prop_ro("value", &BoundRule::value)
      .def_prop_ro("sets_the_pace", &BoundRule::sets_the_pace)
      .def("adapt", [](BoundRule& rule, double length, double waited, uint64_t lag, bool hears) {
        rule.adapt({length, waited, waited, lag, hears});
      });
  nb::class_<Spec>(module, "Spec")
      .def(nb::init<Dtype, Op, bool, bool, uint64_t>(), "dtype"_a, "op"_a, "mean"_a, "once"_a,
           "staleness"_a)
      .def_ro("staleness", &Spec::staleness)
      .def_rw("fleeting", &Spec::fleeting)
      .def_rw("in_flight", &Spec::in_flight)
      .def_rw("pairwise", &Spec::pairwise)
      .def_rw("largest_block", &Spec::largest_block)
      .def_rw("patience", &Spec::patience, nb::for_setter(nb::arg().none()))
      .def_rw("compression", &Spec::compression)
      .def_prop_ro("wire_dtype", &Spec::wire_dtype);
  nb::enum_<cuda::GpuDirect>(module, "GpuDirect")
      .value("auto", cuda::GpuDirect::automatic)
      .value("require", cuda::GpuDirect::required)
      .value("off", cuda::GpuDirect::off);

  using Text = std::string;
  nb::class_<Identity>(module, "Identity")
      .def(nb::init<Text, Text, Text, Text>(), "key"_a, "label"_a, "signature"_a, "context"_a);
  nb::enum_<Channel::State>(module, "ChannelState")
      .value("connecting", Channel::State::connecting)
      .value("mismatched", Channel::State::mismatched)
      .value("running", Channel::State::running)
      .value("stopping", Channel::State::stopping)
      .value("closed", Channel::State::closed);
  nb::class_<Offer>(module, "Offer")
      .def_ro("signature", &Offer::signature)
      .def_ro("context", &Offer::context)
      .def_ro("arrival", &Offer::arrival);
  nb::enum_<Answer::Kind>(module, "AnswerKind")
      .value("none", Answer::Kind::none)
      .value("release", Answer::Kind::release)
      .value("flush", Answer::Kind::flush)
      .value("flush_all", Answer::Kind::flush_all);
  nb::class_<Answer>(module, "Answer")
      .def_ro("kind", &Answer::kind)
      .def_ro("arrival", &Answer::arrival);
  nb::enum_<Failure::Kind>(module, "FailureKind")
      .value("lost", Failure::Kind::lost)
      .value("transport", Failure::Kind::transport)
      .value("resource", Failure::Kind::resource)
      .value("internal", Failure::Kind::internal)
      .value("gpu", Failure::Kind::gpu);
  nb::class_<Failure>(module, "Failure")
      .def_ro("kind", &Failure::kind)
      .def_ro("rank", &Failure::rank)
      .def_ro("witness", &Failure::witness)
      .def_ro("reason", &Failure::reason);
}

}  // namespace ssp
