#include "ssp_coll/native/engine/process.hpp"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <string>

#include "rdma/native/fabric.hpp"

namespace ssp {
namespace {

// A fixed table, since a signal handler can take no lock. Zero is a free entry; others hold fd + 1.
std::atomic<int> signal_bells[64];
struct sigaction previous_action;

void ring_signal_bells(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  for (auto& entry : signal_bells) {
    if (const int listed = entry.load()) eventfd_write(listed - 1, 1);
  }
  errno = saved_errno;
  if (previous_action.sa_handler == SIG_DFL || previous_action.sa_handler == SIG_IGN) return;
  if (previous_action.sa_flags & SA_SIGINFO) {
    previous_action.sa_sigaction(signal, info, context);
  } else {
    previous_action.sa_handler(signal);
  }
}

int install_signal_handler() {
  struct sigaction action {};
  action.sa_sigaction = ring_signal_bells;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  return sigaction(SIGUSR1, &action, &previous_action);
}

[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  ++forks_so_far;
  for (auto& entry : signal_bells) entry = 0;
});

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) {
    throw rdma::ResourceError(std::string("cannot open a file descriptor (") +
                              std::strerror(errno) + "); raise `ulimit -n`");
  }
}

Descriptor::~Descriptor() { ::close(fd_); }

Bell::Bell() : Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

void Bell::ring() const { eventfd_write(fd(), 1); }

bool Bell::answer() const {
  eventfd_t rings;
  return eventfd_read(fd(), &rings) == 0;
}

SignalBell::SignalBell() {
  [[maybe_unused]] static const int installed = install_signal_handler();
  for (auto& entry : signal_bells) {
    int free = 0;
    if (entry.compare_exchange_strong(free, fd() + 1)) return;
  }
}

SignalBell::~SignalBell() {
  for (auto& entry : signal_bells) {
    if (entry.load() == fd() + 1) entry = 0;
  }
}

}  // namespace ssp
