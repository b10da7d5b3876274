#include "rdma/native/outbox.hpp"

#include <algorithm>

namespace rdma {
namespace {

// A shorter payload is copied sooner than its header and notice get system calls of their own.
constexpr size_t kFileBytes = size_t{128} << 10;

}  // namespace

void Outbox::push_message(FrameKind kind, std::string_view message) {
  std::shared_ptr<std::string> copy;
  if (message.size() > kMaxNoticeBytes) copy = std::make_shared<std::string>(message);
  Frame& frame = (kind == FrameKind::notice ? data_ : control_).push();
  frame.header = {kind, static_cast<uint32_t>(message.size()), 0, 0};
  if (copy) {
    frame.payload = copy->data();
    frame.keeper = std::move(copy);
  } else {
    message.copy(frame.short_payload, message.size());
  }
}

void Outbox::push_write(const std::shared_ptr<Region>& source, size_t source_offset,
                        uint64_t region_id, size_t target_offset, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kMaxWriteFrameBytes) {
    const auto length = static_cast<uint32_t>(std::min(bytes - done, kMaxWriteFrameBytes));
    Frame& frame = data_.push();
    frame.header = {FrameKind::write, length, region_id, target_offset + done};
    frame.payload = source->data() + source_offset + done;
    frame.keeper = source;
    frame.source = source.get();
    write_bytes_ += length;
  }
}

bool Outbox::goes_from_file(const Frame& frame) const {
  return uses_files_ && frame.header.kind == FrameKind::write &&
         frame.header.length >= kFileBytes && frame.source->file() >= 0;
}

bool Outbox::may_send_from_file() const { return uses_files_ && write_bytes_ >= kFileBytes; }

std::optional<Outbox::FileRange> Outbox::next_in_file() const {
  if (!is_mid_data_frame() || sent_ < sizeof(FrameHeader)) return std::nullopt;
  const Frame& frame = data_[0];
  if (!goes_from_file(frame)) return std::nullopt;
  const size_t done = sent_ - sizeof frame.header;
  const size_t start = static_cast<const std::byte*>(frame.payload) - frame.source->data();
  return FileRange{frame.source->file(), frame.source->key().arena_offset + start + done,
                   frame.header.length - done};
}

Outbox::Gathered Outbox::gather(iovec* pieces, size_t capacity, size_t enough) {
  static_assert(offsetof(Frame, short_payload) == sizeof(FrameHeader));
  Gathered gathered;
  size_t skip = sent_;
  const auto add = [&](const void* data, size_t bytes) {
    const size_t skipped = std::min(skip, bytes);
    skip -= skipped;
    if (skipped == bytes) return;
    pieces[gathered.pieces++] = {static_cast<char*>(const_cast<void*>(data)) + skipped,
                                 bytes - skipped};
    gathered.bytes += bytes - skipped;
  };
  const auto add_frames = [&](Fifo<Frame>& queue, size_t first, size_t end) {
    for (size_t index = first; index < end; ++index) {
      if (gathered.file_follows || gathered.pieces + 2 > capacity || gathered.bytes >= enough)
        return;
      const Frame& frame = queue[index];
      add(&frame, frame.payload ? sizeof frame.header : frame.size());
      gathered.file_follows = goes_from_file(frame);
      if (frame.payload && !gathered.file_follows) add(frame.payload, frame.header.length);
    }
  };
  const size_t begun = is_mid_data_frame() ? 1 : 0;
  add_frames(data_, 0, begun);
  add_frames(control_, 0, control_.size());
  add_frames(data_, begun, data_.size());
  return gathered;
}

void Outbox::consume(size_t bytes) {
  while (bytes > 0) {
    sending_data_ = is_mid_data_frame() || control_.empty();
    Fifo<Frame>& queue = sending_data_ ? data_ : control_;
    const Frame& frame = queue[0];
    const size_t taken = std::min(bytes, frame.size() - sent_);
    bytes -= taken;
    sent_ += taken;
    if (sent_ < frame.size()) return;
    if (frame.header.kind == FrameKind::write) write_bytes_ -= frame.header.length;
    sent_ = 0;
    queue.pop();
  }
}

void Outbox::clear() {
  control_.clear();
  data_.clear();
  sent_ = write_bytes_ = 0;
}

}  // namespace rdma
