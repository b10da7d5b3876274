#include "ssp_coll/native/cuda/queue.hpp"

#include <algorithm>
#include <utility>

namespace ssp::cuda {
namespace {

constexpr size_t kThreadsPerBlock = 256;
// As the kernels do for 4-byte types. For others, threads take several turns or none.
constexpr size_t kElementsPerBlock = 4 * kThreadsPerBlock;
constexpr size_t kMaxBlocks = 4096;

}  // namespace

Queue::Queue(const Gpu& gpu) : gpu_(gpu) {
  Gpu::Scope scope(gpu_);
  check(api().cuEventCreate(&link_, kEventUntimed), "make an event");
}

Queue::~Queue() {
  if (forks_ != fork_count()) return;
  drain();
  Gpu::Scope scope(gpu_);
  for (Event event : spare_) api().cuEventDestroy_v2(event);
  api().cuEventDestroy_v2(link_);
}

void Queue::launch(Function kernel, size_t elements, void** arguments) {
  if (elements == 0) return;
  Gpu::Scope scope(gpu_);
  if (std::exchange(unflushed_, false)) {
    check(api().cuFlushGPUDirectRDMAWrites(kFlushCurrentContext, kScopeOwner), "flush RDMA writes");
  }
  const unsigned blocks = std::min((elements - 1) / kElementsPerBlock + 1, kMaxBlocks);
  unmarked_ = true;
  ++launches_;
  check(api().cuLaunchKernel(kernel, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0,
                             gpu_.streams().kernels, arguments, nullptr),
        "launch a kernel");
}

void Queue::copy_to_host(void* host, const void* device, size_t bytes) {
  Gpu::Scope scope(gpu_);
  const Gpu::Streams& streams = gpu_.streams();
  order(streams.kernels, streams.to_host);
  check(api().cuMemcpyDtoHAsync_v2(host, pointer(device), bytes, streams.to_host),
        "copy to the host");
  add_mark(streams.to_host);
}

void Queue::copy_to_device(void* device, const void* host, size_t bytes) {
  Gpu::Scope scope(gpu_);
  const Gpu::Streams& streams = gpu_.streams();
  unmarked_ = true;
  check(api().cuMemcpyHtoDAsync_v2(pointer(device), host, bytes, streams.to_device),
        "copy to the GPU");
  order(streams.to_device, streams.kernels);
}

// A wait keeps what the event stood for at the time, so one event serves them all.
void Queue::order(Stream earlier, Stream later) {
  check(api().cuEventRecord(link_, earlier), "record an event");
  check(api().cuStreamWaitEvent(later, link_, 0), "order two streams");
}

Queue::Mark Queue::mark() noexcept {
  if (unmarked_) {
    Gpu::Scope scope(gpu_);
    add_mark(gpu_.streams().kernels);
  }
  return reached_ + pending_.size();
}

void Queue::add_mark(Stream stream) noexcept {
  Event& event = pending_.emplace_back();
  Result result = 0;
  if (spare_.empty()) {
    result = api().cuEventCreate(&event, kEventUntimed);
  } else {
    event = spare_.back();
    spare_.pop_back();
  }
  if (result == 0) result = api().cuEventRecord(event, stream);
  if (result != 0) failure_ = result;
  unmarked_ = false;
}

void Queue::pop_mark() {
  if (pending_.front()) spare_.push_back(pending_.front());
  pending_.pop_front();
  ++reached_;
}

bool Queue::poll() {
  const Mark before = reached_;
  Gpu::Scope scope(gpu_);
  while (failure_ == 0 && !pending_.empty()) {
    const Result result = api().cuEventQuery(pending_.front());
    if (result == kNotReady) break;
    failure_ = result;
    if (result == 0) pop_mark();
  }
  check(failure_, "finish its queued work");
  return reached_ != before;
}

void Queue::drain() noexcept {
  if (reached(mark())) return;
  Gpu::Scope scope(gpu_);
  for (; !pending_.empty(); pop_mark()) {
    const Result result = pending_.front() ? api().cuEventSynchronize(pending_.front()) : 0;
    if (result != 0) failure_ = result;
  }
}

}  // namespace ssp::cuda
