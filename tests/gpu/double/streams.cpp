// The double's streams, events and kernels. It is compiled as the continuation of driver.cpp.
//
// Work runs as late as it may: when an event behind it is asked for a second time, and then only
// what that event waits for. A copy to the GPU spoils its target as early as it may.
#include <deque>
#include <thread>

struct CUstream_st {
  int device;
  std::deque<std::function<void()>> queue;
  size_t done = 0;

  size_t end() const { return done + queue.size(); }
  void run_until(size_t position) {
    for (; done < position; ++done, queue.pop_front()) queue.front()();
  }
};

struct CUevent_st {
  int device;
  CUstream stream = nullptr;
  size_t position = 0;
  bool asked = false;
};

struct CUmod_st {
  int device;
  void* library;
};

// As host_kernels.hpp exports it.
struct HostKernel {
  void (*run)(unsigned blocks, unsigned threads, void** arguments);
  size_t argument_count;
  size_t argument_sizes[16];
};

struct CUfunc_st {
  int device;
  const HostKernel* code;
};

namespace {

constexpr int kGreatestPriority = -5;

std::atomic<bool> stalled = false;
int stream_count = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
// What the PyTorch double's streams still work on: by stream, a start and a length.
auto& busy = *new std::multimap<size_t, std::pair<const char*, size_t>>;

auto enter(int device) {
  auto lock = enter();
  require(device == contexts.back(), "a handle belongs to another context");
  return lock;
}

void require_usable(const void* address, size_t bytes, const char* complaint) {
  const Allocation* allocation = find(address, bytes);
  require(allocation && allocation->device == contexts.back(), complaint);
  for (const auto& [stream, range] : busy) {
    require(address < range.first || address >= range.first + range.second,
            "PyTorch's stream may still be using this memory");
  }
}

// The driver makes the caller wait for a copy that has pageable memory.
void require_pinned(const void* host, size_t bytes) {
  const char* start = static_cast<const char*>(host);
  auto after = pinned.upper_bound(start);
  const bool is_pinned = after != pinned.begin() &&
                         start + bytes <= std::prev(after)->first + std::prev(after)->second;
  require(is_pinned || option("no-pin"), "a copy has host memory that is not pinned");
}

void run_until(CUevent event) {
  if (!event->stream || option("ignore-synchronize")) return;
  double_begin_work();
  event->stream->run_until(event->position);
  double_end_work();
}

}  // namespace

extern "C" {

// As if the program's kernels filled the GPU.
void double_stall(int on) { stalled = on; }
int double_count_streams() { return stream_count; }
void double_note_busy(size_t stream, const char* start, size_t bytes) {
  std::lock_guard lock(mutex);
  busy.insert({stream, {start, bytes}});
}
void double_note_idle(size_t stream) {
  std::lock_guard lock(mutex);
  busy.erase(stream);
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return enter(), *least = 0, *greatest = kGreatestPriority, CUDA_SUCCESS;
}
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  auto lock = enter();
  require(flags == CU_STREAM_NON_BLOCKING, "this stream would wait for the default one");
  require(priority == kGreatestPriority, "this stream would wait behind the program's kernels");
  ++stream_count;
  *stream = new CUstream_st{contexts.back()};
  return CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  auto lock = enter(stream->device);
  stream->queue.push_back([then = *event] { then.stream->run_until(then.position); });
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  auto lock = enter();
  require(flags == CU_EVENT_DISABLE_TIMING, "an event that takes the time is slow");
  *event = new CUevent_st{contexts.back()};
  return CUDA_SUCCESS;
}
// Without the mutex, since its holder may be waiting for the caller's GIL.
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  auto lock = enter(event->device);
  require(stream->device == event->device, "an event and its stream are on different GPUs");
  *event = {event->device, stream, stream->end()};
  return CUDA_SUCCESS;
}
CUresult cuEventQuery(CUevent event) {
  auto lock = enter(event->device);
  require(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "this would spoil a graph's capture");
  if (option("faulty")) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (stalled || !std::exchange(event->asked, true)) return CUDA_ERROR_NOT_READY;
  return run_until(event), CUDA_SUCCESS;
}
CUresult cuEventSynchronize(CUevent event) {
  while (stalled) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  auto lock = enter(event->device);
  if (option("faulty")) return CUDA_ERROR_ILLEGAL_ADDRESS;
  return run_until(event), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* host, CUdeviceptr device, size_t bytes, CUstream stream) {
  auto lock = enter(stream->device);
  require_usable(reinterpret_cast<char*>(device), bytes, "a bad copy to the host");
  stream->queue.push_back([=] {
    require_pinned(host, bytes);
    memcpy(host, reinterpret_cast<char*>(device), bytes);
  });
  return CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr device, const void* host, size_t bytes, CUstream stream) {
  auto lock = enter(stream->device);
  require_usable(reinterpret_cast<char*>(device), bytes, "a bad copy to the GPU");
  double_begin_work();
  memset(reinterpret_cast<char*>(device), 0x55, bytes);
  double_end_work();
  stream->queue.push_back([=] {
    require_pinned(host, bytes);
    memcpy(reinterpret_cast<char*>(device), host, bytes);
  });
  return CUDA_SUCCESS;
}

// The double of NVRTC makes images of this form.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  auto lock = enter();
  const std::string text = static_cast<const char*>(image), target = "-arch=sm_90 ";
  if (text.rfind(target, 0) != 0) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *module = new CUmod_st{contexts.back(), dlopen(text.c_str() + target.size(), RTLD_NOW)};
  return (*module)->library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto lock = enter(module->device);
  void* code = dlsym(module->library, (std::string(name) + "_handle").c_str());
  *function = new CUfunc_st{module->device, static_cast<HostKernel*>(code)};
  return code ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  auto lock = enter(stream->device);
  require(function->device == stream->device, "a kernel was loaded on another GPU");
  if (blocks == 0 || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  const HostKernel* kernel = function->code;
  std::vector<std::string> copies;
  for (size_t i = 0; i < kernel->argument_count; ++i) {
    copies.emplace_back(static_cast<char*>(arguments[i]), kernel->argument_sizes[i]);
  }
  // The engine's kernels take an output, a list of operands and its length.
  require_usable(*static_cast<void**>(arguments[0]), 1, "a kernel writes outside its GPU");
  for (unsigned i = 0; i < *static_cast<unsigned*>(arguments[2]); ++i) {
    require_usable(static_cast<void**>(arguments[1])[i], 1, "a kernel reads outside its GPU");
  }
  stream->queue.push_back([=]() mutable {
    std::vector<void*> pointers;
    for (std::string& copy : copies) pointers.push_back(copy.data());
    kernel->run(blocks, threads, pointers.data());
  });
  return CUDA_SUCCESS;
}

}  // extern "C"
