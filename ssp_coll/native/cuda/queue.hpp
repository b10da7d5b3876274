// One name's work on a GPU's streams. None of it ever waits for a peer.
//
// Kernels and copies to the GPU take effect in the order of the calls, and a copy to the host sees
// all of those before it. A copy to the GPU does not wait for earlier kernels, nor a kernel for
// earlier copies to the host: the protocol reuses memory only after a mark shows that it is free.
#pragma once

#include <deque>

#include "ssp_coll/native/cuda/gpu.hpp"

namespace ssp::cuda {

class Queue {
 public:
  // Stands for all the work that was queued before it was made. Later ones are no smaller.
  using Mark = uint64_t;

  explicit Queue(const Gpu& gpu);
  ~Queue();
  Queue(const Queue&) = delete;

  void launch(Function, size_t elements, void** arguments);
  void copy_to_host(void* host, const void* device, size_t bytes);
  void copy_to_device(void* device, const void* host, size_t bytes);
  // A NIC has written to this GPU's memory, which the next kernel may read.
  void note_remote_write() { unflushed_ = gpu_.facts().flush == Flush::host; }
  // Rises with each kernel.
  uint64_t launches() const { return launches_; }

  // If this fails, the next `poll` throws.
  Mark mark() noexcept;
  // As far as the last `poll` or `drain` has seen.
  bool reached(Mark mark) const { return mark <= reached_; }
  bool idle() const { return pending_.empty(); }
  // Never blocks. Returns whether another mark has been reached.
  bool poll();
  // Blocks until nothing is left that could touch memory.
  void drain() noexcept;

 private:
  void add_mark(Stream) noexcept;
  // Makes what is queued on `later` from now on wait for what `earlier` has now.
  void order(Stream earlier, Stream later);
  void pop_mark();

  const Gpu& gpu_;
  const uint64_t forks_ = fork_count();
  Event link_ = nullptr;
  std::deque<Event> pending_;  // one for each mark above reached_
  std::vector<Event> spare_;
  Mark reached_ = 0;
  uint64_t launches_ = 0;
  Result failure_ = 0;
  bool unmarked_ = false;
  bool unflushed_ = false;
};

}  // namespace ssp::cuda
