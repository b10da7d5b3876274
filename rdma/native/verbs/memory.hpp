// All memory registration of the verbs transport.
#pragma once

#include "rdma/native/verbs/device.hpp"

#ifdef RDMA_HAS_VERBS

#include <array>
#include <mutex>
#include <unordered_map>

namespace rdma::verbs {

using Devices = std::vector<std::shared_ptr<Device>>;
using RailKeys = std::array<uint32_t, kMaxRails>;

// Pinned pages cannot move, so this comes before they are backed. -1 is any node.
void prefer_node(std::byte* data, size_t bytes, int numa_node);

// Whether the device may reorder its PCIe writes to a range. A completion still shows that all
// earlier writes are visible.
enum class Ordering { strict, relaxed };

// A range of memory that is pinned and writable by peers, on every device.
class Registration {
 public:
  // In both, `data` is page-aligned. This one throws ResourceError.
  static Registration of_host(const Devices&, std::byte* data, size_t bytes, Ordering);
  // Without a dma-buf (-1), nvidia-peermem has to pin it. Throws TransportError.
  static Registration of_gpu(const Devices&, std::byte* data, size_t bytes, int dmabuf_fd,
                             Ordering);

  RailKeys local_keys{};
  RailKeys remote_keys{};

 private:
  explicit Registration(const Devices& devices) : devices_(devices) {}
  void add(Owned<ibv_mr>);

  Devices devices_;  // their protection domains must outlive the regions
  std::vector<Owned<ibv_mr>> regions_;
};

// The registrations of enrolled regions. Thread-safe: any thread may make or drop a region.
class Registry : public std::enable_shared_from_this<Registry> {
 public:
  explicit Registry(Devices devices) : devices_(std::move(devices)) {}

  // The devices to register on. Like `add`, it throws TransportError after `close`.
  Devices devices();
  // Fills in the key. The registration lasts until the handle is dropped or `close` is called.
  std::shared_ptr<void> add(Registration, std::byte* data, RegionKey&);
  // Throws TransportError for a region that was not enrolled.
  RailKeys local_keys(const RegionKey&);
  uint64_t added() const { return added_; }
  void close();

 private:
  void require_open() const;
  void remove(uint32_t remote_key);

  const Birthplace birthplace_;
  std::atomic<uint64_t> added_{0};
  std::mutex mutex_;
  Devices devices_;  // empty once closed
  std::unordered_map<uint32_t, Registration> by_remote_key_;
};

}  // namespace rdma::verbs

#endif
