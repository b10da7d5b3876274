// Every pass, written once with the compiler's vector types.
//
// The source file of an instruction set includes this inside its own unnamed namespace and
// target options, so that the linker cannot mix one set's code into another's. It first includes
// <cstring>, <limits>, <type_traits> and <utility>, sets kVectorBytes, and afterwards defines the
// functions that are declared here.

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::Type;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

inline Words extend(Halves);
inline Halves truncate(Words);  // each word is below 65536
inline Floats from_float16(Halves);
inline Halves to_float16(Floats);
inline void store_past_cache(void* out, Words);
inline void store_past_cache(void* out, Halves);

// Which NaN an instruction yields depends on the processor, and on an operand order that the
// compiler is free to choose. So every NaN that is computed becomes the same one.
template <class V>
V with_one_nan(V value) {
  using Scalar = std::decay_t<decltype(value[0])>;
  if constexpr (std::is_floating_point_v<Scalar>) {
    constexpr Scalar nan = std::numeric_limits<Scalar>::quiet_NaN();
    return value == value ? value : V{} + nan;
  } else {
    return value;
  }
}

// A format says how values lie in memory (Stored, Packed) and in a register (Scalar, Value).
template <class T>
struct Plain {
  using Stored = T;
  using Scalar = T;
  using Packed = Vector<T>;
  using Value = Vector<T>;
  static Value unpack(Packed packed) { return packed; }
  static Packed pack(Value value) { return value; }
};

struct Float16 {
  using Stored = uint16_t;
  using Scalar = float;
  using Packed = Halves;
  using Value = Floats;
  static Value unpack(Packed packed) { return from_float16(packed); }
  static Packed pack(Value value) { return to_float16(value); }
};

struct Bfloat16 : Float16 {
  static Value unpack(Packed packed) { return (Floats)(extend(packed) << 16); }
  // Rounding could carry a NaN's low bits into its sign, but the one NaN has none set.
  static Packed pack(Value value) {
    const Words bits = (Words)value;
    return truncate((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  }
};

struct RealOp {
  static constexpr size_t kScalars = 1;
};

struct First : RealOp {
  template <class V>
  static V apply(V a, V) {
    return a;
  }
};

struct Sum : RealOp {
  template <class V>
  static V apply(V a, V b) {
    return a + b;
  }
};

struct Prod : RealOp {
  template <class V>
  static V apply(V a, V b) {
    return a * b;
  }
};

// For floats, comparing both ways and merging the bits keeps a NaN and puts -0 below +0.
struct Min : RealOp {
  template <class V>
  static V apply(V a, V b) {
    if constexpr (std::is_integral_v<std::decay_t<decltype(a[0])>>) {
      return a < b ? a : b;
    } else {
      return (V)((Words)(a < b ? a : b) | (Words)(b < a ? b : a));
    }
  }
};

struct Max : RealOp {
  template <class V>
  static V apply(V a, V b) {
    if constexpr (std::is_integral_v<std::decay_t<decltype(a[0])>>) {
      return a > b ? a : b;
    } else {
      return -Min::apply(-a, -b);
    }
  }
};

struct BitAnd : RealOp {
  template <class V>
  static V apply(V a, V b) {
    return a & b;
  }
};

struct BitOr : RealOp {
  template <class V>
  static V apply(V a, V b) {
    return a | b;
  }
};

struct BitXor : RealOp {
  template <class V>
  static V apply(V a, V b) {
    return a ^ b;
  }
};

// A comparison sets all bits of a lane where it holds.
template <class Bitwise>
struct Logical : RealOp {
  template <class V>
  static V apply(V a, V b) {
    return (V)Bitwise::apply(a != 0, b != 0) & 1;
  }
};

struct ComplexProd {
  static constexpr size_t kScalars = 2;

  template <class V>
  static V apply(V a, V b) {
    return multiply(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>());
  }

  template <class V, size_t... kLane>
  static V multiply(V a, V b, std::index_sequence<kLane...>) {
    const V straight = V{a[kLane & ~size_t{1}]...} * b;
    const V crossed = V{a[kLane | 1]...} * V{b[kLane ^ 1]...};
    return straight + crossed * V{(kLane & 1 ? 1 : -1)...};
  }
};

// Lines in memory or in a peer's cache come a tenth faster if asked for this far ahead.
constexpr size_t kLinesAhead = 24;

template <class Out, class A, class B, class Operator>
struct Loop {
  using Value = typename Out::Value;
  using Scalar = typename Out::Scalar;
  static constexpr size_t kLanes = sizeof(Value) / sizeof(Scalar);
  static constexpr size_t kPerLine = kLineBytes / sizeof(typename B::Stored);
  static constexpr size_t kAhead = kLinesAhead * kPerLine;

  // Never past an array's end: a peer may be writing there.
  template <bool kStream>
  static void prefetch(void* out, const void* a, const void* b) {
    if constexpr (!std::is_same_v<Operator, First>) {
      __builtin_prefetch(a);
      __builtin_prefetch(b);
    } else if constexpr (kStream) {
      __builtin_prefetch(a);
    } else {
      // A copy goes to a slot, whose lines must first be taken back from its last reader.
      __builtin_prefetch(out, 1);
    }
  }

  template <class Format>
  static Value load(const typename Format::Stored* from) {
    typename Format::Packed packed;
    std::memcpy(&packed, from, sizeof packed);
    return Format::unpack(packed);
  }

  // The last elements go one at a time through the same vector code, so they get the same bits.
  template <class Format>
  static Value load_element(const typename Format::Stored* from) {
    if constexpr (Operator::kScalars == 2) {
      return Format::unpack(typename Format::Packed{from[0], from[1]});
    } else {
      return Format::unpack(typename Format::Packed{from[0]});
    }
  }

  static typename Out::Packed combine(Value a, Value b, uint32_t divisor) {
    Value result = Operator::apply(a, b);
    if constexpr (std::is_floating_point_v<Scalar>) {
      if (__builtin_expect(divisor != 1, false)) result /= static_cast<Scalar>(divisor);
    }
    return Out::pack(with_one_nan(result));
  }

  // Compiled for each kind of store, since a taken branch in this loop costs as much as its work.
  template <bool kStream>
  static void run_lines(typename Out::Stored* out, const typename A::Stored* a,
                        const typename B::Stored* b, size_t scalars, uint32_t divisor) {
    using Line = std::conditional_t<sizeof(typename Out::Packed) == sizeof(Words), Words, Halves>;
    for (size_t i = 0; i < kAhead && i < scalars; i += kPerLine) {
      prefetch<kStream>(out + i, a + i, b + i);
    }
    for (size_t line = 0; line < scalars; line += kPerLine) {
      if (const size_t i = line + kAhead; __builtin_expect(i < scalars, true)) {
        prefetch<kStream>(out + i, a + i, b + i);
      }
#pragma GCC unroll 2
      for (size_t i = line; i < line + kPerLine; i += kLanes) {
        const auto packed = combine(load<A>(a + i), load<B>(b + i), divisor);
        if constexpr (kStream) {
          store_past_cache(out + i, (Line)packed);
        } else {
          std::memcpy(out + i, &packed, sizeof packed);
        }
      }
    }
  }

  static void run(void* out_bytes, const void* a_bytes, const void* b_bytes, size_t scalars,
                  uint32_t divisor, bool stream) {
    auto* out = static_cast<typename Out::Stored*>(out_bytes);
    auto* a = static_cast<const typename A::Stored*>(a_bytes);
    auto* b = static_cast<const typename B::Stored*>(b_bytes);
    const size_t in_vectors = scalars - scalars % kLanes;
    const size_t in_lines = scalars - scalars % kPerLine;
    if (stream) {
      run_lines<true>(out, a, b, in_lines, divisor);
    } else {
      run_lines<false>(out, a, b, in_lines, divisor);
    }
#pragma GCC unroll 1
    for (size_t i = in_lines; i < in_vectors; i += kLanes) {
      const auto packed = combine(load<A>(a + i), load<B>(b + i), divisor);
      std::memcpy(out + i, &packed, sizeof packed);
    }
#pragma GCC unroll 1
    for (size_t i = in_vectors; i < scalars; i += Operator::kScalars) {
      const auto packed = combine(load_element<A>(a + i), load_element<B>(b + i), divisor);
      for (size_t part = 0; part < Operator::kScalars; ++part) out[i + part] = packed[part];
    }
  }
};

template <class T>
struct KeepingLoop {
  using Adding = Loop<Plain<T>, Plain<T>, Plain<T>, Sum>;
  static constexpr size_t kVectors = Adding::kPerLine / Adding::kLanes;

  static Vector<T> load(const T* line, size_t vector) {
    return Adding::template load<Plain<T>>(line + vector * Adding::kLanes);
  }

  // A line's stores stay together: one that bypasses the cache in parts takes four times as long.
  template <bool kStream>
  static void store(T* line, const Vector<T> (&vectors)[kVectors]) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kVectors; ++i) {
      if constexpr (kStream) {
        store_past_cache(line + i * Adding::kLanes, (Words)vectors[i]);
      } else {
        std::memcpy(line + i * Adding::kLanes, &vectors[i], sizeof vectors[i]);
      }
    }
  }

  template <bool kStreamKept, bool kStreamOut>
  static void run_lines(T* kept, const T* in, T* out, const T* a, const T* b, size_t scalars,
                        uint32_t divisor) {
    for (size_t line = 0; line < scalars; line += Adding::kPerLine) {
      if (const size_t i = line + Adding::kAhead; __builtin_expect(i < scalars, true)) {
        __builtin_prefetch(in + i);
        __builtin_prefetch(a + i);
        __builtin_prefetch(b + i);
        if constexpr (!kStreamKept) __builtin_prefetch(kept + i, 1);
      }
      Vector<T> copies[kVectors], sums[kVectors];
#pragma GCC unroll 4
      for (size_t i = 0; i < kVectors; ++i) {
        copies[i] = load(in + line, i);
        sums[i] = Adding::combine(load(a + line, i), load(b + line, i), divisor);
      }
      store<kStreamKept>(kept + line, copies);
      store<kStreamOut>(out + line, sums);
    }
  }

  static void run(void* kept, const void* in, void* out, const void* a, const void* b,
                  size_t scalars, uint32_t divisor, bool stream_kept, bool stream_out) {
    const auto loop = stream_kept ? (stream_out ? run_lines<true, true> : run_lines<true, false>)
                                  : (stream_out ? run_lines<false, true> : run_lines<false, false>);
    loop(static_cast<T*>(kept), static_cast<const T*>(in), static_cast<T*>(out),
         static_cast<const T*>(a), static_cast<const T*>(b), scalars, divisor);
  }
};

template <class Element, class Operator>
constexpr Fold fold() {
  using Accumulator = Plain<typename Element::Scalar>;
  return {Loop<Element, Element, Element, Operator>::run,
          Loop<Accumulator, Element, Element, Operator>::run,
          Loop<Accumulator, Accumulator, Element, Operator>::run,
          Loop<Element, Accumulator, Element, Operator>::run};
}

template <class Element>
constexpr DtypePasses real_passes() {
  using Accumulator = Plain<typename Element::Scalar>;
  return {{fold<Element, Sum>(), fold<Element, Prod>(), fold<Element, Min>(), fold<Element, Max>()},
          Loop<Element, Element, Element, First>::run,
          Loop<Accumulator, Element, Element, First>::run,
          Loop<Element, Accumulator, Accumulator, First>::run};
}

template <class T>
constexpr DtypePasses complex_passes() {
  return {{fold<Plain<T>, Sum>(), fold<Plain<T>, ComplexProd>(), {}, {}},
          Loop<Plain<T>, Plain<T>, Plain<T>, First>::run,
          nullptr,
          nullptr};
}

// Unsigned arithmetic wraps, and gives the bits that signed arithmetic should.
template <class T>
constexpr DtypePasses integer_passes() {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  return {{fold<Wrapping, Sum>(), fold<Wrapping, Prod>(), fold<Plain<T>, Min>(),
           fold<Plain<T>, Max>(), fold<Wrapping, Logical<BitAnd>>(),
           fold<Wrapping, Logical<BitOr>>(), fold<Wrapping, Logical<BitXor>>(),
           fold<Wrapping, BitAnd>(), fold<Wrapping, BitOr>(), fold<Wrapping, BitXor>()},
          nullptr,
          nullptr,
          nullptr};
}

#include "ssp_coll/native/kernels/block_passes.hpp"
#include "ssp_coll/native/kernels/sides_pass.hpp"

// A constant: code that ran at load time might use instructions that the processor lacks.
constexpr Isa describe_isa(const char* name) {
  using Bytes = Plain<uint8_t>;
  return {name,
          {real_passes<Float16>(), real_passes<Bfloat16>(), real_passes<Plain<float>>(),
           real_passes<Plain<double>>(), complex_passes<float>(), complex_passes<double>(),
           integer_passes<int32_t>(), integer_passes<int64_t>(), integer_passes<int8_t>(),
           integer_passes<int16_t>(), integer_passes<uint8_t>(), integer_passes<uint16_t>(),
           integer_passes<uint32_t>(), integer_passes<uint64_t>(), kLongDoublePasses,
           kLongComplexPasses},
          Loop<Bytes, Bytes, Bytes, First>::run,
          {{Blocks<Bfloat16Codes<float>>::describe(), Blocks<Bfloat16Codes<double>>::describe()},
           {Blocks<Int8Codes<float>>::describe(), Blocks<Int8Codes<double>>::describe()}},
          KeepingLoop<float>::run,
          KeepingLoop<double>::run,
          SidesLoop<float>::run,
          SidesLoop<double>::run};
}
