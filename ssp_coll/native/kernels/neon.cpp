// The passes for any aarch64 processor.
#ifdef __aarch64__
#include <arm_neon.h>

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "ssp_coll/native/kernels/passes.hpp"

namespace ssp::kernels {
namespace {

constexpr size_t kVectorBytes = 16;
#include "ssp_coll/native/kernels/vector_passes.hpp"

Words extend(Halves halves) { return (Words)vmovl_u16((uint16x4_t)halves); }
Halves truncate(Words words) { return (Halves)vmovn_u32((uint32x4_t)words); }
Floats from_float16(Halves halves) { return (Floats)vcvt_f32_f16((float16x4_t)halves); }
Halves to_float16(Floats floats) { return (Halves)vcvt_f16_f32((float32x4_t)floats); }

// NEON has no intrinsic for a store that bypasses the cache, so these are ordinary stores.
void store_past_cache(void* out, Words words) { std::memcpy(out, &words, sizeof words); }
void store_past_cache(void* out, Halves halves) { std::memcpy(out, &halves, sizeof halves); }

}  // namespace

constexpr Isa kNeon = describe_isa("neon");

}  // namespace ssp::kernels
#endif
