// The reductions of one collective. It is compiled with USER and WIRE, the types in the caller's
// arrays and in mailboxes, and with OP. No kernel waits for anything.

struct float16 {
  unsigned short bits;
};
struct bfloat16 {
  unsigned short bits;
};
template <class Real>
struct Complex {
  Real re, im;
};
using float32 = float;
using float64 = double;
using complex64 = Complex<float>;
using complex128 = Complex<double>;
using int32 = int;
using int64 = long long;

enum class Op { sum, prod, min, max };

struct Operands {
  const void* at[480];
};

// Spelled out in PTX, since CuPy compiles with -ftz=true and would flush subnormals to zero.
#ifdef __CUDA_ARCH__
#define ARITHMETIC(name, symbol)                         \
  __device__ float name(float a, float b) {              \
    asm(#name ".rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                            \
  }                                                      \
  __device__ double name(double a, double b) {           \
    asm(#name ".rn.f64 %0, %0, %1;" : "+d"(a) : "d"(b)); \
    return a;                                            \
  }
__device__ float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
__device__ void store(float16& to, float x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
#else  // The tests also run this file on the host.
#define ARITHMETIC(name, symbol) \
  template <class Real>          \
  Real name(Real a, Real b) {    \
    return a symbol b;           \
  }
float widen(float16 x) { return __builtin_bit_cast(_Float16, x); }
void store(float16& to, float x) { to = __builtin_bit_cast(float16, static_cast<_Float16>(x)); }
#endif

ARITHMETIC(add, +)
ARITHMETIC(sub, -)
ARITHMETIC(mul, *)
ARITHMETIC(div, /)

template <class T>
__device__ T widen(T x) {
  return x;
}
__device__ float widen(bfloat16 x) { return __int_as_float(static_cast<unsigned>(x.bits) << 16); }

template <class T>
__device__ void store(T& to, T x) {
  to = x;
}
__device__ void store(bfloat16& to, float x) {
  const unsigned bits = __float_as_int(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Integers that sort as the floats do, with -0 below +0.
__device__ int64 order(int64 bits) { return bits < 0 ? ~(bits & 0x7fffffffffffffff) : bits; }
__device__ int64 order(double x) { return order(static_cast<int64>(__double_as_longlong(x))); }
__device__ int64 order(float x) { return order(static_cast<int64>(__float_as_int(x))); }

template <class Real>
__device__ Real apply(Real a, Real b) {
  if (OP == Op::sum) return add(a, b);
  if (OP == Op::prod) return mul(a, b);
  if (a != a || b != b) return add(a, b);
  return (order(a) < order(b)) == (OP == Op::min) ? a : b;
}
__device__ int64 apply(int64 a, int64 b) {
  using Wrapping = unsigned long long;
  if (OP == Op::sum) return static_cast<Wrapping>(a) + static_cast<Wrapping>(b);
  if (OP == Op::prod) return static_cast<Wrapping>(a) * static_cast<Wrapping>(b);
  return (a < b) == (OP == Op::min) ? a : b;
}
__device__ int32 apply(int32 a, int32 b) {
  return apply(static_cast<int64>(a), static_cast<int64>(b));
}
template <class Real>
__device__ Complex<Real> apply(Complex<Real> a, Complex<Real> b) {
  if (OP == Op::sum) return {add(a.re, b.re), add(a.im, b.im)};
  return {sub(mul(a.re, b.re), mul(a.im, b.im)), add(mul(a.re, b.im), mul(a.im, b.re))};
}

template <class Real>
__device__ void divide(Real& x, unsigned by) {
  x = div(x, static_cast<Real>(by));
}
template <class Real>
__device__ void divide(Complex<Real>& x, unsigned by) {
  divide(x.re, by);
  divide(x.im, by);
}
__device__ void divide(int32&, unsigned) {}
__device__ void divide(int64&, unsigned) {}

// The result of the op over nothing.
template <class T>
__device__ T identity(T least, T greatest) {
  return OP == Op::min ? greatest : OP == Op::max ? least : static_cast<T>(OP == Op::prod);
}
template <class Real>
__device__ void reset(Real& x) {
  const Real infinity = __int_as_float(0x7f800000);
  x = identity(-infinity, infinity);
}
template <class Real>
__device__ void reset(Complex<Real>& x) {
  x = {static_cast<Real>(OP == Op::prod), 0};
}
__device__ void reset(int32& x) { x = identity<int32>(-0x7fffffff - 1, 0x7fffffff); }
__device__ void reset(int64& x) {
  x = identity<int64>(-0x7fffffffffffffff - 1, 0x7fffffffffffffff);
}

// A left fold, rounded once. `out` may be one of the operands.
#define FOLD(name, In, Out)                                                                       \
  extern "C" __global__ void name(Out* out, Operands operands, unsigned operand_count,            \
                                  unsigned long long count, unsigned divisor) {                   \
    const unsigned long long threads = static_cast<unsigned long long>(gridDim.x) * blockDim.x;   \
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) { \
      decltype(widen(In{})) value;                                                                \
      reset(value);                                                                               \
      for (unsigned k = 0; k < operand_count; ++k) {                                              \
        const auto operand = widen(static_cast<const In*>(operands.at[k])[i]);                    \
        value = k == 0 ? operand : apply(value, operand);                                         \
      }                                                                                           \
      if (divisor > 1) divide(value, divisor);                                                    \
      store(out[i], value);                                                                       \
    }                                                                                             \
  }

FOLD(take, USER, WIRE)
FOLD(combine, WIRE, WIRE)
FOLD(deliver, WIRE, USER)
