// The loops that one instruction set offers, and the kernels built from them.
#pragma once

#include <vector>

#include "ssp_coll/native/kernels/blocks.hpp"

namespace ssp::kernels {

inline constexpr size_t kLineBytes = 64;

// out = (a op b) / divisor over `scalars` values, of which a complex number has two.
// With `stream`, stores bypass the cache, and `out` must be whole cache lines.
using Pass = void (*)(void* out, const void* a, const void* b, size_t scalars, uint32_t divisor,
                      bool stream);

// kept = in, and out = (a + b) / divisor, a line of each in turn. Both are whole cache lines.
using KeepingPass = void (*)(void* kept, const void* in, void* out, const void* a, const void* b,
                             size_t scalars, uint32_t divisor, bool stream_kept, bool stream_out);

// sum_all_but_each, for whole blocks and up to kMaxSides inputs.
inline constexpr size_t kSidesBlockBytes = 4 * kLineBytes;
inline constexpr size_t kMaxSides = 72;
using SidesPass = void (*)(void* const* outs, const void* const* inputs, size_t input_count,
                           size_t blocks, bool stream);

// An accumulator has the element's type, except that it is float32 for 16-bit floats.
struct Fold {
  Pass pair;    // element     = element     op element
  Pass open;    // accumulator = element     op element
  Pass middle;  // accumulator = accumulator op element
  Pass close;   // element     = accumulator op element
};

// The passes that take one operand ignore `b`.
struct DtypePasses {
  Fold folds[kOps];  // by Op
  Pass divide;       // element     = element
  Pass widen;        // accumulator = element
  Pass narrow;       // element     = accumulator
};

// long double has no vectors, so every instruction set shares these.
template <Op, bool kComplex>
void long_double_pass(void* out, const void* a, const void* b, size_t scalars, uint32_t divisor,
                      bool);
void divide_long_doubles(void* out, const void* a, const void*, size_t scalars, uint32_t divisor,
                         bool);

template <Op kOp, bool kComplex = false>
constexpr Fold long_double_fold() {
  constexpr Pass pass = long_double_pass<kOp, kComplex>;
  return {pass, pass, pass, pass};
}

inline constexpr DtypePasses kLongDoublePasses{
    {long_double_fold<Op::sum>(), long_double_fold<Op::prod>(), long_double_fold<Op::min>(),
     long_double_fold<Op::max>()},
    divide_long_doubles,
    nullptr,
    nullptr};
inline constexpr DtypePasses kLongComplexPasses{
    {long_double_fold<Op::sum>(), long_double_fold<Op::prod, true>()},
    divide_long_doubles,
    nullptr,
    nullptr};

struct Isa {
  const char* name;
  DtypePasses dtypes[kDtypes];  // by Dtype
  Pass copy;                    // its scalars are bytes
  BlockCodec codecs[2][2];
  KeepingPass keep_and_add_floats, keep_and_add_doubles;
  SidesPass sum_float_sides, sum_double_sides;

  const BlockCodec& codec(Compression compression, Dtype dtype) const {
    return codecs[compression == Compression::int8][dtype == Dtype::float64];
  }
};

extern const Isa kSse2, kAvx2, kNeon;

// Those that this processor can run, fastest first.
std::vector<const Isa*> usable_isas();

// As in kernels.hpp, on a chosen instruction set.
void reduce(const Isa&, const Reduction&, void* out, const void* const* inputs, size_t input_count,
            size_t count);
void keep_and_reduce(const Isa&, Store, const Reduction&, void* kept, const void* in, void* out,
                     const void* const* inputs, size_t input_count, size_t count);
size_t sum_all_but_each(const Isa&, const Reduction&, void* const* outs, const void* const* inputs,
                        size_t input_count, size_t count);
void convert(const Isa&, Dtype to, void* out, Dtype from, const void* in, size_t count);

}  // namespace ssp::kernels
