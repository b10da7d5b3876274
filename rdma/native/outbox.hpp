// The frames that wait for a socket. Control frames overtake data at frame boundaries.
#pragma once

#include <sys/uio.h>

#include "rdma/native/fifo.hpp"
#include "rdma/native/frames.hpp"

namespace rdma {

class Outbox {
 public:
  void push_message(FrameKind kind, std::string_view message);
  // The bytes are sent from the region, not copied.
  void push_write(const std::shared_ptr<Region>& source, size_t source_offset, uint64_t region_id,
                  size_t target_offset, size_t bytes);

  // Lists the next bytes of the stream in at most `capacity` pieces, and returns their number.
  size_t gather(iovec* pieces, size_t capacity);
  // Drops the first `bytes` of what was last gathered.
  void consume(size_t bytes);
  void clear();

  bool empty() const { return control_.empty() && data_.empty(); }
  bool has_control() const { return !control_.empty(); }
  size_t write_bytes() const { return write_bytes_; }

 private:
  struct Frame {
    FrameHeader header;
    char short_payload[kMaxNoticeBytes];  // follows the header, so that the two are one piece
    const void* payload;                  // null if it is short
    std::shared_ptr<const void> keeper;

    size_t size() const { return sizeof header + header.length; }
  };

  bool is_mid_data_frame() const { return sent_ > 0 && sending_data_; }

  Fifo<Frame> control_, data_;
  size_t sent_ = 0;  // of the frame that is on its way
  bool sending_data_ = false;
  size_t write_bytes_ = 0;
};

}  // namespace rdma
