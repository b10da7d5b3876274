// The operating system's part: doorbells, forks and SIGUSR1.
#pragma once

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

// Differs between a process and its forked children.
uint64_t fork_count();

}  // namespace ssp
