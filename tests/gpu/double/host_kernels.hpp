// Lets CUDA source compile as host C++, and runs a kernel one thread after another.
#pragma once

#include <utility>

#define __device__
#define __global__

struct Dimensions {
  unsigned x;
};
static thread_local Dimensions gridDim, blockDim, blockIdx, threadIdx;

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

// The driver's CUfunc_st.
struct HostKernel {
  void (*run)(unsigned blocks, unsigned threads, void** arguments);
  unsigned long argument_count;
  unsigned long argument_sizes[16];
};

template <class... Arguments, unsigned long... kIndex>
void call_with(void (*kernel)(Arguments...), void** arguments, std::index_sequence<kIndex...>) {
  kernel(*static_cast<Arguments*>(arguments[kIndex])...);
}

template <auto kKernel, class... Arguments>
HostKernel describe_kernel(void (*)(Arguments...)) {
  auto run = [](unsigned blocks, unsigned threads, void** arguments) {
    gridDim = {blocks}, blockDim = {threads};
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        call_with(kKernel, arguments, std::index_sequence_for<Arguments...>{});
      }
    }
  };
  return {run, sizeof...(Arguments), {sizeof(Arguments)...}};
}

#define EXPORT_KERNEL(name)                               \
  extern "C" {                                            \
  HostKernel name##_handle = describe_kernel<name>(name); \
  }
