#include "rdma/native/descriptor.hpp"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <utility>

#include "rdma/native/fabric.hpp"

namespace rdma {

std::atomic<unsigned> Birthplace::current_{0};

struct ForkHandlers {
  std::mutex mutex;
  std::vector<bool> owned;  // by descriptor number

  // Never destroyed: other threads may close descriptors while the process exits.
  static ForkHandlers& get() {
    static auto* handlers = new ForkHandlers;
    return *handlers;
  }

  ForkHandlers() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] { get().enter_child(); });
  }

  void enter_child() {
    for (size_t fd = 0; fd < owned.size(); ++fd) {
      if (owned[fd]) ::close(static_cast<int>(fd));
    }
    owned.clear();
    ++Birthplace::current_;
    mutex.unlock();
  }
};

Birthplace::Birthplace() : generation_(current_.load(std::memory_order_relaxed)) {}

Descriptor::Descriptor(int fd, const char* action) : fd_(fd) {
  if (fd < 0) throw_errno(action);
  auto& handlers = ForkHandlers::get();
  std::lock_guard lock(handlers.mutex);
  if (handlers.owned.size() <= static_cast<size_t>(fd)) handlers.owned.resize(fd + 1);
  handlers.owned[fd] = true;
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : fd_(std::exchange(other.fd_, -1)), birthplace_(other.birthplace_) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  close();
  fd_ = std::exchange(other.fd_, -1);
  birthplace_ = other.birthplace_;
  return *this;
}

void Descriptor::close() {
  if (!*this) return;
  auto& handlers = ForkHandlers::get();
  std::lock_guard lock(handlers.mutex);
  handlers.owned[fd_] = false;
  ::close(std::exchange(fd_, -1));
}

std::string describe_errno(int error) { return std::generic_category().message(error); }

void throw_errno(const char* action) {
  const int error = errno;
  const std::string failure = std::string("cannot ") + action + ": " + describe_errno(error);
  if (error == EMFILE) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    throw ResourceError(failure + ". All " + std::to_string(limit.rlim_cur) +
                        " descriptors are in use; raise the limit with `ulimit -n`");
  }
  if (error == ENFILE || error == ENOMEM || error == ENOSPC) throw ResourceError(failure);
  throw TransportError(failure);
}

}  // namespace rdma
