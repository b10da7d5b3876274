// One GPU's primary context, which CuPy and PyTorch use too, and the library's streams in it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ssp_coll/native/cuda/api.hpp"
#include "ssp_coll/native/engine/process.hpp"

namespace ssp::cuda {

// What must happen between a NIC's write and a kernel that reads it.
enum class Flush { needless, host, unavailable };

// Can be read without making a context.
struct GpuFacts {
  explicit GpuFacts(int index);
  static int count();

  Device device;
  std::string name;
  std::string pci;   // in lower case, as in sysfs
  int architecture;  // 90 for sm_90
  bool dmabuf;
  bool in_use;  // by this process
  Flush flush;
};

// There is one for each GPU, which lasts as long as the process. Any thread may use it.
class Gpu {
 public:
  // Makes the context current on this thread, and then restores what was. Meanwhile the thread is
  // in relaxed capture mode, or its calls could spoil a CUDA graph that another is capturing.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) {
      gpu.enter();
      api().cuThreadExchangeStreamCaptureMode(&capture_mode_);
    }
    ~Scope() {
      api().cuThreadExchangeStreamCaptureMode(&capture_mode_);
      leave();
    }
    Scope(const Scope&) = delete;

   private:
    int capture_mode_ = kCaptureRelaxed;
  };

  // All names share these. Copies have their own, so that they overlap kernels and each other.
  struct Streams {
    Stream kernels, to_host, to_device;
  };

  static const Gpu& at(int index);
  Gpu(const Gpu&) = delete;

  const GpuFacts& facts() const { return facts_; }
  const Streams& streams() const { return streams_; }
  // These push and pop the context alone.
  void enter() const { api().cuCtxPushCurrent_v2(context_); }
  static void leave();

  // `image` is machine code, or PTX that ends in a zero. The kernels stay loaded.
  std::vector<Function> load(const void* image, const std::vector<std::string>& names) const;
  // Whole pages that are shared with no other allocation, as RDMA and IPC need.
  static size_t allocation_bytes(size_t bytes);
  std::shared_ptr<std::byte> allocate(size_t bytes) const;
  std::shared_ptr<std::byte> open(const IpcHandle&) const;
  // Page-locks host memory while the result lives. Copies also work, more slowly, if that fails.
  std::shared_ptr<void> pin(std::shared_ptr<const std::byte> memory, size_t bytes) const;

 private:
  explicit Gpu(int index);

  const GpuFacts facts_;
  Context context_ = nullptr;
  Streams streams_ = {};
};

}  // namespace ssp::cuda
