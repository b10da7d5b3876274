// Tells a cut link from a peer that is only stopped or slow.
//
// TCP_USER_TIMEOUT cannot: it also ends a connection whose peer answers every probe but keeps its
// window shut. So keepalive makes sure that something is always asked of the peer's kernel, and a
// timer looks for sockets on which it has stopped answering.
#pragma once

#include "rdma/native/descriptor.hpp"

namespace rdma {

// How long a peer's host or port may stay silent. It is half the timeout, so that a cut is
// reported before a wait on that peer runs out.
double allowed_silence_seconds(double timeout_seconds);

class Liveness {
 public:
  explicit Liveness(double timeout_seconds);

  // The sockets must then be watched anew.
  void set_timeout(double seconds);
  void watch(int socket) const;
  // Readable when it is time to look at the sockets again, until `acknowledge`.
  int timer() const { return timer_.get(); }
  void acknowledge();
  // Why the socket counts as cut, or "" if it does not.
  std::string diagnose(int socket) const;
  void close() { timer_.close(); }

 private:
  double silence_seconds_ = 0;
  uint64_t punctual_looks_ = 0;  // in a row
  Descriptor timer_;
};

}  // namespace rdma
