#include "ssp_coll/native/cuda/gpu.hpp"

#include <cctype>
#include <map>
#include <mutex>

namespace ssp::cuda {
namespace {

// The driver packs smaller allocations together, and IPC would expose the whole block.
constexpr size_t kBlockBytes = 2 << 20;

Device device_at(int index) {
  Device device;
  check(api().cuDeviceGet(&device, index), "find the GPU");
  return device;
}

// A driver that does not know an attribute lacks the feature.
int attribute(Device device, int which) {
  int value = 0;
  return api().cuDeviceGetAttribute(&value, which, device) == 0 ? value : 0;
}

// CUDA cannot be used in a forked child, so there nothing is given back.
template <class Undo>
std::shared_ptr<std::byte> own(const Gpu* gpu, Pointer address, Undo undo) {
  return {reinterpret_cast<std::byte*>(address),
          [gpu, undo, forks = fork_count()](std::byte* data) {
            if (forks != fork_count()) return;
            Gpu::Scope scope(*gpu);
            undo(data);
          }};
}

}  // namespace

int GpuFacts::count() {
  int count = 0;
  check(api().cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

GpuFacts::GpuFacts(int index) : device(device_at(index)) {
  char text[256];
  check(api().cuDeviceGetName(text, sizeof text, device), "name the GPU");
  name = text;
  check(api().cuDeviceGetPCIBusId(text, sizeof text, device), "locate the GPU");
  pci = text;
  for (char& letter : pci) letter = std::tolower(letter);
  architecture = 10 * attribute(device, kAttributeMajor) + attribute(device, kAttributeMinor);
  unsigned flags = 0;
  int active = 0;
  api().cuDevicePrimaryCtxGetState(device, &flags, &active);
  in_use = active;
  dmabuf = attribute(device, kAttributeDmaBuf);
  flush = attribute(device, kAttributeWritesOrdering) >= kScopeOwner     ? Flush::needless
          : attribute(device, kAttributeFlushOptions) & kFlushOptionHost ? Flush::host
                                                                         : Flush::unavailable;
}

const Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, const Gpu*>;
  std::lock_guard lock(mutex);
  const Gpu*& gpu = gpus[index];
  if (!gpu) gpu = new Gpu(index);
  return *gpu;
}

Gpu::Gpu(int index) : facts_(index) {
  check(api().cuDevicePrimaryCtxRetain(&context_, facts_.device), "open the GPU");
  Scope scope(*this);
  int least = 0, greatest = 0;
  check(api().cuCtxGetStreamPriorityRange(&least, &greatest), "find the priorities of streams");
  // Other ranks wait for what these forward, so it goes ahead of the program's queued kernels.
  for (Stream* stream : {&streams_.kernels, &streams_.to_host, &streams_.to_device}) {
    check(api().cuStreamCreateWithPriority(stream, kStreamNonBlocking, greatest), "make a stream");
  }
}

void Gpu::leave() {
  Context popped;
  api().cuCtxPopCurrent_v2(&popped);
}

std::vector<Function> Gpu::load(const void* image, const std::vector<std::string>& names) const {
  Scope scope(*this);
  Module module;
  check(api().cuModuleLoadData(&module, image), "load the kernels");
  std::vector<Function> kernels;
  for (const std::string& name : names) {
    check(api().cuModuleGetFunction(&kernels.emplace_back(), module, name.c_str()),
          "find a kernel");
  }
  return kernels;
}

size_t Gpu::allocation_bytes(size_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

std::shared_ptr<std::byte> Gpu::allocate(size_t bytes) const {
  Scope scope(*this);
  Pointer address;
  const std::string action = "allocate " + std::to_string(allocation_bytes(bytes) >> 20) +
                             " MiB beside what CuPy's or PyTorch's pool holds";
  check(api().cuMemAlloc_v2(&address, allocation_bytes(bytes)), action.c_str());
  return own(this, address, [](std::byte* data) { api().cuMemFree_v2(pointer(data)); });
}

std::shared_ptr<std::byte> Gpu::open(const IpcHandle& handle) const {
  Scope scope(*this);
  Pointer address;
  check(api().cuIpcOpenMemHandle_v2(&address, handle, kIpcLazyPeerAccess), "map its memory");
  return own(this, address, [](std::byte* data) { api().cuIpcCloseMemHandle(pointer(data)); });
}

std::shared_ptr<void> Gpu::pin(std::shared_ptr<const std::byte> memory, size_t bytes) const {
  Scope scope(*this);
  if (api().cuMemHostRegister_v2(const_cast<std::byte*>(memory.get()), bytes, 0) != 0) {
    return nullptr;
  }
  return own(this, pointer(memory.get()),
             [memory](std::byte* data) { api().cuMemHostUnregister(data); });
}

}  // namespace ssp::cuda
