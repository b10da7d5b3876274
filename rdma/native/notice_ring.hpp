// What ranks on one host share: a ring of notices for each ordered pair, and a wake word each.
//
// Both sleep protocols are Dekker's: each side stores, issues a full fence, then loads what the
// other stores, so at least one of them sees the other.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>

#include "rdma/native/fabric.hpp"

namespace rdma {

// Two cache lines on x86-64, which fetches them in pairs; one on some aarch64 processors.
inline constexpr size_t kApart = 128;

inline void full_fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

class WakeWord {
 public:
  // For the owner, which must then look at its rings once more.
  void arm(Wake level) {
    const bool all = level == Wake::always;
    if (wants_all_.load(std::memory_order_relaxed) != all) {
      wants_all_.store(all, std::memory_order_relaxed);
    }
    armed_.store(level != Wake::never, std::memory_order_relaxed);
    if (level != Wake::never) full_fence();
  }

  // For the owner, once it is armed: whether an urgent notice has come since it last asked. Looking
  // at the rings would cost it a cache miss for each peer that has written.
  bool take_urging() {
    return urged_.load(std::memory_order_relaxed) && urged_.exchange(0, std::memory_order_acquire);
  }

  // For a peer that has published an urgent notice, before it fences.
  void urge() { urged_.exchange(1, std::memory_order_release); }

  // For a peer that has published notices and fenced: whether it must ring the doorbell.
  bool claim(bool urgent) {
    return (urgent || wants_all_.load(std::memory_order_relaxed)) &&
           armed_.load(std::memory_order_relaxed) && armed_.exchange(0, std::memory_order_relaxed);
  }

 private:
  // Apart, so that ordinary notices do not pull away the line that the owner writes at each call.
  alignas(kApart) std::atomic<uint32_t> armed_;
  std::atomic<uint32_t> urged_;
  alignas(kApart) std::atomic<uint32_t> wants_all_;
};

// Lies in the reader's memory. All zeros is an empty ring.
struct NoticeRing {
  static constexpr uint32_t kSlots = 128;
  static constexpr uint32_t kCreditEvery = kSlots / 4;

  // A notice of up to 56 bytes arrives in the cache line that announces it.
  struct alignas(kApart) Slot {
    std::atomic<uint32_t> sequence;  // of the notice in it, from 1
    uint16_t length;
    uint16_t urgent;
    char bytes[kMaxNoticeBytes];
  };
  static_assert(sizeof(Slot) == kApart);

  Slot slots[kSlots];
  alignas(kApart) std::atomic<uint32_t> credit;  // notices that the reader is done with
  std::atomic<uint32_t> starved;                 // the writer wants a doorbell with the next credit
};

class RingWriter {
 public:
  explicit RingWriter(NoticeRing* ring) : ring_(ring) {}

  // False if the ring is full.
  bool push(std::string_view notice, bool urgent) {
    if (written_ - credit_ == NoticeRing::kSlots) {
      credit_ = ring_->credit.load(std::memory_order_acquire);
      if (written_ - credit_ == NoticeRing::kSlots) return false;
    }
    auto& slot = ring_->slots[written_ % NoticeRing::kSlots];
    std::memcpy(slot.bytes, notice.data(), notice.size());
    slot.length = static_cast<uint16_t>(notice.size());
    slot.urgent = urgent;
    slot.sequence.store(++written_, std::memory_order_release);
    return true;
  }

  // Starts to take the next slot's cache line back from the reader, which has looked at it.
  void prepare() const {
    const auto* slot = &ring_->slots[written_ % NoticeRing::kSlots];
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(*slot));  // the builtin needs a compiler flag to mean this
#else
    __builtin_prefetch(slot, 1);
#endif
  }

  // Asks for a doorbell with the next credit; push once more afterwards. False if already asked.
  bool request_credit() {
    if (ring_->starved.load(std::memory_order_relaxed)) return false;
    ring_->starved.store(1, std::memory_order_relaxed);
    full_fence();
    return true;
  }

  void withdraw_request() { ring_->starved.store(0, std::memory_order_relaxed); }

 private:
  NoticeRing* ring_;
  uint32_t written_ = 0;
  uint32_t credit_ = 0;
};

class RingReader {
 public:
  explicit RingReader(NoticeRing* ring) : ring_(ring) {}

  // The notice `ahead` places after the next one, or null if it has not arrived.
  const NoticeRing::Slot* peek(uint32_t ahead = 0) const {
    const auto& slot = ring_->slots[(read_ + ahead) % NoticeRing::kSlots];
    return slot.sequence.load(std::memory_order_acquire) == read_ + ahead + 1 ? &slot : nullptr;
  }

  static std::string_view notice(const NoticeRing::Slot& slot) {
    return {slot.bytes, std::min<size_t>(slot.length, kMaxNoticeBytes)};
  }

  // Done with the next notice. Returns whether the writer's doorbell must be rung.
  bool pop() {
    if (++read_ % NoticeRing::kCreditEvery != 0) return false;
    ring_->credit.store(read_, std::memory_order_release);
    full_fence();
    return ring_->starved.load(std::memory_order_relaxed) &&
           ring_->starved.exchange(0, std::memory_order_relaxed);
  }

  void prefetch() const { __builtin_prefetch(&ring_->slots[read_ % NoticeRing::kSlots]); }

  bool holds(Wake level) const {
    for (uint32_t ahead = 0; const auto* slot = peek(ahead); ++ahead) {
      if (level == Wake::always || slot->urgent) return true;
    }
    return false;
  }

 private:
  NoticeRing* ring_;
  uint32_t read_ = 0;
};

}  // namespace rdma
