#include "ssp_coll/native/kernels/bindings.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "ssp_coll/native/kernels/passes.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ssp {
namespace {

using Out = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using In = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::vector<std::string_view> isa_names() {
  std::vector<std::string_view> names;
  for (const auto* isa : kernels::usable_isas()) names.push_back(isa->name);
  return names;
}

const kernels::Isa& isa_named(std::string_view name) {
  for (const auto* isa : kernels::usable_isas()) {
    if (name == isa->name) return *isa;
  }
  throw nb::value_error("this processor lacks that instruction set");
}

void reduce_arrays(std::string_view isa_name, Dtype dtype, Op op, Out out,
                   const std::vector<In>& inputs, uint32_t divisor, bool bypass_cache,
                   const std::optional<Out>& kept, bool keep_past_cache) {
  const auto& isa = isa_named(isa_name);
  const auto& passes = isa.dtypes[static_cast<size_t>(dtype)];
  if (inputs.empty() || !passes.folds[static_cast<size_t>(op)].pair ||
      (divisor != 1 && !passes.divide)) {
    throw nb::value_error("there is no such reduction");
  }
  std::vector<const void*> pointers;
  for (const In& input : inputs) {
    if (input.size() != out.size()) throw nb::value_error("the lengths differ");
    pointers.push_back(input.data());
  }
  const Reduction how{dtype, op, divisor, bypass_cache};
  const size_t count = out.size() / size_of(dtype);
  if (!kept) return kernels::reduce(isa, how, out.data(), pointers.data(), pointers.size(), count);
  if (kept->size() != out.size()) throw nb::value_error("the lengths differ");
  kernels::keep_and_reduce(isa, keep_past_cache ? Store::past_cache : Store::vector, how,
                           kept->data(), pointers[0], out.data(), pointers.data(), pointers.size(),
                           count);
}

size_t sum_sides(std::string_view isa_name, Dtype dtype,
                 const std::vector<std::optional<Out>>& outs,
                 const std::vector<std::optional<In>>& inputs, size_t count, bool bypass_cache) {
  auto address = [&](const auto& array) {
    if (array && array->size() != count * size_of(dtype))
      throw nb::value_error("the lengths differ");
    return array ? array->data() : nullptr;
  };
  std::vector<void*> targets;
  std::vector<const void*> sources;
  for (size_t side = 0; side < inputs.size(); ++side) {
    targets.push_back(address(outs.at(side)));
    sources.push_back(address(inputs[side]));
  }
  return kernels::sum_all_but_each(isa_named(isa_name), {dtype, Op::sum, 1, bypass_cache},
                                   targets.data(), sources.data(), sources.size(), count);
}

void convert_array(std::string_view isa_name, Dtype to, Out out, Dtype from, In in) {
  const size_t count = in.size() / size_of(from);
  if ((to == Dtype::float32 ? from : to) > Dtype::bfloat16 ||
      (to != Dtype::float32 && from != Dtype::float32)) {
    throw nb::value_error("there is no such conversion");
  }
  if (out.size() != count * size_of(to)) throw nb::value_error("the lengths differ");
  kernels::convert(isa_named(isa_name), to, out.data(), from, in.data(), count);
}

const BlockCodec& codec_for(std::string_view isa_name, std::string_view compression, Dtype dtype,
                            size_t plain_bytes, size_t packed_bytes) {
  const BlockCodec& codec = isa_named(isa_name).codec(
      compression == "int8" ? Compression::int8 : Compression::bfloat16, dtype);
  if ((dtype != Dtype::float32 && dtype != Dtype::float64) ||
      packed_bytes != codec.bytes(plain_bytes / size_of(dtype))) {
    throw nb::value_error("the codec does not take this dtype or these lengths");
  }
  return codec;
}

}  // namespace

void bind_kernels(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("_kernels", "Test hooks. Arrays are passed as bytes.");
  // Numbers stand for Dtype and Op, so that the parent module is free to bind those types.
  static constexpr auto dtype_at = [](size_t index) {
    if (index >= kDtypes) throw nb::value_error("no such dtype");
    return static_cast<Dtype>(index);
  };
  static constexpr auto op_at = [](size_t index) {
    if (index >= kOps) throw nb::value_error("no such op");
    return static_cast<Op>(index);
  };
  module.def("isas", isa_names);
  module.def("chosen_isa", kernel_isa);
  module.def(
      "reduce",
      [](std::string_view isa, size_t dtype, size_t op, Out out, const std::vector<In>& inputs,
         uint32_t divisor, bool bypass_cache, const std::optional<Out>& kept,
         bool keep_past_cache) {
        reduce_arrays(isa, dtype_at(dtype), op_at(op), out, inputs, divisor, bypass_cache, kept,
                      keep_past_cache);
      },
      "isa"_a, "dtype"_a, "op"_a, "out"_a.noconvert(), "inputs"_a, "divisor"_a, "bypass_cache"_a,
      "kept"_a.noconvert() = nb::none(), "keep_past_cache"_a = false);
  module.def("sum_all_but_each",
             [](std::string_view isa, size_t dtype, const std::vector<std::optional<Out>>& outs,
                const std::vector<std::optional<In>>& inputs, size_t count, bool bypass_cache) {
               return sum_sides(isa, dtype_at(dtype), outs, inputs, count, bypass_cache);
             });
  module.def("convert", [](std::string_view isa, size_t to, Out out, size_t from, In in) {
    convert_array(isa, dtype_at(to), out, dtype_at(from), in);
  });
  module.def("pack", [](std::string_view isa, std::string_view compression, size_t index,
                        Out packed, Out residual, In values) {
    const Dtype dtype = dtype_at(index);
    if (residual.size() != values.size()) throw nb::value_error("the lengths differ");
    codec_for(isa, compression, dtype, values.size(), packed.size())
        .pack(packed.data(), residual.data(), values.data(), values.size() / size_of(dtype));
  });
  module.def("unpack", [](std::string_view isa, std::string_view compression, size_t index, Out out,
                          In packed, bool add) {
    const Dtype dtype = dtype_at(index);
    const BlockCodec& codec = codec_for(isa, compression, dtype, out.size(), packed.size());
    (add ? codec.add_unpacked : codec.unpack)(out.data(), packed.data(),
                                              out.size() / size_of(dtype));
  });
  module.def("fill_identity", [](size_t dtype, size_t op, Out out) {
    fill_identity(dtype_at(dtype), op_at(op), out.data(), out.size() / size_of(dtype_at(dtype)));
  });
}

}  // namespace ssp
