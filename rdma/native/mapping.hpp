// Shared mappings of an arena's file.
#pragma once

#include "rdma/native/fabric.hpp"

namespace rdma {

// The `arena_offset` in the key of GPU memory.
inline constexpr uint64_t kOutsideArena = UINT64_MAX;

size_t page_size();
inline size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Whether [offset, offset + bytes) lies within `size`, without overflow.
inline bool within(uint64_t offset, uint64_t bytes, uint64_t size) {
  return offset <= size && bytes <= size - offset;
}

// Throws TransportError unless both ends of a write lie within their regions.
void check_write(const Region& source, size_t source_offset, const RegionKey& target,
                 size_t target_offset, size_t bytes);

// The same for a link that copies with the processor, which cannot reach GPU memory.
void check_host_write(const Region& source, size_t source_offset, const RegionKey& target,
                      size_t target_offset, size_t bytes);

// Unmapped with its last reference. Throws ResourceError.
std::shared_ptr<std::byte> map_shared(int fd, uint64_t offset, size_t bytes);

// Backs the whole huge pages within a range, which spares large reductions most of their TLB
// misses. False if the kernel would not; the caller backs the rest either way.
bool back_with_huge_pages(std::byte* data, size_t bytes);

// Takes the page faults of backed memory now, so that the data path does not.
void prefault_for_writing(std::byte* data, size_t bytes);
// The same for the start of a peer's region, as far as the peer has backed it.
void prefault_resident(const std::byte* data, size_t bytes);

}  // namespace rdma
