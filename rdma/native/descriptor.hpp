// Descriptors that a forked child does not keep, and what else must know about a fork.
#pragma once

#include <atomic>
#include <string>

namespace rdma {

// Remembers the process that made it.
class Birthplace {
 public:
  Birthplace();
  bool forked() const { return generation_ != current_.load(std::memory_order_relaxed); }

 private:
  friend struct ForkHandlers;
  static std::atomic<unsigned> current_;
  unsigned generation_;
};

// Owns a descriptor. A child that kept a socket open would hide its parent's death from the
// peers, so fork closes them all, and `get` gives -1 there.
class Descriptor {
 public:
  Descriptor() = default;
  // Takes the result of a system call, and throws for its errno if that is negative.
  Descriptor(int fd, const char* action);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor() { close(); }

  int get() const { return birthplace_.forked() ? -1 : fd_; }
  explicit operator bool() const { return get() >= 0; }
  void close();

 private:
  int fd_ = -1;
  Birthplace birthplace_;
};

std::string describe_errno(int error);

// Throws ResourceError if errno stands for a limit, else TransportError. `action` follows "cannot".
[[noreturn]] void throw_errno(const char* action);

}  // namespace rdma
