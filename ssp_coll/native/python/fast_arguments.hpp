// The arguments that an allreduce takes natively. All others go through Python, which checks them.
#pragma once

#include <numeric>
#include <vector>

#include "ssp_coll/native/python/gil.hpp"
#include "ssp_coll/native/python/numpy.hpp"

namespace ssp {
namespace {

// NumPy arrays for the engine to read and write. There is no `out` if the arguments were declined.
struct CallArrays {
  nb::object x;
  nb::object out;
  nb::object tensor;  // what the caller gets instead of `out`, if x was a tensor
};

class FastArguments {
 public:
  FastArguments(std::vector<npy_intp> shape, npy_intp item_bytes)
      : shape_(std::move(shape)),
        bytes_(std::accumulate(shape_.begin(), shape_.end(), item_bytes, std::multiplies<>())) {}

  npy_intp bytes() const { return bytes_; }

  // It can run Python, and so let another thread in.
  CallArrays arrays_for(nb::handle x, nb::handle out, bool takes_numbers) const {
    if (!x.type().is(type)) return {};
    if (PyArray_CheckExact(x.ptr())) return for_arrays(x, out);
    if (!tensor_views.is_none()) return for_tensors(x, out);
    return takes_numbers ? for_number(x, out) : CallArrays{};
  }

  // x must be of exactly this type, and stored in this dtype. None in either declines everything.
  nb::object type = nb::none();
  nb::object dtype = nb::none();
  // If `type` is a tensor's: a function from a tensor to an array on its memory, and its inverse.
  nb::object tensor_views = nb::none();

 private:
  Dims dims() const { return {shape_.data(), shape_.size()}; }

  CallArrays for_arrays(nb::handle x, nb::handle out) const {
    if (!is_array_like(x, dtype, dims(), NPY_ARRAY_CARRAY_RO)) return {};
    if (out.is_none()) return {nb::borrow(x), new_array(dtype, dims()), {}};
    if (!is_array_like(out, dtype, dims(), NPY_ARRAY_CARRAY) || overlap_in_part(x, out)) return {};
    return {nb::borrow(x), nb::borrow(out), {}};
  }

  // The result starts as the number, and is reduced in place.
  CallArrays for_number(nb::handle x, nb::handle out) const {
    if (!out.is_none() || !shape_.empty() || dtype.is_none()) return {};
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
    return from != to && std::abs(from - to) < bytes_;
  }

  const std::vector<npy_intp> shape_;
  const npy_intp bytes_;
};

}  // namespace
}  // namespace ssp
