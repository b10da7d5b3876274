// What this rank knows of its peers in one group, kept current by control messages. Failures,
// goodbyes and queries concern the whole job, and so pass only through group 0's.
#pragma once

#include <array>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "rdma/native/overlay.hpp"
#include "ssp_coll/native/engine/codec.hpp"

namespace ssp {

// The clock of a rank inside a flush, and the round of one that has ended: nobody waits for it.
inline constexpr uint64_t kForever = std::numeric_limits<uint64_t>::max();

// How far a rank has come on one name. A flush ends a round.
struct Position {
  uint64_t round = 0;
  uint64_t clock = 0;
};

// Where one peer reaches a channel of this rank.
struct Address {
  rdma::RegionKey region;
  uint64_t inbox = 0;  // offset of the mailboxes that this peer writes
  uint32_t channel = 0;
  uint16_t on_gpu = 0;
  uint16_t forwards = 0;  // whether arrivals must wake the rank, because others wait behind it
};

// A peer's half of a name's first-use handshake. It goes at once to the neighbours in the plan, and
// to a family of the overlay when it can vouch for the ranks behind it. Other peers get it only if
// they may need it before the name runs.
struct Offer {
  std::string signature;  // must be equal on all ranks
  std::string context;    // only for Python
  std::string memory;     // how to reach the rank's GPU memory; empty for host memory
  Address address;
  // In an offer that vouches, the last to open the name of the ranks behind it; otherwise -1.
  int last_to_open = -1;
  uint64_t arrival = 0;  // see ControlPlane::news
};

// What a peer has done about one round of a name. See docs/protocol.md.
struct Answer {
  enum class Kind : uint8_t { none, release, flush, flush_all };
  Kind kind = Kind::none;
  uint64_t round = 0;
  uint64_t arrival = 0;
};

// What the peers have said about one name.
struct Handshake {
  std::map<int, Offer> offers;
  std::map<int, uint64_t> released;              // with the arrival
  std::map<int, std::array<Answer, 2>> flushes;  // by the round's parity: a peer can be one ahead
  std::map<uint64_t, int> vouchers;              // by the arrival of their vouching offer
  bool opened_here = false;
  bool runs_elsewhere = false;  // on a rank that has ended, so all have opened it
};

using Rounds = std::vector<std::pair<std::string, uint64_t>>;  // keys, each with a round

// A peer's answer to `ControlPlane::query`.
struct Report {
  uint64_t query = 0;
  std::string note;
  std::map<std::string, Position> positions;
};

struct Failure {
  enum class Kind : uint8_t { lost, transport, resource, internal, gpu };
  Kind kind;
  int rank;
  int witness;  // the rank that saw it first
  std::string reason;
};

class ControlPlane {
 public:
  class Listener {
   public:
    // With -1, to every peer.
    virtual void send(int peer, std::string_view message) = 0;
    virtual void on_handshake(const std::string& key) = 0;
    virtual void on_ended(int rank) = 0;
    // Sends the offers that the peer, or with -1 any peer, has not been sent and may need.
    virtual void share_offers(int peer) = 0;
    virtual std::map<std::string, Position> positions() const = 0;

   protected:
    ~Listener() = default;
  };

  // `news` is one counter for all groups, since a thread may wait in several.
  ControlPlane(int rank, int size, Listener&, uint64_t& news);

  void send_offer(int peer, const std::string& key, const Offer&, bool again);
  void announce_release(const std::string& key);
  void announce_flushes(Answer::Kind, const Rounds&);
  // `running` are the keys of the names that all ranks have opened.
  void announce_end(const std::vector<std::string>& running);
  // While a rank is curious, its peers send it the offer of every name that does not run yet.
  void count_curious(int change);
  // Asks every peer to confirm that it has read all that this rank has sent so far.
  void fence();
  void announce_goodbye();
  // Keeps the first failure and tells every peer, so that all of them name the same cause.
  void fail(const Failure&);
  // Sets this rank's entry under `topic` on every peer. An empty value removes it.
  void post(const std::string& topic, const std::string& value);
  // Asks every peer for a Report, and returns the number that the answers will carry.
  uint64_t query();
  // What this rank's reports say about its blocked threads.
  void set_note(std::string note) { note_ = std::move(note); }

  void on_message(int peer, std::string_view message);
  void note_end(int peer);
  void on_disconnect(int peer, const std::string& reason);

  void note_opened(const std::string& key);
  const Handshake& handshake(const std::string& key) const;
  // The keys that peers have offered and this rank has not.
  const std::set<std::string>& unopened() const { return unopened_; }
  Answer answer(const std::string& key, uint64_t round, int peer) const;
  void forget(const std::string& key) { handshakes_.erase(key); }
  const rdma::Overlay& overlay() const { return overlay_; }
  const std::set<int>& curious_peers() const { return curious_peers_; }
  // The peers that have not confirmed the last fence.
  std::set<int> unfenced() const;
  // How many queries this rank has answered for lower ranks.
  uint64_t queries_from_below() const { return queries_from_below_; }
  using Posts = std::map<int, std::pair<std::string, uint64_t>>;  // each value, and its arrival
  Posts posts(const std::string& topic) const;
  const std::map<int, Report>& reports() const { return reports_; }
  const std::optional<Failure>& failure() const { return failure_; }
  const std::set<int>& ended() const { return ended_; }
  bool all_ended() const { return ended_.size() == static_cast<size_t>(size_); }
  bool all_peers_left() const { return left_.size() + 1 == static_cast<size_t>(size_); }
  // A peer that has only been disconnected may still hold this rank's memory.
  bool said_goodbye(int peer) const { return goodbyes_.count(peer); }
  // Rises with everything that a waiting Python thread may have to act on. Its value at the
  // arrival of a message orders that message among its sender's.
  uint64_t news() const { return news_; }

 private:
  enum class Kind : uint8_t {
    offer,
    release,
    flushes,
    end,
    goodbye,
    failure,
    post,
    curious,
    fence,
    fenced,
    query,
    report
  };

  void tell(int peer, const Encoder&);
  void tell_all(const Encoder&);
  // For a message whose place among this rank's offers means something.
  void announce(const Encoder&);
  void read_offer(int peer, Decoder&);
  void read_end(int peer, Decoder&);
  void send_report(int peer, uint64_t query);
  void read_flushes(int peer, Decoder&);
  void read_post(int peer, Decoder&);
  void read_report(int peer, Decoder&);
  void read_failure(int peer, Decoder&);

  const int rank_;
  const int size_;
  Listener& listener_;
  const rdma::Overlay overlay_;
  std::map<std::string, Handshake> handshakes_;
  std::set<std::string> unopened_;
  std::map<std::string, Posts> posts_;
  std::map<int, Report> reports_;
  std::optional<Failure> failure_;
  std::set<int> ended_;
  std::set<int> left_;
  std::set<int> goodbyes_;
  std::set<int> curious_peers_;
  int curious_threads_ = 0;
  std::vector<uint64_t> fenced_;  // by rank, the last fence that it has confirmed
  uint64_t fences_ = 0;
  uint64_t queries_from_below_ = 0;
  std::string note_;
  uint64_t queries_ = 0;
  uint64_t& news_;
};

}  // namespace ssp
