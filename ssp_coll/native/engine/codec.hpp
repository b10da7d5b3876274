// Messages as bytes. All ranks run one build on one byte order, so values travel as they are.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "rdma/native/fabric.hpp"

namespace ssp {

template <class T>
std::string_view bytes_of(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

class Encoder {
 public:
  template <class T>
  Encoder& put(const T& value) {
    bytes_ += bytes_of(value);
    return *this;
  }
  Encoder& put(const std::string& text) {
    put(static_cast<uint32_t>(text.size()));
    bytes_ += text;
    return *this;
  }
  std::string_view bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Throws TransportError rather than read past the end.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string text() { return std::string(take(get<uint32_t>())); }
  bool empty() const { return rest_.empty(); }

 private:
  std::string_view take(size_t bytes) {
    if (bytes > rest_.size()) throw rdma::TransportError("a message was cut short");
    std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace ssp
