// The part of the CUDA driver API that the engine uses, loaded at run time. It is declared here so
// that a build needs no CUDA toolkit; the tests' double of the driver is built from the real
// cuda.h.
#pragma once

#include <cstddef>

#include "rdma/native/fabric.hpp"

namespace ssp::cuda {

struct Error : rdma::TransportError {
  using rdma::TransportError::TransportError;
};

using Result = int;
using Device = int;
using Pointer = unsigned long long;
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
struct IpcHandle {
  char bytes[64];
};

inline constexpr Result kNotReady = 600;
inline constexpr int kAttributeMajor = 75;
inline constexpr int kAttributeMinor = 76;
inline constexpr int kAttributeFlushOptions = 117;
inline constexpr int kAttributeWritesOrdering = 118;
inline constexpr int kAttributeDmaBuf = 124;
inline constexpr int kFlushOptionHost = 1;
inline constexpr int kScopeOwner = 100;
inline constexpr int kFlushCurrentContext = 0;
inline constexpr int kPointerSyncMemops = 6;
inline constexpr int kCaptureRelaxed = 2;
inline constexpr int kHandleDmaBuf = 1;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventUntimed = 2;
inline constexpr unsigned kIpcLazyPeerAccess = 1;

#define SSP_CUDA_FUNCTIONS(F)                                                             \
  F(cuCtxGetStreamPriorityRange, int*, int*)                                              \
  F(cuCtxPopCurrent_v2, Context*)                                                         \
  F(cuCtxPushCurrent_v2, Context)                                                         \
  F(cuDeviceGet, Device*, int)                                                            \
  F(cuDeviceGetAttribute, int*, int, Device)                                              \
  F(cuDeviceGetCount, int*)                                                               \
  F(cuDeviceGetName, char*, int, Device)                                                  \
  F(cuDeviceGetPCIBusId, char*, int, Device)                                              \
  F(cuDevicePrimaryCtxGetState, Device, unsigned*, int*)                                  \
  F(cuDevicePrimaryCtxRetain, Context*, Device)                                           \
  F(cuEventCreate, Event*, unsigned)                                                      \
  F(cuEventDestroy_v2, Event)                                                             \
  F(cuEventQuery, Event)                                                                  \
  F(cuEventRecord, Event, Stream)                                                         \
  F(cuEventSynchronize, Event)                                                            \
  F(cuFlushGPUDirectRDMAWrites, int, int)                                                 \
  F(cuGetErrorString, Result, const char**)                                               \
  F(cuInit, unsigned)                                                                     \
  F(cuIpcCloseMemHandle, Pointer)                                                         \
  F(cuIpcGetMemHandle, IpcHandle*, Pointer)                                               \
  F(cuIpcOpenMemHandle_v2, Pointer*, IpcHandle, unsigned)                                 \
  F(cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)                                                     \
  F(cuMemAlloc_v2, Pointer*, size_t)                                                      \
  F(cuMemFree_v2, Pointer)                                                                \
  F(cuMemGetHandleForAddressRange, void*, Pointer, size_t, int, unsigned long long)       \
  F(cuMemHostRegister_v2, void*, size_t, unsigned)                                        \
  F(cuMemHostUnregister, void*)                                                           \
  F(cuMemcpyDtoHAsync_v2, void*, Pointer, size_t, Stream)                                 \
  F(cuMemcpyHtoDAsync_v2, Pointer, const void*, size_t, Stream)                           \
  F(cuModuleGetFunction, Function*, Module, const char*)                                  \
  F(cuModuleLoadData, Module*, const void*)                                               \
  F(cuPointerSetAttribute, const void*, int, Pointer)                                     \
  F(cuStreamCreateWithPriority, Stream*, unsigned, int)                                   \
  F(cuStreamWaitEvent, Stream, Event, unsigned)                                           \
  F(cuThreadExchangeStreamCaptureMode, int*)

struct Api {
#define SSP_DECLARE(name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  SSP_CUDA_FUNCTIONS(SSP_DECLARE)
#undef SSP_DECLARE
};

// Loads and initializes the driver on first use. Throws Error.
const Api& api();

// Throws ResourceError if memory ran out, else Error.
void check(Result, const char* action);

inline Pointer pointer(const void* address) { return reinterpret_cast<Pointer>(address); }

}  // namespace ssp::cuda
