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
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

enum class Op { sum, prod, min, max, land, lor, lxor, band, bor, bxor };

struct Operands {
  const void* at[480];
};

#ifdef __CUDA_ARCH__
__device__ float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
__device__ void store(float16& to, float x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
#else  // The tests also run this file on the host.
float widen(float16 x) { return __builtin_bit_cast(_Float16, x); }
void store(float16& to, float x) { to = __builtin_bit_cast(float16, static_cast<_Float16>(x)); }
#endif

constexpr bool kIsLogical = OP == Op::land || OP == Op::lor || OP == Op::lxor;

template <class T>
__device__ T widen(T x) {
  if constexpr (kIsLogical) x = x != 0;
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

template <class T>
constexpr bool kIsInteger = static_cast<T>(0.5) == 0;

// The operands of a logical op are 0 or 1 by now.
template <class T>
__device__ T apply(T a, T b) {
  if constexpr (kIsInteger<T>) {
    if (OP == Op::sum) return static_cast<uint64>(a) + static_cast<uint64>(b);
    if (OP == Op::prod) return static_cast<uint64>(a) * static_cast<uint64>(b);
    if (OP == Op::band || OP == Op::land) return a & b;
    if (OP == Op::bor || OP == Op::lor) return a | b;
    if (OP == Op::bxor || OP == Op::lxor) return a ^ b;
    return (a < b) == (OP == Op::min) ? a : b;
  } else {
    if (OP == Op::sum) return a + b;
    if (OP == Op::prod) return a * b;
    if (a != a || b != b) return a + b;
    return (order(a) < order(b)) == (OP == Op::min) ? a : b;
  }
}
template <class Real>
__device__ Complex<Real> apply(Complex<Real> a, Complex<Real> b) {
  if (OP == Op::sum) return {a.re + b.re, a.im + b.im};
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class T>
__device__ void divide(T& x, unsigned by) {
  if constexpr (!kIsInteger<T>) x /= static_cast<T>(by);
}
template <class Real>
__device__ void divide(Complex<Real>& x, unsigned by) {
  divide(x.re, by);
  divide(x.im, by);
}

// The result of the op over nothing.
template <class T>
__device__ T identity(T least, T greatest) {
  return OP == Op::min   ? greatest
         : OP == Op::max ? least
                         : static_cast<T>(OP == Op::band ? -1 : OP == Op::prod || OP == Op::land);
}
template <class T>
__device__ void reset(T& x) {
  if constexpr (kIsInteger<T>) {
    constexpr bool is_signed = static_cast<T>(-1) < static_cast<T>(1);
    constexpr T greatest = ~0ull >> (64 - 8 * sizeof(T) + is_signed);
    x = identity<T>(static_cast<T>(~greatest), greatest);
  } else {
    const T infinity = __int_as_float(0x7f800000);
    x = identity(-infinity, infinity);
  }
}
template <class Real>
__device__ void reset(Complex<Real>& x) {
  x = {static_cast<Real>(OP == Op::prod), 0};
}

// Neighbouring elements that one thread works on.
template <class T, unsigned kLength>
struct alignas(sizeof(T) * kLength < 16 ? alignof(T) : 16) Run {
  T at[kLength];
};

// The caller's array, or a short segment of it, may start anywhere. Slots are aligned.
__device__ bool is_aligned(const void* address) {
  return reinterpret_cast<unsigned long long>(address) % 16 == 0;
}

template <unsigned kLength, class T>
__device__ Run<T, kLength> read(const T* from) {
  if (is_aligned(from)) return *reinterpret_cast<const Run<T, kLength>*>(from);
  Run<T, kLength> run;
  for (unsigned i = 0; i < kLength; ++i) run.at[i] = from[i];
  return run;
}

template <unsigned kLength, class T>
__device__ void write(T* to, const Run<T, kLength>& run) {
  if (is_aligned(to)) {
    *reinterpret_cast<Run<T, kLength>*>(to) = run;
  } else {
    for (unsigned i = 0; i < kLength; ++i) to[i] = run.at[i];
  }
}

// A left fold, rounded once. `out` may be one of the operands.
template <unsigned kLength, class In, class Out>
__device__ void fold_run(Out* out, const Operands& operands, unsigned operand_count,
                         unsigned long long first, unsigned divisor) {
  decltype(widen(In{})) values[kLength];
  for (auto& value : values) reset(value);
  for (unsigned k = 0; k < operand_count; ++k) {
    const auto operand = read<kLength>(static_cast<const In*>(operands.at[k]) + first);
    for (unsigned i = 0; i < kLength; ++i) {
      values[i] = k == 0 ? widen(operand.at[i]) : apply(values[i], widen(operand.at[i]));
    }
  }
  Run<Out, kLength> result;
  for (unsigned i = 0; i < kLength; ++i) {
    if (divisor > 1) divide(values[i], divisor);
    store(result.at[i], values[i]);
  }
  write(out + first, result);
}

// In runs of 16 bytes, the most that a thread can load at once.
template <class In, class Out>
__device__ void fold(Out* out, const Operands& operands, unsigned operand_count,
                     unsigned long long count, unsigned divisor) {
  constexpr unsigned kLength = 16 / (sizeof(In) < sizeof(Out) ? sizeof(In) : sizeof(Out));
  const unsigned long long thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned long long runs = count / kLength;
  for (unsigned long long run = thread; run < runs; run += gridDim.x * blockDim.x) {
    fold_run<kLength, In>(out, operands, operand_count, run * kLength, divisor);
  }
  if (thread < count % kLength) {
    fold_run<1, In>(out, operands, operand_count, runs * kLength + thread, divisor);
  }
}

#define FOLD(name, In, Out)                                                            \
  extern "C" __global__ void name(Out* out, Operands operands, unsigned operand_count, \
                                  unsigned long long count, unsigned divisor) {        \
    fold<In>(out, operands, operand_count, count, divisor);                            \
  }

FOLD(take, USER, WIRE)
FOLD(combine, WIRE, WIRE)
FOLD(deliver, WIRE, USER)
