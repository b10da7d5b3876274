// The peers whose queue pairs wait for another try at connecting.
#pragma once

#include <sys/timerfd.h>
#include <unistd.h>

#include "rdma/native/descriptor.hpp"
#include "rdma/native/fifo.hpp"

namespace rdma::verbs {

class Retries {
 public:
  void add(int peer) {
    if (peers_.empty()) start_pause();
    peers_.push() = peer;
  }

  // Once the pause is over, `retry` gets each peer in turn until it returns false. The kernel takes
  // a second to give up on an address, so the rank gets a pause for its other work after each.
  template <class Retry>
  void run_due(Retry&& retry) {
    uint64_t expirations;
    if (peers_.empty() || read(fd(), &expirations, sizeof expirations) < 0) return;
    for (bool succeeded = true; succeeded && !peers_.empty();) {
      const int peer = peers_[0];
      peers_.pop();
      succeeded = retry(peer);
    }
    if (!peers_.empty()) start_pause();
  }

  // Readable when `run_due` has work.
  int fd() const { return timer_.get(); }
  void close() { timer_.close(); }

 private:
  void start_pause() {
    constexpr itimerspec kPause{{}, {0, 500'000'000}};
    timerfd_settime(fd(), 0, &kPause, nullptr);
  }

  Fifo<int> peers_;
  Descriptor timer_{timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "create a timer"};
};

}  // namespace rdma::verbs
