// The passes for any x86-64 processor.
#ifdef __x86_64__
#include <emmintrin.h>

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "ssp_coll/native/kernels/passes.hpp"

namespace ssp::kernels {
namespace {

constexpr size_t kVectorBytes = 16;
#include "ssp_coll/native/kernels/vector_passes.hpp"

Words extend(Halves halves) {
  return (Words)_mm_unpacklo_epi16(_mm_cvtsi64_si128((long long)halves), _mm_setzero_si128());
}

// SSE2 can only pack with signed saturation, so extend the sign first.
Halves truncate(Words words) {
  const __m128i extended = _mm_srai_epi32((__m128i)(words << 16), 16);
  return (Halves)_mm_cvtsi128_si64(_mm_packs_epi32(extended, extended));
}

// Magnitudes are compared as signed integers, which SSE2 has an instruction for.
using Ints = Vector<int32_t>;
constexpr int32_t kExponentShift = (127 - 15) << 23;
constexpr int32_t kLeastNormal = (127 - 14) << 23;  // 2^-14
constexpr int32_t kTooLarge = (127 + 16) << 23;     // 2^16
constexpr int32_t kInfinity = 255 << 23;

Floats from_float16(Halves halves) {
  const Words bits = extend(halves);
  const Ints normal = (Ints)((bits & 0x7fff) << 13) + kExponentShift;
  const Ints subnormal = (Ints)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  const Ints finite = normal < kLeastNormal ? subnormal : normal;
  const Ints magnitude = normal >= kTooLarge ? normal | kInfinity : finite;
  return (Floats)((Words)magnitude | (bits & 0x8000) << 16);
}

Halves to_float16(Floats floats) {
  const Words bits = (Words)floats;
  const Words size = bits & 0x7fffffff;
  const Words normal = (size - kExponentShift + 0xfff + ((size >> 13) & 1)) >> 13;
  // The last place of 0.5 is worth 2^-24, as is a subnormal's, so this addition does the rounding.
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0xffff;
  const Words finite = (Ints)size < kLeastNormal ? subnormal : normal;
  const Words not_finite = ((Words)((Ints)size > kInfinity) & 0x200) | 0x7c00;
  return truncate(((Ints)size >= kTooLarge ? not_finite : finite) | ((bits >> 16) & 0x8000));
}

void store_past_cache(void* out, Words words) {
  _mm_stream_si128(static_cast<__m128i*>(out), (__m128i)words);
}

void store_past_cache(void* out, Halves halves) {
  _mm_stream_si64(static_cast<long long*>(out), (long long)halves);
}

}  // namespace

constexpr Isa kSse2 = describe_isa("sse2");

}  // namespace ssp::kernels
#endif
