// libFuzzer target for the wire parser. Besides memory errors, it looks for any difference between
// parsing a stream at once, and in pieces with writes received in place.
#include "rdma/native/frames.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace {

using rdma::FrameKind;
using rdma::FrameParser;

void require(bool condition) {
  if (!condition) std::abort();
}

// On the heap and of its exact size, so that AddressSanitizer sees one byte too many.
class HeapRegion final : public rdma::Region {
 public:
  HeapRegion(size_t size, size_t commit_limit) : bytes(size), commit_limit_(commit_limit) {
    data_ = bytes.data();
    key_.size = size;
  }

  void commit(size_t wanted) override {
    require(wanted <= size());
    if (wanted > commit_limit_) throw rdma::ResourceError("out of memory");
  }

  std::vector<std::byte> bytes;

 private:
  size_t commit_limit_;
};

class Record final : public rdma::FrameSink {
 public:
  void on_message(FrameKind kind, std::string_view message) override {
    const bool fits_notice = !message.empty() && message.size() <= rdma::kMaxNoticeBytes;
    require(kind == FrameKind::control || kind == FrameKind::setup || kind == FrameKind::relayed ||
            (kind == FrameKind::notice && fits_notice));
    messages_.emplace_back(kind, message);
  }

  std::shared_ptr<rdma::Region> find_region(uint64_t id) override {
    return id < regions_.size() ? regions_[id] : nullptr;
  }

  bool operator==(const Record& other) const {
    return messages_ == other.messages_ && error == other.error &&
           std::equal(regions_.begin(), regions_.end(), other.regions_.begin(),
                      [](const auto& one, const auto& two) { return one->bytes == two->bytes; });
  }

  std::string error;

 private:
  std::vector<std::pair<FrameKind, std::string>> messages_;
  std::vector<std::shared_ptr<HeapRegion>> regions_{
      std::make_shared<HeapRegion>(100, 100), std::make_shared<HeapRegion>(0, 0),
      std::make_shared<HeapRegion>(1, 1), std::make_shared<HeapRegion>(4096, 1000)};
};

Record parse(std::string_view stream, size_t piece_bytes) {
  Record record;
  FrameParser parser;
  try {
    while (!stream.empty()) {
      const auto [target, wanted] = parser.destination();
      const size_t in_place = std::min({wanted, piece_bytes, stream.size()});
      if (in_place > 0) {
        std::memcpy(target, stream.data(), in_place);
        parser.filled(in_place);
      }
      const std::string_view rest = stream.substr(in_place, piece_bytes - in_place);
      parser.feed(rest, record);
      stream.remove_prefix(in_place + rest.size());
    }
  } catch (const std::runtime_error& error) {
    record.error = error.what();
  }
  return record;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const std::string_view stream(reinterpret_cast<const char*>(data) + 1, size - 1);
  require(parse(stream, stream.size()) == parse(stream, data[0] + 1));
  return 0;
}
