#include "rdma/native/mapping.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "rdma/native/limits.hpp"

namespace rdma {
namespace {

// MADV_POPULATE_*, which older headers lack. Kernels before 5.14 refuse them and fault on use.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, from 6.1

constexpr size_t kHugePageBytes = size_t{2} << 20;

// A reader may need only a slice of a large region, and each page would cost it a table entry.
constexpr size_t kMaxPrefaultPages = 1024;

void check_range(const char* end, size_t offset, size_t bytes, size_t size) {
  if (within(offset, bytes, size)) return;
  throw TransportError("a write of " + std::to_string(bytes) + " bytes at offset " +
                       std::to_string(offset) + " is outside its " + end + " region of " +
                       std::to_string(size) + " bytes");
}

// A huge page can be mapped whole only where its address and its file offset are both aligned.
void* map_congruent(int fd, uint64_t offset, size_t bytes) {
  constexpr int kProtection = PROT_READ | PROT_WRITE;
  const auto position = static_cast<off_t>(offset);
  if (bytes < kHugePageBytes) return mmap(nullptr, bytes, kProtection, MAP_SHARED, fd, position);
  const size_t span = round_up(bytes, page_size());
  void* room = mmap(nullptr, span + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return room;
  const size_t lead = (offset - reinterpret_cast<uintptr_t>(room)) % kHugePageBytes;
  std::byte* start = static_cast<std::byte*>(room) + lead;
  if (lead > 0) munmap(room, lead);
  munmap(start + span, kHugePageBytes - lead);
  void* data = mmap(start, span, kProtection, MAP_SHARED | MAP_FIXED, fd, position);
  if (data == MAP_FAILED) munmap(start, span);
  return data;
}

}  // namespace

size_t page_size() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

void check_write(const Region& source, size_t source_offset, const RegionKey& target,
                 size_t target_offset, size_t bytes) {
  check_range("source", source_offset, bytes, source.size());
  check_range("target", target_offset, bytes, target.size);
}

void check_host_write(const Region& source, size_t source_offset, const RegionKey& target,
                      size_t target_offset, size_t bytes) {
  if (source.on_device() || target.arena_offset == kOutsideArena) {
    throw TransportError("only verbs can write from or to GPU memory");
  }
  check_write(source, source_offset, target, target_offset, bytes);
}

std::shared_ptr<std::byte> map_shared(int fd, uint64_t offset, size_t bytes) {
  void* data = map_congruent(fd, offset, bytes);
  if (data == MAP_FAILED) throw_mapping_refused(bytes, errno);
  // A core dump would otherwise fill in every hole of every rank's arena.
  madvise(data, bytes, MADV_DONTDUMP);
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

bool back_with_huge_pages(std::byte* data, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  for (size_t at = round_up(address, kHugePageBytes) - address; at + kHugePageBytes <= bytes;
       at += kHugePageBytes) {
    // The kernel does not collapse a range that is empty.
    if (madvise(data + at, page_size(), kPopulateWrite) != 0 ||
        madvise(data + at, kHugePageBytes, kCollapse) != 0) {
      return false;
    }
  }
  return true;
}

void prefault_for_writing(std::byte* data, size_t bytes) {
  const size_t lead = reinterpret_cast<uintptr_t>(data) % page_size();
  madvise(data - lead, bytes + lead, kPopulateWrite);
}

void prefault_resident(const std::byte* data, size_t bytes) {
  unsigned char resident[kMaxPrefaultPages];
  const size_t pages = std::min(round_up(bytes, page_size()) / page_size(), kMaxPrefaultPages);
  void* start = const_cast<std::byte*>(data);
  if (mincore(start, pages * page_size(), resident) != 0) return;
  size_t backed = 0;
  while (backed < pages && (resident[backed] & 1)) ++backed;
  madvise(start, backed * page_size(), kPopulateRead);
}

}  // namespace rdma
