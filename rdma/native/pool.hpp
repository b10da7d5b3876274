// Small regions, cut from slabs that are mapped, backed and registered once. Registering costs a
// system call and an entry in the NIC's cache, whatever the size.
#pragma once

#include <functional>
#include <mutex>

#include "rdma/native/descriptor.hpp"
#include "rdma/native/fabric.hpp"

namespace rdma {

// Thread-safe. A slab is freed with its last region.
class Pool {
 public:
  static size_t slab_bytes();
  static size_t largest_region_bytes() { return slab_bytes() / 8; }

  // A zeroed region with this id. `make_slab` gives a backed one of `slab_bytes`, if all are full.
  std::shared_ptr<Region> allocate(size_t bytes, uint64_t id,
                                   const std::function<std::shared_ptr<Region>()>& make_slab);

 private:
  struct Slab;
  class Slice;

  std::mutex mutex_;
  std::vector<std::weak_ptr<Slab>> slabs_;
};

}  // namespace rdma
