// A double of libcuda.so.1, built against the real cuda.h, that is as strict as a GPU can be:
//  - device memory is unreadable, except while queued work runs;
//  - queued work runs only when something waits for it (see streams.cpp);
//  - a NIC's writes reach kernels only after a flush, unless the device orders them itself;
//  - a call without the right context, a copy with memory that is not pinned, or a free of memory
//    that a peer still maps, aborts.
// Preloaded, it also plays the GPU driver's part in ibv_reg_mr and ibv_reg_dmabuf_mr.
//
// CUDA_DOUBLE is a list of words: gpus=N, first=N (the GPUs before it are hidden), isolated (as by
// a cgroup, from hidden GPUs), no-peer-access, no-ipc, no-pin, dmabuf, peermem, ordered, no-flush,
// faulty and, to show that the tests notice, ignore-flush and ignore-synchronize.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr size_t kSpace = size_t{1} << 36, kPage = 4096, kCapacity = size_t{1} << 30;

struct Allocation {
  size_t bytes;
  int fd;
  std::atomic<int>* importers;  // shared between processes
  bool imported;
  int device;
  char* nic_view = nullptr;  // what a NIC reads and writes
  std::vector<char> agreed;  // what it and the kernels last both saw
};

struct Exported {
  int pid, fd, gpu;
  size_t bytes;
};

std::recursive_mutex mutex;
auto& allocations = *new std::map<char*, Allocation>;
char* const space = static_cast<char*>(
    mmap(0, kSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t space_used = 0;
auto& pinned = *new std::map<const char*, size_t>;
std::atomic<bool> has_context[16];
// A stack of their devices. It is never destroyed, since memory is still freed as a thread exits.
thread_local auto& contexts = *new std::vector<int>;
int working = 0;

const char* option(const char* word) {
  static const std::string words = std::string(" ") + (getenv("CUDA_DOUBLE") ?: "");
  return strstr(words.c_str(), (std::string(" ") + word).c_str());
}

int number(const char* word, int otherwise) {
  return option(word) ? atoi(option(word) + 1 + strlen(word)) : otherwise;
}

int gpu_of_host(int device) { return number("first=", 0) + device; }

void require(bool condition, const char* complaint) {
  if (condition) return;
  fprintf(stderr, "CUDA double: %s\n", complaint);
  abort();
}

std::unique_lock<std::recursive_mutex> enter() {
  require(!contexts.empty(), "no context is current on this thread");
  return std::unique_lock(mutex);
}

Allocation* find(const void* address, size_t bytes) {
  auto found = allocations.upper_bound(const_cast<char*>(static_cast<const char*>(address)));
  if (found == allocations.begin()) return nullptr;
  --found;
  return static_cast<const char*>(address) + bytes <= found->first + found->second.bytes
             ? &found->second
             : nullptr;
}

CUdeviceptr place(int fd, size_t bytes, bool imported, int device) {
  char* address = space + space_used;
  space_used += bytes + kPage;
  mmap(address, bytes, working ? PROT_READ | PROT_WRITE : PROT_NONE, MAP_SHARED | MAP_FIXED, fd,
       kPage);
  void* header = mmap(0, kPage, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  allocations[address] = {bytes, fd, static_cast<std::atomic<int>*>(header), imported, device};
  return reinterpret_cast<CUdeviceptr>(address);
}

CUresult allocate(CUdeviceptr* address, size_t bytes, int device) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > kCapacity) return CUDA_ERROR_OUT_OF_MEMORY;
  bytes = (bytes + kPage - 1) / kPage * kPage;
  const int fd = memfd_create("device", MFD_CLOEXEC);
  require(ftruncate(fd, kPage + bytes) == 0, "no memory for the device");
  *address = place(fd, bytes, false, device);
  return CUDA_SUCCESS;
}

CUresult remove(CUdeviceptr address, bool imported) {
  auto found = allocations.find(reinterpret_cast<char*>(address));
  require(found != allocations.end() && found->second.imported == imported, "a bad free");
  Allocation& allocation = found->second;
  if (imported) --*allocation.importers;
  require(imported || *allocation.importers == 0, "memory was freed while a peer maps it");
  mmap(found->first, allocation.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (allocation.nic_view) munmap(allocation.nic_view, allocation.bytes);
  munmap(allocation.importers, kPage);
  close(allocation.fd);
  allocations.erase(found);
  return CUDA_SUCCESS;
}

void protect(int access) {
  for (auto& [address, allocation] : allocations) mprotect(address, allocation.bytes, access);
}

// Carries over the bytes that one side has changed since both last agreed.
void carry(bool from_nic) {
  for (auto& [address, allocation] : allocations) {
    if (!allocation.nic_view) continue;
    const char* from = from_nic ? allocation.nic_view : address;
    char* to = from_nic ? address : allocation.nic_view;
    char* agreed = allocation.agreed.data();
    for (size_t page = 0; page < allocation.bytes; page += kPage) {
      if (memcmp(from + page, agreed + page, kPage) == 0) continue;
      for (size_t i = page; i < page + kPage; ++i) {
        if (const char byte = from[i]; byte != agreed[i]) to[i] = agreed[i] = byte;
      }
    }
  }
}

void* register_for_nic(void* domain, void* address, size_t bytes, int access) {
  std::lock_guard lock(mutex);
  Allocation& allocation = allocations.at(static_cast<char*>(address));
  if (!allocation.nic_view) {
    allocation.nic_view = static_cast<char*>(
        mmap(0, allocation.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    allocation.agreed.resize(allocation.bytes);
  }
  auto real = reinterpret_cast<void* (*)(void*, void*, size_t, uint64_t, int)>(
      dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_iova"));
  return real(domain, allocation.nic_view, bytes, reinterpret_cast<uint64_t>(address), access);
}

}  // namespace

extern "C" {

// These stand in for CUDA's runtime, under the doubles of CuPy and PyTorch.
void double_begin_work() {
  mutex.lock();
  if (working++ > 0) return;
  protect(PROT_READ | PROT_WRITE);
  if (option("ordered")) carry(true);
}
void double_end_work() {
  if (--working == 0) carry(false), protect(PROT_NONE);
  mutex.unlock();
}
int double_get_device() { return contexts.empty() ? 0 : contexts.back(); }
// Since CUDA 12, cudaSetDevice makes the context at once.
void double_set_device(int device) {
  has_context[device] = true;
  (contexts.empty() ? contexts.emplace_back() : contexts.back()) = device;
}
CUdeviceptr double_allocate(int device, size_t bytes) {
  std::lock_guard lock(mutex);
  has_context[device] = true;
  CUdeviceptr address = 0;
  return allocate(&address, bytes, device), address;
}
void double_free(CUdeviceptr address) {
  std::lock_guard lock(mutex);
  remove(address, false);
}
int double_gpu_of(const void* address) {
  std::lock_guard lock(mutex);
  return find(address, 1) ? find(address, 1)->device : -1;
}

void* ibv_reg_mr(void* domain, void* address, size_t bytes, int access) {
  if (address < space || address >= space + kSpace) {
    auto real = reinterpret_cast<decltype(&ibv_reg_mr)>(
        dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr"));
    return real(domain, address, bytes, access);
  }
  errno = EFAULT;
  return option("peermem") ? register_for_nic(domain, address, bytes, access) : nullptr;
}

void* ibv_reg_dmabuf_mr(void* domain, uint64_t offset, size_t bytes, uint64_t iova, int fd,
                        int access) {
  require(offset == 0 && fcntl(fd, F_GETFD) != -1, "a bad dma-buf");
  errno = EOPNOTSUPP;
  if (!option("dmabuf")) return nullptr;
  return register_for_nic(domain, reinterpret_cast<void*>(iova), bytes, access);
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult result, const char** words) {
  *words = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the double";
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
  *count = number("gpus=", 1);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  cuDeviceGetCount(device);
  return index < std::exchange(*device, index) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  snprintf(name, room, "Test double");
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* id, int room, CUdevice device) {
  snprintf(id, room, "0000:%02X:00.0", 0xF0 + gpu_of_host(device));
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) {
    *value = 1;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
    *value = 9;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) {
    *value = 0;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) {
    *value = option("ordered") ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : 0;
  } else {
    require(attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS,
            "an odd attribute");
    *value = option("no-flush") ? 0 : CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
  }
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  *active = has_context[device];
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  has_context[device] = true;
  *context = reinterpret_cast<CUcontext>(space + device);
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return contexts.push_back(reinterpret_cast<char*>(context) - space), CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  require(!contexts.empty(), "no context is current on this thread");
  return contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  auto lock = enter();
  return allocate(address, bytes, contexts.back());
}
CUresult cuMemFree(CUdeviceptr address) { return enter(), remove(address, false); }
CUresult cuMemHostRegister(void* host, size_t bytes, unsigned) {
  auto lock = enter();
  if (option("no-pin")) return CUDA_ERROR_OUT_OF_MEMORY;
  const char* start = static_cast<char*>(host);
  // The driver would refuse, and copies would go on using the pages that were there before.
  for (const auto& [other, length] : pinned) {
    require(start >= other + length || other >= start + bytes, "memory is pinned twice");
  }
  pinned[start] = bytes;
  return CUDA_SUCCESS;
}
CUresult cuMemHostUnregister(void* host) {
  auto lock = enter();
  require(pinned.erase(static_cast<char*>(host)), "this memory is not pinned");
  return CUDA_SUCCESS;
}
CUresult cuPointerSetAttribute(const void*, CUpointer_attribute attribute, CUdeviceptr) {
  return enter(),
         attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long) {
  auto lock = enter();
  const Allocation* allocation = find(reinterpret_cast<char*>(address), bytes);
  require(allocation && address % kPage == 0 && bytes % kPage == 0, "a bad range for a dma-buf");
  require(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, "a bad type of handle");
  *static_cast<int*>(handle) = dup(allocation->fd);
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  auto lock = enter();
  if (option("no-ipc")) return CUDA_ERROR_NOT_SUPPORTED;
  const Allocation& allocation = allocations.at(reinterpret_cast<char*>(address));
  const Exported exported{getpid(), allocation.fd, gpu_of_host(allocation.device),
                          allocation.bytes};
  memcpy(handle, &exported, sizeof exported);
  return CUDA_SUCCESS;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  auto lock = enter();
  Exported exported;
  memcpy(&exported, &handle, sizeof exported);
  if (exported.gpu != gpu_of_host(contexts.back())) {
    if (option("isolated")) return CUDA_ERROR_INVALID_VALUE;
    if (option("no-peer-access")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  }
  const std::string path =
      "/proc/" + std::to_string(exported.pid) + "/fd/" + std::to_string(exported.fd);
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0 || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
  *address = place(fd, exported.bytes, true, contexts.back());
  ++*find(reinterpret_cast<char*>(*address), 1)->importers;
  return CUDA_SUCCESS;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return enter(), remove(address, true); }

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope scope) {
  auto lock = enter();
  require(!option("no-flush") && target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX &&
              scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
          "a flush that the device does not have");
  double_begin_work();
  if (!option("ignore-flush")) carry(true);
  double_end_work();
  return CUDA_SUCCESS;
}

}  // extern "C"
