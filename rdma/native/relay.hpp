// Control messages between ranks that are not neighbours in the overlay. It does no I/O.
//
// A message to all takes the overlay. So does a message to one, until that pair has a socket of its
// own. Each says how many have gone the other way before it, and waits for those at its end, so all
// that one rank sends another arrives in order.
#pragma once

#include <map>

#include "rdma/native/fifo.hpp"
#include "rdma/native/frames.hpp"
#include "rdma/native/overlay.hpp"

namespace rdma {

class Relay {
 public:
  class Sockets {
   public:
    virtual void post(int peer, FrameKind, std::string_view) = 0;
    // Nothing more can come from the peer. It may be said more than once.
    virtual void part_with(int peer, const std::string& reason, Receiver&) = 0;

   protected:
    ~Sockets() = default;
  };

  Relay(int rank, int size, Sockets&);

  void send_through_overlay(int peer, std::string_view message);
  // On the pair's own socket. The overlay must not be used for that peer alone afterwards.
  void send_directly(int peer, std::string_view message);
  void send_to_all(std::string_view message);

  // A frame of the kind `relayed`. Throws TransportError if it is malformed.
  void receive(int from, std::string_view frame, Receiver&);
  // The socket to a neighbour has ended. Tells all who reached it through this rank.
  void lose_neighbour(int peer, const std::string& reason, Receiver&);
  // The pair's own socket has ended. A peer that has left, perhaps over another's failure, must not
  // be blamed before its last words are here. So this counts only once the peer has confirmed it.
  void lose_socket(int peer, const std::string& reason);
  // Delivers nothing more from the peer.
  void ignore(int peer);

  uint64_t forwarded() const { return forwarded_; }

 private:
  enum class Kind : uint32_t { to_one, to_all, direct, gone, broken };
  enum Way { kOverlay, kDirect };
  // Followed by its marks, and then by the message or the reason.
  struct Envelope {
    Kind kind;
    int32_t origin;
    int32_t target;
    uint32_t marks;
  };
  // How many messages the origin had sent to `rank` the other way.
  struct Precedence {
    int64_t rank;
    uint64_t count;
  };
  struct Early {
    uint64_t after;
    std::string message;
  };
  struct Peer {
    uint64_t sent[2] = {}, delivered[2] = {};  // by way; `sent` leaves out messages to all
    Fifo<Early> early[2];
    bool told_broken = false, out_of_reach = false, ignored = false;
  };

  static std::string wrap(Kind, int origin, int target, const std::vector<Precedence>&,
                          std::string_view);
  bool is_plausible(int from, const Envelope&, size_t bytes_left) const;
  void post_towards(int target, std::string_view frame);
  void pass_on(int from, std::string_view frame);
  void deliver(int origin, Way, uint64_t after, std::string_view message, Receiver&);
  void lose(int peer, const std::string& reason, Receiver&);

  const int rank_, size_;
  const Overlay overlay_;
  Sockets& sockets_;
  std::vector<Peer> peers_;
  std::map<int, uint64_t> unmarked_;  // direct counts that have risen since the last message to all
  uint64_t sent_to_all_ = 0, forwarded_ = 0;
};

}  // namespace rdma
