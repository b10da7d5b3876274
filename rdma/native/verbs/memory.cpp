#include "rdma/native/verbs/memory.hpp"

#ifdef RDMA_HAS_VERBS

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace rdma::verbs {
namespace {

constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
constexpr int kRelaxedOrdering = 1 << 20;  // IBV_ACCESS_RELAXED_ORDERING, from rdma-core 28

// `attempt` takes the access flags. Some older libraries and kernels refuse one that they lack.
template <class Attempt>
ibv_mr* register_with(Ordering ordering, Attempt&& attempt) {
  if (ordering == Ordering::relaxed) {
    ibv_mr* region = attempt(kAccess | kRelaxedOrdering);
    if (region || (errno != EINVAL && errno != EOPNOTSUPP)) return region;
  }
  return attempt(kAccess);
}

}  // namespace

// A refusal, as in many containers, only costs time.
void prefer_node(std::byte* data, size_t bytes, int numa_node) {
  if (numa_node < 0) return;
  const size_t node = numa_node;
  constexpr size_t kBits = 8 * sizeof(unsigned long);
  std::vector<unsigned long> mask(node / kBits + 1);
  mask.back() = 1UL << node % kBits;
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, mask.data(), mask.size() * kBits + 1, 0);
}

Registration Registration::of_host(const Devices& devices, std::byte* data, size_t bytes,
                                   Ordering ordering) {
  // Before Linux 5.12, copy-on-write after a fork can take a pinned page away from the parent.
  if (!ibv().guards_forks) madvise(data, bytes, MADV_DONTFORK);
  Registration registration(devices);
  for (const auto& device : devices) {
    // Each device's registration counts against the memlock limit by itself.
    const size_t still_to_pin = bytes * (devices.size() - registration.regions_.size());
    ibv_mr* region = register_with(ordering, [&](int access) {
      return ibv().reg_mr(device->domain.get(), data, bytes, access);
    });
    registration.add(own(region, ibv().dereg_mr, "register memory for RDMA", still_to_pin));
  }
  return registration;
}

Registration Registration::of_gpu(const Devices& devices, std::byte* data, size_t bytes,
                                  int dmabuf_fd, Ordering ordering) {
  if (dmabuf_fd >= 0 && !ibv().reg_dmabuf_mr) {
    throw TransportError("this libibverbs has no ibv_reg_dmabuf_mr, which came with rdma-core 34");
  }
  const std::string call = dmabuf_fd < 0 ? "ibv_reg_mr" : "ibv_reg_dmabuf_mr";
  const auto address = reinterpret_cast<uintptr_t>(data);
  Registration registration(devices);
  for (const auto& device : devices) {
    const std::string action = "register GPU memory on " + device->rail.device + " with " + call;
    ibv_pd* domain = device->domain.get();
    ibv_mr* region = register_with(ordering, [&](int access) {
      return dmabuf_fd < 0 ? ibv().reg_mr(domain, data, bytes, access)
                           : ibv().reg_dmabuf_mr(domain, 0, bytes, address, dmabuf_fd, access);
    });
    registration.add(own(region, ibv().dereg_mr, action.c_str()));
  }
  return registration;
}

void Registration::add(Owned<ibv_mr> region) {
  local_keys[regions_.size()] = region->lkey;
  remote_keys[regions_.size()] = region->rkey;
  regions_.push_back(std::move(region));
}

void Registry::require_open() const {
  if (devices_.empty()) throw TransportError("the verbs transport has failed or is closed");
}

Devices Registry::devices() {
  const std::lock_guard lock(mutex_);
  require_open();
  return devices_;
}

std::shared_ptr<void> Registry::add(Registration registration, std::byte* data, RegionKey& key) {
  key.address = reinterpret_cast<uintptr_t>(data);
  std::copy(registration.remote_keys.begin(), registration.remote_keys.end(), key.rkeys);
  {
    const std::lock_guard lock(mutex_);
    require_open();
    by_remote_key_.emplace(key.rkeys[0], std::move(registration));
  }
  ++added_;
  return {data, [self = shared_from_this(), id = key.rkeys[0]](void*) { self->remove(id); }};
}

RailKeys Registry::local_keys(const RegionKey& key) {
  const std::lock_guard lock(mutex_);
  const auto found = by_remote_key_.find(key.rkeys[0]);
  if (key.address == 0 || found == by_remote_key_.end()) {
    throw TransportError("the source of a write was not allocated for a peer on verbs");
  }
  return found->second.local_keys;
}

void Registry::remove(uint32_t remote_key) {
  if (birthplace_.forked()) return;  // a forked child may have inherited the mutex locked
  std::unique_lock lock(mutex_);
  const auto removed = by_remote_key_.extract(remote_key);
  lock.unlock();  // unpinning is slow
}

void Registry::close() {
  if (birthplace_.forked()) return;
  const std::lock_guard lock(mutex_);
  by_remote_key_.clear();
  devices_.clear();
}

}  // namespace rdma::verbs

#endif
