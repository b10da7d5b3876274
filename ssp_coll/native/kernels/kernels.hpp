// Element-wise work on host memory. Pointers need only the alignment of their element.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ssp {

enum class Dtype : uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
  int32,
  int64,
  int8,
  int16,
  uint8,
  uint16,
  uint32,
  uint64,
  float128,  // long double, whatever its precision
  complex256
};
inline constexpr size_t kDtypes = 16;
// Those from `land` on are for integers. The logical ones give 0 or 1.
enum class Op : uint8_t { sum, prod, min, max, land, lor, lxor, band, bor, bxor };
inline constexpr size_t kOps = 10;

constexpr size_t size_of(Dtype dtype) {
  constexpr size_t sizes[kDtypes] = {2, 2, 4, 8, 8, 16, 4, 8, 1, 2, 1, 2, 4, 8, 16, 32};
  return sizes[static_cast<size_t>(dtype)];
}

// The type in which sums of a type wait and travel: 16 bits would lose too much.
constexpr Dtype widened(Dtype dtype) { return dtype <= Dtype::bfloat16 ? Dtype::float32 : dtype; }

struct Reduction {
  Dtype dtype;
  Op op;
  uint32_t divisor = 1;       // for a mean; floating and complex types only
  bool bypass_cache = false;  // a hint that `out` will have left the cache before it is read
};

// out = (((inputs[0] op inputs[1]) op inputs[2]) ...) / divisor, for one or more inputs.
// `out` may be any of the inputs, but may not overlap one in part. The bits depend only on the
// inputs and their order. 16-bit floats are folded in float32 and rounded once, integers wrap,
// and min and max propagate NaN.
void reduce(const Reduction&, void* out, const void* const* inputs, size_t input_count,
            size_t count);

// `reduce` for the sum of two inputs, with its loop chosen once: for many short arrays of one
// length.
class PairSum {
 public:
  PairSum(Dtype, size_t count);
  void operator()(void* out, const void* a, const void* b) const {
    pass_(out, a, b, scalars_, 1, false);
  }

 private:
  void (*pass_)(void*, const void*, const void*, size_t, uint32_t, bool);
  size_t scalars_;
};

// How a copy writes its target.
enum class Store : uint8_t {
  vector,
  string,  // the processor's own block copy, which can take a cache line without reading it first
  past_cache
};

// The two arrays may not overlap.
void copy(Store, Dtype, void* out, const void* in, size_t count);

// Copies `in` to `kept`, and then is `reduce`. A float sum of two inputs takes a single pass,
// in which all the arrays move at once. `kept` overlaps none of the others.
void keep_and_reduce(Store, const Reduction&, void* kept, const void* in, void* out,
                     const void* const* inputs, size_t input_count, size_t count);

// outs[i] = the sum of all inputs but the i-th, with each input read once. A null input adds
// nothing, and a null output is left out. Outputs start at a cache line, and the first stays in the
// cache. Returns how many elements it has done: whole blocks of a float sum, and else none.
size_t sum_all_but_each(const Reduction&, void* const* outs, const void* const* inputs,
                        size_t input_count, size_t count);

// Between a 16-bit float type and float32, either way. Rounds to nearest even.
void convert(Dtype to, void* out, Dtype from, const void* in, size_t count);

// The result of `op` over no contributions: 0, 1, all bits set, or the largest or least value.
void fill_identity(Dtype, Op, void* out, size_t count);

// The instruction set chosen at run time, such as "avx2".
const char* kernel_isa();

}  // namespace ssp
