// The spans that `--trace` shows. Only the newest are kept, so memory stays bounded.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "ssp_coll/native/engine/clock.hpp"

namespace ssp {

struct Span {
  const char* what;  // a literal: "call", "flush", "blocked", ...
  uint32_t channel;
  int cause;  // the rank waited for, or -1
  Instant begin;
  Instant end;
  uint64_t clock;
  uint64_t staleness;
};

class Trace {
 public:
  void name_channel(uint32_t channel, const std::string& label) { labels_[channel] = label; }
  [[gnu::cold]] void add(const Span& span) {
    if (spans_.size() == kMaxSpans) spans_.pop_front();
    spans_.push_back(span);
  }
  const std::deque<Span>& spans() const { return spans_; }
  const std::string& label(uint32_t channel) const { return labels_.at(channel); }

 private:
  static constexpr size_t kMaxSpans = 200'000;
  std::deque<Span> spans_;
  std::map<uint32_t, std::string> labels_;
};

}  // namespace ssp
