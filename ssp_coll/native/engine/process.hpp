// The operating system's part: doorbells, forks and SIGUSR1.
#pragma once

#include <atomic>
#include <cstdint>

namespace ssp {

class Descriptor {
 public:
  // Throws ResourceError if `fd` is -1.
  explicit Descriptor(int fd);
  ~Descriptor();
  Descriptor(const Descriptor&) = delete;
  int fd() const { return fd_; }

 private:
  const int fd_;
};

// Readable from `ring` until `answer`.
class Bell : public Descriptor {
 public:
  Bell();
  void ring() const;
  // Returns whether it had been rung.
  bool answer() const;
};

// Rung by SIGUSR1. A handler that was there before still runs.
class SignalBell : public Bell {
 public:
  SignalBell();
  ~SignalBell();
};

inline std::atomic<uint64_t> forks_so_far{0};

// Differs between a process and its forked children.
inline uint64_t fork_count() { return forks_so_far.load(std::memory_order_relaxed); }

}  // namespace ssp
