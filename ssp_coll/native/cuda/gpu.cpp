#include "ssp_coll/native/cuda/gpu.hpp"

#include <algorithm>
#include <utility>

namespace ssp::cuda {
namespace {

// The driver packs smaller allocations together, and IPC would expose the whole block.
constexpr size_t kBlockBytes = 2 << 20;
constexpr size_t kThreadsPerBlock = 256;
constexpr size_t kMaxBlocks = 4096;

Device device_at(int index) {
  Device device;
  check(api().cuDeviceGet(&device, index), "find the GPU");
  return device;
}

std::string uuid_of(Device device) {
  Uuid uuid;
  check(api().cuDeviceGetUuid_v2(&uuid, device), "identify a GPU");
  return {uuid.bytes, sizeof uuid.bytes};
}

// A driver that does not know an attribute lacks the feature.
int attribute(Device device, int which) {
  int value = 0;
  return api().cuDeviceGetAttribute(&value, which, device) == 0 ? value : 0;
}

// CUDA cannot be used in a forked child, so there nothing is given back.
template <class Undo>
std::shared_ptr<std::byte> own(std::shared_ptr<Gpu> gpu, Pointer address, Undo undo) {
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

GpuFacts::GpuFacts(int index) : device(device_at(index)), uuid(uuid_of(device)) {
  char text[256];
  check(api().cuDeviceGetName(text, sizeof text, device), "name the GPU");
  name = text;
  check(api().cuDeviceGetPCIBusId(text, sizeof text, device), "locate the GPU");
  pci = text;
  for (int other = 0, gpus = count(); other < gpus; ++other) {
    int can = other == index;
    if (!can) api().cuDeviceCanAccessPeer(&can, device, device_at(other));
    if (can) reachable.push_back(uuid_of(device_at(other)));
  }
  unsigned flags = 0;
  int active = 0;
  api().cuDevicePrimaryCtxGetState(device, &flags, &active);
  in_use = active;
  dmabuf = attribute(device, kAttributeDmaBuf);
  flush = attribute(device, kAttributeWritesOrdering) >= kScopeOwner     ? Flush::needless
          : attribute(device, kAttributeFlushOptions) & kFlushOptionHost ? Flush::host
                                                                         : Flush::unavailable;
}

Gpu::Gpu(int index) : facts_(index) {
  check(api().cuDevicePrimaryCtxRetain(&context_, facts_.device), "open the GPU");
  Scope scope(*this);
  // Non-blocking, so that forwarding never waits behind the caller's kernels on the default stream.
  check(api().cuStreamCreate(&stream_, kStreamNonBlocking), "make a stream");
}

Gpu::~Gpu() {
  if (forks_ != fork_count()) return;
  {
    Scope scope(*this);
    api().cuStreamDestroy_v2(stream_);
  }
  api().cuDevicePrimaryCtxRelease_v2(facts_.device);
}

size_t Gpu::allocation_bytes(size_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

std::shared_ptr<std::byte> Gpu::allocate(size_t bytes) {
  Scope scope(*this);
  Pointer address;
  const std::string action = "allocate " + std::to_string(allocation_bytes(bytes) >> 20) +
                             " MiB beside what CuPy's or PyTorch's pool holds";
  check(api().cuMemAlloc_v2(&address, allocation_bytes(bytes)), action.c_str());
  return own(shared_from_this(), address,
             [](std::byte* data) { api().cuMemFree_v2(pointer(data)); });
}

std::shared_ptr<std::byte> Gpu::open(const IpcHandle& handle) {
  Scope scope(*this);
  Pointer address;
  check(api().cuIpcOpenMemHandle_v2(&address, handle, kIpcLazyPeerAccess),
        "map a peer's GPU memory (SSP_GPUDIRECT=off goes through the host instead)");
  return own(shared_from_this(), address,
             [](std::byte* data) { api().cuIpcCloseMemHandle(pointer(data)); });
}

std::shared_ptr<void> Gpu::pin(std::shared_ptr<rdma::Region> region) {
  Scope scope(*this);
  if (api().cuMemHostRegister_v2(region->data(), region->size(), 0) != 0) return nullptr;
  return own(shared_from_this(), pointer(region->data()),
             [region](std::byte* data) { api().cuMemHostUnregister(data); });
}

void Gpu::launch(Function kernel, size_t elements, void** arguments) {
  if (elements == 0) return;
  Scope scope(*this);
  if (std::exchange(unflushed_, false)) {
    check(api().cuFlushGPUDirectRDMAWrites(kFlushCurrentContext, kScopeOwner), "flush RDMA writes");
  }
  const unsigned blocks = std::min((elements - 1) / kThreadsPerBlock + 1, kMaxBlocks);
  queued_ = true;
  ++launches_;
  check(api().cuLaunchKernel(kernel, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0, stream_, arguments,
                             nullptr),
        "launch a kernel");
}

void Gpu::copy_to_host(void* host, const void* device, size_t bytes) {
  Scope scope(*this);
  queued_ = true;
  check(api().cuMemcpyDtoHAsync_v2(host, pointer(device), bytes, stream_), "copy to the host");
}

void Gpu::copy_to_device(void* device, const void* host, size_t bytes) {
  Scope scope(*this);
  queued_ = true;
  check(api().cuMemcpyHtoDAsync_v2(pointer(device), host, bytes, stream_), "copy to the GPU");
}

Result Gpu::try_finish() noexcept {
  if (!queued_) return 0;
  Scope scope(*this);
  const Result result = api().cuStreamSynchronize(stream_);
  queued_ = result != 0;
  return result;
}

}  // namespace ssp::cuda
