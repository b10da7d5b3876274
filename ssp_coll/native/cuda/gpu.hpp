// One GPU's primary context, which CuPy and PyTorch use too, and a stream of our own in it.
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
  std::string pci;
  std::string uuid;
  std::vector<std::string> reachable;  // uuids of the GPUs whose memory its kernels can read
  bool dmabuf;
  bool in_use;  // by this process
  Flush flush;
};

// Memory from here may be dropped on any thread, and keeps the context alive.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  // Makes the context current on this thread, and then restores what was.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) { api().cuCtxPushCurrent_v2(gpu.context_); }
    ~Scope() { api().cuCtxPopCurrent_v2(&popped_); }

   private:
    Context popped_;
  };

  explicit Gpu(int index);
  ~Gpu();
  Gpu(const Gpu&) = delete;

  const GpuFacts& facts() const { return facts_; }
  // Whole pages that are shared with no other allocation, as RDMA and IPC need.
  static size_t allocation_bytes(size_t bytes);
  std::shared_ptr<std::byte> allocate(size_t bytes);
  std::shared_ptr<std::byte> open(const IpcHandle&);
  // Page-locks host memory while the result lives. Copies also work, more slowly, if that fails.
  std::shared_ptr<void> pin(std::shared_ptr<rdma::Region>);

  // These only queue work. None of it ever waits for a peer.
  void launch(Function, size_t elements, void** arguments);
  void copy_to_host(void* host, const void* device, size_t bytes);
  void copy_to_device(void* device, const void* host, size_t bytes);
  // A NIC has written to this GPU's memory, which the next kernel may read.
  void note_remote_write() { unflushed_ = facts_.flush == Flush::host; }
  // Rises with each kernel.
  uint64_t launches() const { return launches_; }

  // Waits for the queued work. Errors are sticky, so one ignored here comes up again.
  [[gnu::cold]] Result try_finish() noexcept;
  void finish() { check(try_finish(), "finish its queued work"); }

 private:
  const uint64_t forks_ = fork_count();
  const GpuFacts facts_;
  Context context_ = nullptr;
  Stream stream_ = nullptr;
  uint64_t launches_ = 0;
  bool queued_ = false;
  bool unflushed_ = false;
};

}  // namespace ssp::cuda
