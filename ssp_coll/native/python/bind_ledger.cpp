// What a job with min_size does with each result. NumPy would take longer, and warn of NaNs.
#include <optional>

#include "ssp_coll/native/kernels/kernels.hpp"
#include "ssp_coll/native/python/bindings.hpp"
#include "ssp_coll/native/python/numpy.hpp"

namespace ssp {
namespace {

using namespace nb::literals;

constexpr size_t kQuickBytes = 64 << 10;
constexpr size_t kUncachedBytes = 4 << 20;

std::byte* bytes_of_array(nb::handle array, size_t bytes) {
  if (array.is_none()) return nullptr;
  if (!PyArray_Check(array.ptr()) || !PyArray_ISCARRAY_RO(as_array(array)) ||
      static_cast<size_t>(PyArray_NBYTES(as_array(array))) != bytes) {
    throw nb::value_error("the arrays must be plain, and of one size");
  }
  return static_cast<std::byte*>(PyArray_DATA(as_array(array)));
}

class Accumulator {
 public:
  Accumulator(Dtype dtype, Op op, size_t count) : sum_{dtype, op}, bytes_(count * size_of(dtype)) {}

  // Adds `result` to `total` and copies it to `last`. Either may be None.
  void enter(nb::handle result, nb::handle total, nb::handle last) const {
    const std::byte* from = bytes_of_array(result, bytes_);
    std::byte* sum = bytes_of_array(total, bytes_);
    std::byte* copy = bytes_of_array(last, bytes_);
    std::optional<WithoutGil> released;
    if (bytes_ > kQuickBytes) released.emplace();
    const void* inputs[] = {sum, from};
    const size_t count = bytes_ / size_of(sum_.dtype);
    // The copy is read only after a loss.
    const Store store = bytes_ >= kUncachedBytes ? Store::past_cache : Store::vector;
    if (sum && copy) {
      keep_and_reduce(store, sum_, copy, from, sum, inputs, 2, count);
    } else if (sum) {
      reduce(sum_, sum, inputs, 2, count);
    } else if (copy) {
      ssp::copy(store, sum_.dtype, copy, from, count);
    }
  }

 private:
  const Reduction sum_;
  const size_t bytes_;
};

}  // namespace

void bind_ledger(nb::module_& module) {
  import_numpy();
  nb::class_<Accumulator>(module, "Accumulator")
      .def(nb::init<Dtype, Op, size_t>())
      .def("enter", &Accumulator::enter, "result"_a, "total"_a.none(), "last"_a.none());
}

}  // namespace ssp
