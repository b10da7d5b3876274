#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <string>

#include "rdma/native/fabric.hpp"

namespace ssp::table {

// An array of zeros that starts on a cache line. A large one takes up memory only where it is used.
template <class T>
class Zeroed {
 public:
  explicit Zeroed(size_t count)
      : bytes_(count * sizeof(T)), block_(std::calloc(bytes_ + kLine, 1), &std::free) {
    if (!block_) {
      throw rdma::ResourceError("cannot allocate " + std::to_string(bytes_) +
                                " bytes for a table; use more hosts or a smaller cache_bytes");
    }
    const size_t padding = -reinterpret_cast<uintptr_t>(block_.get()) % kLine;
    data_ = reinterpret_cast<T*>(static_cast<std::byte*>(block_.get()) + padding);
  }

  T& operator[](size_t index) const { return data_[index]; }

  // For an array that is filled from its start. Without them, nearly every scattered row misses the
  // TLB. The start is left out, so that light use stays cheap. A refusal is harmless.
  void ask_for_huge_pages() const {
    const size_t skipped = kLightUseBytes + -reinterpret_cast<uintptr_t>(data_) % getpagesize();
    if (bytes_ <= skipped) return;
    madvise(reinterpret_cast<std::byte*>(data_) + skipped, bytes_ - skipped, MADV_HUGEPAGE);
  }

 private:
  static constexpr size_t kLine = 64;
  static constexpr size_t kLightUseBytes = 1 << 20;
  size_t bytes_;
  std::unique_ptr<void, decltype(&std::free)> block_;
  T* data_;
};

}  // namespace ssp::table
