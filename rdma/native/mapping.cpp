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

// A reader may need only a slice of a large region, and each page would cost it a table entry.
constexpr size_t kMaxPrefaultPages = 1024;

void check_range(const char* end, size_t offset, size_t bytes, size_t size) {
  if (within(offset, bytes, size)) return;
  throw TransportError("a write of " + std::to_string(bytes) + " bytes at offset " +
                       std::to_string(offset) + " is outside its " + end + " region of " +
                       std::to_string(size) + " bytes");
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

std::shared_ptr<std::byte> map_shared(int fd, uint64_t offset, size_t bytes, bool writable) {
  void* data = mmap(nullptr, bytes, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd,
                    static_cast<off_t>(offset));
  if (data == MAP_FAILED) throw_mapping_refused(bytes, errno);
  // A core dump would otherwise fill in every hole of every rank's arena.
  madvise(data, bytes, MADV_DONTDUMP);
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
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
