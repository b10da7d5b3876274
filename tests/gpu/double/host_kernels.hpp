// Lets CUDA source compile as host C++, and runs a kernel one thread after another. The lanes of
// a warp that shuffles take turns instead, each on a stack of its own.
#pragma once

#include <ucontext.h>

#include <memory>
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

// Unnamed, since each loaded module has its own thread indices.
namespace {

class HostWarp {
 public:
  static constexpr unsigned kLanes = 32;

  // Runs the threads from `first` on, and returns how many: one, or the warp if that one shuffled.
  unsigned run(void (*thread)(void**), void** arguments, unsigned first) {
    thread_ = thread, arguments_ = arguments, threadIdx.x = first_ = first;
    lane_ = 0, shuffles_[0] = 0;
    thread(arguments);
    if (!shuffles_[0]) return 1;
    yield();
    for (unsigned count : shuffles_) {
      if (count != shuffles_[0]) __builtin_trap();  // A GPU would hang.
    }
    return kLanes;
  }

  float shuffle(float value, unsigned partner_bits) {
    if (!lane_ && !shuffles_[0]) start_other_lanes();
    // A lane is at most one shuffle ahead of the others, so two sets of values suffice.
    float* values = values_[shuffles_[lane_]++ % 2];
    values[lane_] = value;
    yield();
    return values[lane_ ^ partner_bits];
  }

 private:
  static constexpr unsigned kStackBytes = 64 << 10;

  static void run_lane();

  void start_other_lanes() {
    if (first_ % kLanes || first_ + kLanes > blockDim.x) __builtin_trap();
    if (!stacks_) stacks_.reset(new char[kLanes * kStackBytes]);
    for (unsigned lane = 1; lane < kLanes; ++lane) {
      shuffles_[lane] = 0;
      getcontext(&contexts_[lane]);
      contexts_[lane].uc_stack.ss_sp = &stacks_[lane * kStackBytes];
      contexts_[lane].uc_stack.ss_size = kStackBytes;
      makecontext(&contexts_[lane], run_lane, 0);
    }
  }

  void yield() {
    const unsigned from = std::exchange(lane_, (lane_ + 1) % kLanes);
    threadIdx.x = first_ + lane_;
    swapcontext(&contexts_[from], &contexts_[lane_]);
  }

  void (*thread_)(void**);
  void** arguments_;
  unsigned first_, lane_, shuffles_[kLanes];
  float values_[2][kLanes];
  ucontext_t contexts_[kLanes];
  std::unique_ptr<char[]> stacks_;
};
thread_local HostWarp host_warp;

inline void HostWarp::run_lane() {
  host_warp.thread_(host_warp.arguments_);
  host_warp.yield();
  __builtin_trap();  // The first lane shuffled more often than this one.
}

inline float __shfl_xor_sync(unsigned mask, float value, int partner_bits) {
  if (mask != 0xffffffff) __builtin_trap();
  return host_warp.shuffle(value, partner_bits);
}

}  // namespace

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
    auto thread = [](void** values) {
      call_with(kKernel, values, std::index_sequence_for<Arguments...>{});
    };
    gridDim = {blocks}, blockDim = {threads};
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (unsigned next = 0; next < threads;) next += host_warp.run(thread, arguments, next);
    }
  };
  return {run, sizeof...(Arguments), {sizeof(Arguments)...}};
}

#define EXPORT_KERNEL(name)                               \
  extern "C" {                                            \
  HostKernel name##_handle = describe_kernel<name>(name); \
  }
