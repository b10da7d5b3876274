// The frames that wait for a socket. Control frames overtake data at frame boundaries.
#pragma once

#include <sys/uio.h>

#include <optional>

#include "rdma/native/fifo.hpp"
#include "rdma/native/frames.hpp"

namespace rdma {

class Outbox {
 public:
  void push_message(FrameKind kind, std::string_view message);
  // The bytes are sent from the region, not copied.
  void push_write(const std::shared_ptr<Region>& source, size_t source_offset, uint64_t region_id,
                  size_t target_offset, size_t bytes);

  struct Gathered {
    size_t pieces = 0;
    size_t bytes = 0;
    bool file_follows = false;
  };
  struct FileRange {
    int file;
    uint64_t offset;
    size_t bytes;
  };

  // The next bytes of the stream, if they are a long payload's, and so best sent from its file.
  std::optional<FileRange> next_in_file() const;
  void stop_using_files() { uses_files_ = false; }
  // Otherwise, lists them in at most `capacity` pieces, and stops once there are `enough` bytes.
  Gathered gather(iovec* pieces, size_t capacity, size_t enough);
  // Drops the first `bytes` of what either of those gave.
  void consume(size_t bytes);
  void clear();

  bool empty() const { return control_.empty() && data_.empty(); }
  bool has_control() const { return !control_.empty(); }
  bool may_send_from_file() const;
  size_t write_bytes() const { return write_bytes_; }

 private:
  struct Frame {
    FrameHeader header;
    char short_payload[kMaxNoticeBytes];  // follows the header, so that the two are one piece
    const void* payload;                  // null if it is short
    std::shared_ptr<const void> keeper;
    const Region* source;  // of a write

    size_t size() const { return sizeof header + header.length; }
  };

  bool goes_from_file(const Frame&) const;
  bool is_mid_data_frame() const { return sent_ > 0 && sending_data_; }

  Fifo<Frame> control_, data_;
  size_t sent_ = 0;  // of the frame that is on its way
  bool sending_data_ = false;
  bool uses_files_ = true;
  size_t write_bytes_ = 0;
};

}  // namespace rdma
