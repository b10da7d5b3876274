#pragma once

#include <cstdlib>
#include <memory>
#include <string>

#include "rdma/native/fabric.hpp"

namespace ssp::table {

// An array of zeros that starts on a cache line. A large one takes up memory only where it is used.
template <class T>
class Zeroed {
 public:
  explicit Zeroed(size_t count) : block_(std::calloc(count * sizeof(T) + kLine, 1), &std::free) {
    if (!block_) {
      throw rdma::ResourceError("cannot allocate " + std::to_string(count * sizeof(T)) +
                                " bytes for a table; use more hosts or a smaller cache_bytes");
    }
    const size_t padding = -reinterpret_cast<uintptr_t>(block_.get()) % kLine;
    data_ = reinterpret_cast<T*>(static_cast<std::byte*>(block_.get()) + padding);
  }

  T& operator[](size_t index) const { return data_[index]; }

 private:
  static constexpr size_t kLine = 64;
  std::unique_ptr<void, decltype(&std::free)> block_;
  T* data_;
};

}  // namespace ssp::table
