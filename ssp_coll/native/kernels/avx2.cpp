// The passes for x86-64 processors with AVX2 and F16C.
#ifdef __x86_64__
#include <immintrin.h>

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "ssp_coll/native/kernels/passes.hpp"

// Haswell, the one such processor without PREFETCHW, takes it as a no-op.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c,prfchw"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c,prfchw")
#endif

namespace ssp::kernels {
namespace {

constexpr size_t kVectorBytes = 32;
#include "ssp_coll/native/kernels/vector_passes.hpp"

Words extend(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }

Halves truncate(Words words) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                  _mm256_extracti128_si256((__m256i)words, 1));
}

Floats from_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }

Halves to_float16(Floats floats) {
  return (Halves)_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT);
}

void store_past_cache(void* out, Words words) {
  _mm256_stream_si256(static_cast<__m256i*>(out), (__m256i)words);
}

void store_past_cache(void* out, Halves halves) {
  _mm_stream_si128(static_cast<__m128i*>(out), (__m128i)halves);
}

}  // namespace

constexpr Isa kAvx2 = describe_isa("avx2");

}  // namespace ssp::kernels

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
