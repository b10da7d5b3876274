// The arguments that an allreduce takes natively. All others go through Python, which checks them.
#pragma once

#include <vector>

#include "ssp_coll/native/python/block_arguments.hpp"
#include "ssp_coll/native/python/gil.hpp"
#include "ssp_coll/native/python/numpy.hpp"

namespace ssp {
namespace {

// NumPy arrays for the engine to read and write. There is no `out` if the arguments were declined.
struct CallArrays {
  nb::object x;
  nb::object out;
  nb::object tensor;  // what the caller gets instead of `out`, if x was a tensor or a dict
};

class FastArguments {
 public:
  FastArguments(std::vector<npy_intp> shape, npy_intp item_bytes)
      : shape_(std::move(shape)),
        item_bytes_(item_bytes),
        bytes_(bytes_in(shape_, item_bytes)),
        result_shape_(shape_),
        result_bytes_(bytes_) {}

  npy_intp bytes() const { return std::max(bytes_, result_bytes_); }

  // For a result that is unlike x. The two may overlap only with x this many bytes into the result.
  void expect_result(std::vector<npy_intp> shape, npy_intp in_place_offset) {
    result_shape_ = std::move(shape);
    result_bytes_ = bytes_in(result_shape_, item_bytes_);
    in_place_offset_ = in_place_offset;
  }
  // For an exchange, whose x is a dict.
  void expect_blocks(BlockArguments::Blocks sent, BlockArguments::Blocks received) {
    blocks = {std::move(sent), std::move(received)};
    result_bytes_ = blocks.bytes();
  }

  // It can run Python, and so let another thread in.
  CallArrays arrays_for(nb::handle x, nb::handle out, bool takes_numbers) const {
    if (!x.type().is(type)) return {};
    if (PyArray_CheckExact(x.ptr())) return for_arrays(x, out);
    if (PyDict_CheckExact(x.ptr())) return for_blocks(x);
    if (!tensor_views.is_none()) return for_tensors(x, out);
    return takes_numbers ? for_number(x, out) : CallArrays{};
  }

  // x must be of exactly this type, and stored in this dtype. None in either declines everything.
  nb::object type = nb::none();
  nb::object dtype = nb::none();
  // If `type` is a tensor's: a function from a tensor to an array on its memory, and its inverse.
  nb::object tensor_views = nb::none();
  BlockArguments blocks;

 private:
  Dims dims() const { return {shape_.data(), shape_.size()}; }
  Dims result_dims() const { return {result_shape_.data(), result_shape_.size()}; }

  CallArrays for_blocks(nb::handle x) const {
    nb::dict results;
    const nb::object table = blocks.table_for(x, results);
    return {table, table, std::move(results)};
  }

  CallArrays for_arrays(nb::handle x, nb::handle out) const {
    if (!is_array_like(x, dtype, dims(), NPY_ARRAY_CARRAY_RO)) return {};
    if (out.is_none()) return {nb::borrow(x), new_array(dtype, result_dims()), {}};
    if (!is_array_like(out, dtype, result_dims(), NPY_ARRAY_CARRAY) || overlap_in_part(x, out))
      return {};
    return {nb::borrow(x), nb::borrow(out), {}};
  }

  // The result starts as the number, and is reduced in place.
  CallArrays for_number(nb::handle x, nb::handle out) const {
    if (!out.is_none() || !shape_.empty() || !result_shape_.empty() || dtype.is_none()) return {};
    const nb::object result = new_array(dtype, dims());
    PyArrayObject* array = as_array(result);
    if (call_python([&] { return PyArray_SETITEM(array, PyArray_BYTES(array), x.ptr()); }) == 0) {
      return {result, result, {}};
    }
    forget_error();
    return {};
  }

  [[gnu::noinline]] CallArrays for_tensors(nb::handle x, nb::handle out) const {
    const auto views = nb::borrow<nb::tuple>(tensor_views);
    const nb::object source = convert(views[0], x);
    if (!source) return {};
    const nb::object target = out.is_none() ? nb::none()
                              : out.is(x)   ? source
                                            : convert(views[0], out);
    if (!target) return {};
    CallArrays arrays = for_arrays(source, target);
    if (!arrays.out) return {};
    arrays.tensor = out.is_none() ? convert(views[1], arrays.out) : nb::borrow(out);
    return arrays.tensor ? std::move(arrays) : CallArrays{};
  }

  static nb::object convert(nb::handle function, nb::handle value) {
    PyObject* result =
        call_python([&] { return PyObject_CallOneArg(function.ptr(), value.ptr()); });
    if (!result) forget_error();
    return nb::steal(result);
  }

  // Python will meet the error again, and word it. An interrupt would not come again.
  static void forget_error() {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();
  }

  bool overlap_in_part(nb::handle x, nb::handle out) const {
    const auto from = reinterpret_cast<intptr_t>(PyArray_DATA(as_array(x)));
    const auto to = reinterpret_cast<intptr_t>(PyArray_DATA(as_array(out)));
    return from != to + in_place_offset_ && from < to + result_bytes_ && to < from + bytes_;
  }

  const std::vector<npy_intp> shape_;
  const npy_intp item_bytes_;
  const npy_intp bytes_;
  std::vector<npy_intp> result_shape_;
  npy_intp result_bytes_;
  npy_intp in_place_offset_ = 0;
};

}  // namespace
}  // namespace ssp
