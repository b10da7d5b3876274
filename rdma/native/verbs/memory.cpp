#include "rdma/native/verbs/memory.hpp"

#ifdef RDMA_HAS_VERBS

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace rdma::verbs {
namespace {

// Pinned pages cannot move, so this comes first. A refusal, as in many containers, only costs time.
void prefer_node(std::byte* data, size_t bytes, size_t node) {
  constexpr size_t kBits = 8 * sizeof(unsigned long);
  std::vector<unsigned long> mask(node / kBits + 1);
  mask.back() = 1UL << node % kBits;
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, mask.data(), mask.size() * kBits + 1,
          MPOL_MF_MOVE);
}

}  // namespace

Registration::Registration(const Devices& devices, std::byte* data, size_t bytes, int numa_node)
    : devices_(devices) {
  if (numa_node >= 0) prefer_node(data, bytes, numa_node);
  // Before Linux 5.12, copy-on-write after a fork can take a pinned page away from the parent.
  if (!ibv().guards_forks) madvise(data, bytes, MADV_DONTFORK);
  constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  for (size_t rail = 0; rail < devices.size(); ++rail) {
    // Each device's registration counts against the memlock limit by itself.
    regions_.push_back(own(ibv().reg_mr(devices[rail]->domain.get(), data, bytes, kAccess),
                           ibv().dereg_mr, "register memory for RDMA",
                           bytes * (devices.size() - rail)));
    local_keys[rail] = regions_.back()->lkey;
    remote_keys[rail] = regions_.back()->rkey;
  }
}

std::shared_ptr<void> Registry::add(Registration registration, std::byte* data, RegionKey& key) {
  key.address = reinterpret_cast<uintptr_t>(data);
  std::copy(registration.remote_keys.begin(), registration.remote_keys.end(), key.rkeys);
  {
    const std::lock_guard lock(mutex_);
    by_remote_key_.emplace(key.rkeys[0], std::move(registration));
  }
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

void Registry::clear() {
  if (birthplace_.forked()) return;
  const std::lock_guard lock(mutex_);
  by_remote_key_.clear();
}

}  // namespace rdma::verbs

#endif
