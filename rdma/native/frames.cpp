#include "rdma/native/frames.hpp"

#include <cstring>
#include <utility>

#include "rdma/native/mapping.hpp"

namespace rdma {
namespace {

bool is_valid(const FrameHeader& header) {
  switch (header.kind) {
    case FrameKind::control:
    case FrameKind::setup:
      return header.length <= kMaxControlBytes;
    case FrameKind::relayed:
      return header.length <= 2 * kMaxControlBytes;  // with room for its envelope
    case FrameKind::notice:
      return header.length >= 1 && header.length <= kMaxNoticeBytes;
    case FrameKind::write:
      return header.length >= 1 && header.length <= kMaxWriteFrameBytes;
  }
  return false;
}

}  // namespace

void FrameParser::feed(std::string_view bytes, FrameSink& sink) {
  while (!bytes.empty()) {
    if (remaining_ > 0) {
      const std::string_view piece = bytes.substr(0, remaining_);
      bytes.remove_prefix(piece.size());
      take_payload(piece, sink);
      continue;
    }
    const size_t taken = bytes.copy(reinterpret_cast<char*>(&header_) + header_bytes_,
                                    sizeof header_ - header_bytes_);
    bytes.remove_prefix(taken);
    header_bytes_ += taken;
    if (header_bytes_ == sizeof header_) begin_frame(sink);
  }
}

void FrameParser::filled(size_t bytes) {
  remaining_ -= bytes;
  if (target_) target_ += bytes;
  if (remaining_ > 0) return;
  target_ = nullptr;
  region_.reset();
}

void FrameParser::begin_frame(FrameSink& sink) {
  header_bytes_ = 0;
  if (!is_valid(header_)) {
    throw TransportError("it sent a malformed frame (kind " +
                         std::to_string(static_cast<uint32_t>(header_.kind)) + ", " +
                         std::to_string(header_.length) + " bytes)");
  }
  if (header_.kind == FrameKind::write && (region_ = sink.find_region(header_.region_id))) {
    if (!within(header_.offset, header_.length, region_->size())) {
      throw TransportError("it wrote " + std::to_string(header_.length) + " bytes at offset " +
                           std::to_string(header_.offset) + ", outside a region of " +
                           std::to_string(region_->size()) + " bytes");
    }
    region_->commit(header_.offset + header_.length);
    target_ = region_->data() + header_.offset;
  }
  remaining_ = header_.length;
  if (remaining_ == 0) sink.on_message(header_.kind, "");
}

void FrameParser::take_payload(std::string_view piece, FrameSink& sink) {
  if (header_.kind == FrameKind::write) {
    if (target_) std::memcpy(target_, piece.data(), piece.size());
    filled(piece.size());
    return;
  }
  remaining_ -= piece.size();
  if (piece.size() == header_.length) {
    sink.on_message(header_.kind, piece);
    return;
  }
  message_.append(piece);
  if (remaining_ == 0) sink.on_message(header_.kind, std::exchange(message_, {}));
}

}  // namespace rdma
