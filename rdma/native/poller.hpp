// The one descriptor that stands for all of a fabric's descriptors.
#pragma once

#include <sys/epoll.h>

#include <array>

#include "rdma/native/descriptor.hpp"

namespace rdma {

class Poller {
 public:
  using Events = std::array<epoll_event, 64>;

  Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC), "create an epoll descriptor") {}

  void add(int fd, int tag) {
    if (!change(EPOLL_CTL_ADD, fd, tag, EPOLLIN)) throw_errno("watch a descriptor");
  }
  void watch_for_room(int fd, int tag, bool wanted) {
    change(EPOLL_CTL_MOD, fd, tag, wanted ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }
  // Closing is not enough while a child that is about to exec holds a copy.
  void remove(int fd) { change(EPOLL_CTL_DEL, fd, 0, 0); }

  // Does not wait. Each event's tag is in `data.fd`.
  int ready(Events& events) { return epoll_wait(fd(), events.data(), events.size(), 0); }

  int fd() const { return epoll_.get(); }
  void close() { epoll_.close(); }

 private:
  bool change(int operation, int watched, int tag, uint32_t mask) {
    epoll_event event{};
    event.events = mask;
    event.data.fd = tag;
    return epoll_ctl(fd(), operation, watched, &event) == 0;
  }

  Descriptor epoll_;
};

}  // namespace rdma
