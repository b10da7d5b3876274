// The passes for long double, an element at a time.
#include <cmath>
#include <cstring>
#include <limits>

#include "ssp_coll/native/kernels/passes.hpp"

namespace ssp::kernels {
namespace {

using Real = long double;
static_assert(sizeof(Real) == size_of(Dtype::float128));

// With one NaN, and zeros in the six bytes that x86 leaves unused, equal values have equal bits.
void store(Real* out, Real value, uint32_t divisor) {
  using Limits = std::numeric_limits<Real>;
  constexpr size_t kUsedBytes = Limits::digits == 64 ? 10 : sizeof(Real);
  if (divisor != 1) value /= divisor;
  if (std::isnan(value)) value = Limits::quiet_NaN();
  std::memset(out, 0, sizeof(Real));
  std::memcpy(out, &value, kUsedBytes);
}

Real apply(Op op, Real a, Real b) {
  if (op == Op::prod) return a * b;
  if (op == Op::sum || std::isunordered(a, b)) return a + b;
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == Op::min) ? a : b;
}

}  // namespace

template <Op kOp, bool kComplex>
void long_double_pass(void* out_bytes, const void* a_bytes, const void* b_bytes, size_t scalars,
                      uint32_t divisor, bool) {
  auto* out = static_cast<Real*>(out_bytes);
  auto *a = static_cast<const Real*>(a_bytes), *b = static_cast<const Real*>(b_bytes);
  for (size_t i = 0; i < scalars; i += kComplex ? 2 : 1) {
    if constexpr (kComplex) {
      const Real real = a[i] * b[i] - a[i + 1] * b[i + 1];
      store(out + i + 1, a[i] * b[i + 1] + a[i + 1] * b[i], divisor);
      store(out + i, real, divisor);
    } else {
      store(out + i, apply(kOp, a[i], b[i]), divisor);
    }
  }
}

void divide_long_doubles(void* out, const void* a, const void*, size_t scalars, uint32_t divisor,
                         bool) {
  for (size_t i = 0; i < scalars; ++i) {
    store(static_cast<Real*>(out) + i, static_cast<const Real*>(a)[i], divisor);
  }
}

template void long_double_pass<Op::sum, false>(void*, const void*, const void*, size_t, uint32_t,
                                               bool);
template void long_double_pass<Op::prod, false>(void*, const void*, const void*, size_t, uint32_t,
                                                bool);
template void long_double_pass<Op::min, false>(void*, const void*, const void*, size_t, uint32_t,
                                               bool);
template void long_double_pass<Op::max, false>(void*, const void*, const void*, size_t, uint32_t,
                                               bool);
template void long_double_pass<Op::prod, true>(void*, const void*, const void*, size_t, uint32_t,
                                               bool);

}  // namespace ssp::kernels
