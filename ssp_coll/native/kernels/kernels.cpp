#include "ssp_coll/native/kernels/kernels.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <complex>
#include <cstring>
#include <limits>

#include "ssp_coll/native/kernels/passes.hpp"

namespace ssp {
namespace kernels {
namespace {

// The accumulator and a tile of two inputs fit a 32 KiB first-level cache together.
constexpr size_t kTileBytes = 8192;

constexpr size_t scalars_in(Dtype dtype) {
  return dtype == Dtype::complex64 || dtype == Dtype::complex128 || dtype == Dtype::complex256 ? 2
                                                                                               : 1;
}

const DtypePasses& passes_for(const Isa& isa, Dtype dtype) {
  return isa.dtypes[static_cast<size_t>(dtype)];
}

// A later release store does not order them.
void fence_streamed_stores() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// One call of reduce, which can be done a range of elements at a time.
struct Work {
  const Isa& isa;
  const Reduction& how;
  char* out;
  const void* const* inputs;
  size_t input_count;

  const char* input(size_t index, size_t offset) const {
    return static_cast<const char*>(inputs[index]) + offset;
  }

  const Fold& fold() const { return passes_for(isa, how.dtype).folds[static_cast<size_t>(how.op)]; }

  void run(size_t first, size_t count, bool stream) const {
    if (count == 0) return;
    const size_t offset = first * size_of(how.dtype);
    const size_t bytes = count * size_of(how.dtype);
    const size_t scalars = count * scalars_in(how.dtype);
    const char* in = input(0, offset);
    if (input_count == 2) {
      fold().pair(out + offset, in, input(1, offset), scalars, how.divisor, stream);
    } else if (input_count > 2) {
      run_in_tiles(first, first + count, stream);
    } else if (how.divisor != 1) {
      passes_for(isa, how.dtype).divide(out + offset, in, in, scalars, how.divisor, stream);
    } else if (how.op >= Op::land && how.op <= Op::lxor) {
      const Fold& truth = passes_for(isa, how.dtype).folds[static_cast<size_t>(Op::lor)];
      truth.pair(out + offset, in, in, scalars, 1, stream);
    } else if (out + offset == in) {
      return;
    } else if (stream || bytes >= 1024) {
      // memcpy would use `rep movsb`, which crawls on Zen 3 when `out` lies just past the source
      // within its page. A NumPy array, 16 bytes into a page, does so for every slot.
      isa.copy(out + offset, in, in, bytes, 1, stream);
    } else {
      std::memcpy(out + offset, in, bytes);
    }
  }

  // Only a tile's last pass writes `out`, so it may be any of the inputs.
  [[gnu::noinline]] void run_in_tiles(size_t first, size_t end, bool stream) const {
    alignas(kLineBytes) char accumulator[kTileBytes];
    const Fold& passes = fold();
    const size_t tile = kTileBytes / std::max(size_of(how.dtype), sizeof(float));
    for (; first < end; first += tile) {
      const size_t offset = first * size_of(how.dtype);
      const size_t scalars = std::min(tile, end - first) * scalars_in(how.dtype);
      passes.open(accumulator, input(0, offset), input(1, offset), scalars, 1, false);
      for (size_t index = 2; index + 1 < input_count; ++index) {
        passes.middle(accumulator, accumulator, input(index, offset), scalars, 1, false);
      }
      passes.close(out + offset, accumulator, input(input_count - 1, offset), scalars, how.divisor,
                   stream);
    }
  }

  // Streams the whole cache lines of `out`, and stores the ends in the usual way.
  [[gnu::noinline]] void run_past_cache(size_t count) const {
    const size_t size = size_of(how.dtype);
    const size_t head_bytes = -reinterpret_cast<uintptr_t>(out) % kLineBytes;
    // A complex array may be aligned to half an element, and then no element starts a line.
    const size_t head = head_bytes % size ? count : std::min(count, head_bytes / size);
    const size_t tail = (count - head) % (kLineBytes / size);
    if (tail > 0) __builtin_prefetch(out + count * size - 1);  // or the fence would wait for memory
    run(0, head, false);
    run(head, count - head - tail, true);
    run(count - tail, tail, false);
    fence_streamed_stores();
  }
};

const Isa& fastest_isa() {
  static const Isa& isa = *usable_isas().front();
  return isa;
}

template <class T>
void fill_one_of(Op op, void* out, size_t count, T one, T largest, T least, T all_bits = {}) {
  const T by_op[kOps] = {T{}, one, largest, least, one, T{}, T{}, all_bits, T{}, T{}};
  std::fill_n(static_cast<T*>(out), count, by_op[static_cast<size_t>(op)]);
}

template <class T>
void fill_number(Op op, void* out, size_t count) {
  using Limits = std::numeric_limits<T>;
  if constexpr (Limits::has_infinity) {
    fill_one_of<T>(op, out, count, 1, Limits::infinity(), -Limits::infinity());
  } else {
    fill_one_of<T>(op, out, count, 1, Limits::max(), Limits::min(), static_cast<T>(-1));
  }
}

}  // namespace

std::vector<const Isa*> usable_isas() {
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (has_f16c && __builtin_cpu_supports("avx2")) return {&kAvx2, &kSse2};
  return {&kSse2};
#else
  return {&kNeon};
#endif
}

void reduce(const Isa& isa, const Reduction& how, void* out, const void* const* inputs,
            size_t input_count, size_t count) {
  const Work work{isa, how, static_cast<char*>(out), inputs, input_count};
  if (how.bypass_cache) {
    work.run_past_cache(count);
  } else {
    work.run(0, count, false);
  }
}

void keep_and_reduce(const Isa& isa, Store store, const Reduction& how, void* kept, const void* in,
                     void* out, const void* const* inputs, size_t input_count, size_t count) {
  const KeepingPass pass = how.dtype == Dtype::float32   ? isa.keep_and_add_floats
                           : how.dtype == Dtype::float64 ? isa.keep_and_add_doubles
                                                         : nullptr;
  const size_t size = size_of(how.dtype), line = kLineBytes / size;
  if (!pass || how.op != Op::sum || input_count != 2 || store == Store::string ||
      count < 3 * line) {
    copy(store, how.dtype, kept, in, count);
    return reduce(isa, how, out, inputs, input_count, count);
  }

  // Each array starts at a line of its own. The copy runs ahead, since `out` may be its source.
  auto to_line = [&](void* array) {
    return -reinterpret_cast<uintptr_t>(array) % kLineBytes / size;
  };
  const size_t out_head = to_line(out);
  const size_t kept_head = to_line(kept) + (to_line(kept) < out_head ? line : 0);
  const size_t body = (count - kept_head) / line * line, kept_end = (kept_head + body) * size;
  const Work work{isa, how, static_cast<char*>(out), inputs, input_count};
  auto* kept_bytes = static_cast<char*>(kept);
  const auto* in_bytes = static_cast<const char*>(in);
  std::memcpy(kept_bytes, in_bytes, kept_head * size);
  std::memcpy(kept_bytes + kept_end, in_bytes + kept_end, count * size - kept_end);
  work.run(0, out_head, false);
  pass(kept_bytes + kept_head * size, in_bytes + kept_head * size, work.out + out_head * size,
       work.input(0, out_head * size), work.input(1, out_head * size), body, how.divisor,
       store == Store::past_cache, how.bypass_cache);
  work.run(out_head + body, count - out_head - body, false);
  fence_streamed_stores();
}

size_t sum_all_but_each(const Isa& isa, const Reduction& how, void* const* outs,
                        const void* const* inputs, size_t input_count, size_t count) {
  const SidesPass pass = how.dtype == Dtype::float32   ? isa.sum_float_sides
                         : how.dtype == Dtype::float64 ? isa.sum_double_sides
                                                       : nullptr;
  const size_t block = kSidesBlockBytes / size_of(how.dtype);
  if (!pass || how.op != Op::sum || input_count > kMaxSides || count < block) return 0;
  pass(outs, inputs, input_count, count / block, how.bypass_cache);
  fence_streamed_stores();
  return count / block * block;
}

void convert(const Isa& isa, Dtype to, void* out, Dtype from, const void* in, size_t count) {
  const Pass pass = to == Dtype::float32 ? passes_for(isa, from).widen : passes_for(isa, to).narrow;
  pass(out, in, in, count, 1, false);
}

}  // namespace kernels

void reduce(const Reduction& how, void* out, const void* const* inputs, size_t input_count,
            size_t count) {
  kernels::reduce(kernels::fastest_isa(), how, out, inputs, input_count, count);
}

PairSum::PairSum(Dtype dtype, size_t count)
    : pass_(kernels::passes_for(kernels::fastest_isa(), dtype).folds[size_t(Op::sum)].pair),
      scalars_(count * kernels::scalars_in(dtype)) {}

void copy(Store store, Dtype dtype, void* out, const void* in, size_t count) {
  if (store != Store::string) {
    return reduce({dtype, Op::sum, 1, store == Store::past_cache}, out, &in, 1, count);
  }
  size_t bytes = count * size_of(dtype);
  // memcpy avoids this instruction on many processors, but sanitizers cannot see into assembly.
  // Its stores are ordered before later ones, so it needs no fence.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  asm volatile("rep movsb" : "+D"(out), "+S"(in), "+c"(bytes) : : "memory");
#else
  std::memcpy(out, in, bytes);
#endif
}

void keep_and_reduce(Store store, const Reduction& how, void* kept, const void* in, void* out,
                     const void* const* inputs, size_t input_count, size_t count) {
  kernels::keep_and_reduce(kernels::fastest_isa(), store, how, kept, in, out, inputs, input_count,
                           count);
}

size_t sum_all_but_each(const Reduction& how, void* const* outs, const void* const* inputs,
                        size_t input_count, size_t count) {
  return kernels::sum_all_but_each(kernels::fastest_isa(), how, outs, inputs, input_count, count);
}

void convert(Dtype to, void* out, Dtype from, const void* in, size_t count) {
  kernels::convert(kernels::fastest_isa(), to, out, from, in, count);
}

void fill_identity(Dtype dtype, Op op, void* out, size_t count) {
  using kernels::fill_number, kernels::fill_one_of;
  switch (dtype) {
    case Dtype::float16:
      return fill_one_of<uint16_t>(op, out, count, 0x3c00, 0x7c00, 0xfc00);
    case Dtype::bfloat16:
      return fill_one_of<uint16_t>(op, out, count, 0x3f80, 0x7f80, 0xff80);
    case Dtype::float32:
      return fill_number<float>(op, out, count);
    case Dtype::float64:
      return fill_number<double>(op, out, count);
    case Dtype::complex64:
      return fill_one_of<std::complex<float>>(op, out, count, 1, {}, {});
    case Dtype::complex128:
      return fill_one_of<std::complex<double>>(op, out, count, 1, {}, {});
    case Dtype::int32:
      return fill_number<int32_t>(op, out, count);
    case Dtype::int64:
      return fill_number<int64_t>(op, out, count);
    case Dtype::int8:
      return fill_number<int8_t>(op, out, count);
    case Dtype::int16:
      return fill_number<int16_t>(op, out, count);
    case Dtype::uint8:
      return fill_number<uint8_t>(op, out, count);
    case Dtype::uint16:
      return fill_number<uint16_t>(op, out, count);
    case Dtype::uint32:
      return fill_number<uint32_t>(op, out, count);
    case Dtype::uint64:
      return fill_number<uint64_t>(op, out, count);
    case Dtype::float128:
      return fill_number<long double>(op, out, count);
    case Dtype::complex256:
      return fill_one_of<std::complex<long double>>(op, out, count, 1, {}, {});
  }
}

const BlockCodec& block_codec(Compression compression, Dtype dtype) {
  return kernels::fastest_isa().codec(compression, dtype);
}

const char* kernel_isa() { return kernels::fastest_isa().name; }

}  // namespace ssp
