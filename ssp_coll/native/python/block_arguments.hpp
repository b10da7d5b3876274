// The dict of NumPy arrays that an exchange takes natively, and the dict that it returns.
#pragma once

#include <tuple>
#include <vector>

#include "ssp_coll/native/python/numpy.hpp"

namespace ssp {
namespace {

struct BlockArguments {
  // A peer, a dtype and a shape for each array, in the order of the segments.
  using Blocks = std::vector<std::tuple<nb::object, nb::object, std::vector<npy_intp>>>;
  Blocks sent;
  Blocks received;  // what the rank sends itself comes last, and has no second segment

  npy_intp bytes() const {
    npy_intp total = 0;
    for (const Blocks* blocks : {&sent, &received}) {
      for (const auto& [peer, dtype, shape] : *blocks) {
        total += bytes_in(shape, nb::cast<npy_intp>(dtype.attr("itemsize")));
      }
    }
    return total;
  }

  // Fills `results` with new arrays. Returns the addresses of all the arrays, in a table that
  // keeps them all alive, or no object if x is not as expected.
  nb::object table_for(nb::handle x, nb::dict& results) const {
    if (static_cast<size_t>(PyDict_GET_SIZE(x.ptr())) != sent.size()) return {};
    const npy_intp count = sent.size() + received.size();
    const nb::object table = nb::steal(PyArray_SimpleNew(1, &count, NPY_INTP));
    nb::object kept = nb::steal(PyTuple_New(count));
    if (!table || !kept) throw nb::python_error();
    npy_intp next = 0;
    auto add = [&](nb::object array) {
      static_cast<void**>(PyArray_DATA(as_array(table)))[next] = PyArray_DATA(as_array(array));
      PyTuple_SET_ITEM(kept.ptr(), next++, array.release().ptr());
    };
    for (const auto& [peer, dtype, shape] : sent) {
      const nb::handle block = PyDict_GetItem(x.ptr(), peer.ptr());
      if (!block || !is_array_like(block, dtype, {shape.data(), shape.size()}, 0)) return {};
      // A column of a grid is as common a halo as a row.
      nb::object plain =
          nb::steal(reinterpret_cast<PyObject*>(PyArray_GETCONTIGUOUS(as_array(block))));
      if (!plain) throw nb::python_error();
      add(std::move(plain));
    }
    for (const auto& [peer, dtype, shape] : received) {
      nb::object result = new_array(dtype, {shape.data(), shape.size()});
      results[peer] = result;
      add(std::move(result));
    }
    PyArray_SetBaseObject(as_array(table), kept.release().ptr());
    return table;
  }

  // Takes the peers that have sent nothing in this round out of `results`.
  void leave_out(nb::handle results, const std::vector<uint64_t>& clocks) const {
    for (size_t index = 0; index < received.size() && sent.size() + index < clocks.size();
         ++index) {
      if (clocks[sent.size() + index] > 0) continue;
      PyDict_DelItem(results.ptr(), std::get<0>(received[index]).ptr());
    }
  }
};

}  // namespace
}  // namespace ssp
