// What a transport gives the fabric. The methods mean what their namesakes in fabric.hpp do.
#pragma once

#include <functional>

#include "rdma/native/fabric.hpp"

namespace rdma {

// Carries a transport's own set-up messages, in order, to its `on_setup` on a peer.
using SetupSender = std::function<void(int peer, std::string_view message)>;

class Transport {
 public:
  virtual ~Transport() = default;

  // Called once, before anything else.
  virtual void attach(SetupSender) {}
  virtual void on_setup(int /*peer*/, std::string_view /*message*/, Receiver&) {}

  // The next three need no lock. This one says where memory that is not backed yet should lie.
  virtual void place(std::byte* /*data*/, size_t /*bytes*/) const {}
  // Makes memory reachable and fills in this transport's part of its key. Dropping the returned
  // handle undoes that, on any thread and also after `close`.
  virtual std::shared_ptr<void> enroll(std::byte* data, RegionKey& key) = 0;
  // The same for GPU memory.
  virtual std::shared_ptr<void> enroll_device(std::byte* /*data*/, RegionKey&, int /*dmabuf_fd*/) {
    throw TransportError("this transport cannot reach GPU memory");
  }

  virtual Link& link(int peer) = 0;
  // The peer has gone: what is queued for it, now or later, is dropped.
  virtual void abandon(int /*peer*/) {}
  virtual void flush() = 0;
  virtual bool poll(Receiver&) = 0;
  virtual bool poll_events(Receiver&) = 0;
  virtual bool arm(Wake) = 0;
  // The descriptors whose readability calls for poll_events. The set never changes.
  virtual std::vector<int> fds() const = 0;
  virtual void set_timeout(double /*seconds*/) {}
  virtual void add_counters(Counters&) const = 0;
  virtual void close() = 0;
};

}  // namespace rdma
