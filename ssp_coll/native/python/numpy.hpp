// NumPy's own API, since the buffer protocol would double the cost of a small call.
#pragma once

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <nanobind/nanobind.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

namespace ssp {
namespace nb = nanobind;

// NumPy gives each source file its own table of functions, which `import_numpy` fills.
namespace {

inline void import_numpy() {
  if (_import_array() < 0) throw nb::python_error();
}

inline PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

struct Dims {
  const npy_intp* lengths;
  size_t count;
};

inline Dims dims_of(PyArrayObject* array) {
  return {PyArray_DIMS(array), static_cast<size_t>(PyArray_NDIM(array))};
}

inline npy_intp bytes_in(const std::vector<npy_intp>& shape, npy_intp item_bytes) {
  return std::accumulate(shape.begin(), shape.end(), item_bytes, std::multiplies<>());
}

// On `data`, or with memory of its own.
inline nb::object new_array(nb::handle dtype, Dims dims, void* data = nullptr) {
  PyObject* array = PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()), dims.count,
      dims.lengths, nullptr, data, data ? NPY_ARRAY_CARRAY : 0, nullptr);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

// Whether this is an ndarray itself, with this very dtype object, this shape and these flags.
inline bool is_array_like(nb::handle object, nb::handle dtype, Dims dims, int flags) {
  if (!PyArray_CheckExact(object.ptr())) return false;
  PyArrayObject* array = as_array(object);
  const Dims own = dims_of(array);
  // The predicate keeps this from becoming a call to memcmp.
  return reinterpret_cast<PyObject*>(PyArray_DESCR(array)) == dtype.ptr() &&
         PyArray_CHKFLAGS(array, flags) &&
         std::equal(dims.lengths, dims.lengths + dims.count, own.lengths, own.lengths + own.count,
                    std::equal_to<>());
}

}  // namespace
}  // namespace ssp
