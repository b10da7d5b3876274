// Connects two ranks when one first needs the other. Nothing here waits.
//
//     caller:    its rank, and the first of three tokens
//     listener:  the second
//     caller:    the third, on the one connection that it keeps
//
// Only the higher rank's call becomes the link, so two calls that cross need no arbiter. A lower
// rank hangs up after the second token, and is called back.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "rdma/native/poller.hpp"

namespace rdma {

inline constexpr size_t kTokenBytes = 16;
inline constexpr size_t kTokensPerCall = 3;

struct Contact {
  std::vector<std::string> addresses;  // numeric, the best first
  int port;
  std::string tokens_to, tokens_from;  // of a call to that rank, and of one from it
};

class Switchboard {
 public:
  // A proved socket, or else why there will be none.
  struct CallResult {
    int peer;
    Descriptor socket;
    std::string failure;
  };

  // `contacts` are by rank.
  Switchboard(int rank, Descriptor listener, std::vector<Contact> contacts, double timeout_seconds);

  // Leads to one outcome for the peer, however often it is called.
  void call(int peer);
  // From now on the peer is neither called nor let in.
  void forget(int peer);
  void set_timeout(double seconds);
  // Readable while `serve` has work.
  int fd() const { return poller_.fd(); }
  std::vector<CallResult> serve();

 private:
  // A connection that is not proved yet. Its methods throw Hangup when it is of no more use.
  class Line {
   public:
    Line(Poller&, Descriptor socket, int tag);
    ~Line() { release(); }
    // False while the connection is being made.
    bool say(std::string_view bytes);
    // The next `bytes`, once all have come. It never reads further.
    std::optional<std::string> hear(size_t bytes);
    Descriptor release();
    int socket() const { return socket_.get(); }

    int peer = -1;  // once the first token has passed

   private:
    Poller& poller_;
    Descriptor socket_;
    std::string heard_;
  };
  struct Attempt {
    std::optional<Line> line;
    std::string problem = "no answer";
  };
  struct Dialling {
    std::vector<Attempt> attempts;  // by address
    size_t ticks = 0, unanswered_ticks = 0;
  };
  enum class State : uint8_t { idle, wanted, settled };

  void dial(int peer, Dialling&);
  void advance_call(int peer);
  bool advance(int peer, Line&);
  void accept_callers();
  // Returns whether the caller is still to be kept.
  bool examine(Line&);
  void make_room(int peer);
  void settle(int peer, Descriptor socket, std::string failure = "");
  void tick();
  void set_ticking(bool);

  const int rank_;
  const std::vector<Contact> contacts_;
  Poller poller_;
  Descriptor listener_, timer_;
  std::vector<State> states_;  // by rank
  std::map<int, Dialling> calls_;
  std::list<Line> callers_;  // the oldest first
  std::vector<CallResult> outcomes_;
  size_t patience_ticks_ = 0;
  bool ticking_ = false, listening_ = true;
};

}  // namespace rdma
