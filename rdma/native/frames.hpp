// The frames on a pair's socket, and their parser, which does no I/O and trusts nothing.
#pragma once

#include "rdma/native/fabric.hpp"

namespace rdma {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian");

enum class FrameKind : uint32_t { control = 1, setup, notice, write, relayed };

// Longer writes are cut, so that control frames can pass between the pieces.
inline constexpr size_t kMaxWriteFrameBytes = size_t{1} << 20;

// `length` bytes follow it.
struct FrameHeader {
  FrameKind kind;
  uint32_t length;
  uint64_t region_id;  // writes only
  uint64_t offset;     // writes only
};

class FrameSink {
 public:
  // A whole frame of any kind but `write`.
  virtual void on_message(FrameKind, std::string_view) = 0;
  // The region that a write goes to, or null to discard it.
  virtual std::shared_ptr<Region> find_region(uint64_t id) = 0;

 protected:
  ~FrameSink() = default;
};

class FrameParser {
 public:
  struct Span {
    std::byte* data;
    size_t size;
  };

  // Takes the stream in pieces of any size. Throws TransportError at a malformed frame, and
  // ResourceError if a write's target cannot be backed; the stream is unusable after either.
  void feed(std::string_view bytes, FrameSink& sink);

  // Where the next bytes of the stream belong, if they are a write's, so that they can be
  // received in place. Report them with `filled`.
  Span destination() const { return {target_, target_ ? remaining_ : 0}; }
  void filled(size_t bytes);

 private:
  void begin_frame(FrameSink& sink);
  void take_payload(std::string_view piece, FrameSink& sink);

  FrameHeader header_{};
  size_t header_bytes_ = 0;
  size_t remaining_ = 0;  // of the payload; 0 while a header is read
  std::shared_ptr<Region> region_;
  std::byte* target_ = nullptr;
  std::string message_;  // of a frame that came in pieces
};

}  // namespace rdma
