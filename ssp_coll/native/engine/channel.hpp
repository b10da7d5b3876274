// One name on one rank: its handshake, its memory, its paths to neighbours and its release.
// Subclasses say what moves. Every method runs under the engine's lock, but a constructor does not:
// it can take seconds to allocate, and may use only what the fabric offers without its lock.
#pragma once

#include <memory>

#include "rdma/native/fifo.hpp"
#include "ssp_coll/native/engine/group.hpp"
#include "ssp_coll/native/engine/stats.hpp"

namespace ssp {

enum class NoticeKind : uint8_t {
  data,
  credit,   // not held back by injected latency
  path,     // how the sender will read the receiver's GPU memory
  stopped,  // the sender will neither read nor write this channel's memory again
};

// Starts every notice. Channel fills in `channel`.
struct NoticeHeader {
  uint32_t channel = 0;
  NoticeKind kind = NoticeKind::data;
  uint8_t flags = 0;  // the subclass's own
  uint16_t spare = 0;
};

struct Identity {
  std::string key;    // equal on all ranks, and never used twice in a job
  std::string label;  // for people
  std::string signature;
  std::string context;
};

// Bytes of this rank's region on their way to a neighbour. One that shares memory reads them at
// `source`; any other gets a copy at `target` in its own region.
struct Payload {
  size_t source = 0;
  size_t target = 0;
  size_t bytes = 0;
};

class Channel {
 public:
  enum class State { connecting, mismatched, running, stopping, closed };

  Channel(Group&, Identity);
  virtual ~Channel() = default;
  Channel(const Channel&) = delete;

  const Identity& identity() const { return identity_; }
  Group& group() const { return *group_; }
  uint32_t id() const { return id_; }
  State state() const { return state_; }
  bool running() const { return state_ == State::running; }
  bool ended() const { return ended_; }
  const std::shared_ptr<rdma::Region>& region() const { return region_; }
  const Stats& stats() const { return stats_; }
  // Rises whenever anything arrives or is worked on.
  uint64_t events() const { return events_; }

  // Whether the caller's operation is over.
  virtual bool finished() const = 0;
  // Adds time that a caller spent waiting for that operation.
  virtual void count_blocked(Nanos) = 0;
  // How far this rank has come, and how far every rank must come for the unfinished operation.
  virtual Position position() const = 0;
  virtual std::optional<Position> need() const = 0;
  // The neighbours whose data that operation lacks.
  virtual std::set<int> awaited_neighbours() const = 0;
  // The clock that every rank is known to have reached, going by the data that has arrived.
  virtual uint64_t least_clock_heard() const = 0;
  std::string describe();

  // From here on, for the engine and the group alone.
  void attach(uint32_t id);
  void send_first_offers();
  // Sends the offer to the peer, or with -1 to every peer, that does not have it.
  void share_offer(int peer);
  void review_handshake();
  void receive(int peer, std::string_view notice);
  // This rank makes no more calls on the name, but forwards and serves until all are done with it.
  void end();
  // A bounded turn. Returns whether another would find work at once.
  bool take_turn();
  bool has_parcels() const { return parcels_ > 0; }
  bool can_send_parcels() const;
  // See Engine::watch_gpu. Returns whether the GPU still has work that the channel waits for.
  virtual bool poll_gpu() { return false; }
  // Nothing of a neighbour's will be read again, so it may be freed.
  virtual void let_go_of_peers() {}
  virtual void close();
  bool scheduled = false;

 protected:
  virtual void on_notice(int peer, std::string_view notice) = 0;
  virtual void on_running() = 0;
  virtual void on_end() = 0;
  virtual bool advance() = 0;
  // Whether even a notice that is not urgent must wake this rank.
  virtual bool attentive() const = 0;
  // Whether peers should mark their data as urgent.
  virtual bool forwards() const { return false; }
  // Offer::memory.
  virtual std::string memory_terms() const { return {}; }

  // Called once by the subclass's constructor. `inboxes` has the offset, in the new region, of the
  // mailboxes of each neighbour that does not share memory. Neighbours on verbs use `on_gpu`
  // instead, if it is given.
  void allocate(size_t bytes, size_t committed, const std::set<int>& neighbours,
                const std::map<int, size_t>& inboxes,
                const std::shared_ptr<rdma::Region>& on_gpu = nullptr);
  bool shares_memory(int peer) const { return neighbours_[peer]->view_in_place; }
  const Address& address(int peer) const { return neighbours_[peer]->address; }
  // Where a neighbour's payload can be read, given the offset that `arrival_offset` gave it.
  const std::byte* payload(int peer, size_t offset, size_t bytes) const;
  size_t arrival_offset(int peer, const Payload& sent) const {
    return shares_memory(peer) ? sent.source : sent.target;
  }

  void prepare_to_send(int peer) { neighbours_[peer]->link->prepare_to_notify(); }
  // The neighbour sees `notice`, which starts with a NoticeHeader, once it can read the payload.
  // Sends to one neighbour keep their order.
  template <class Notice>
  void send(int peer, Notice&& notice, bool urgent, const Payload& payload = {}) {
    static_assert(sizeof notice <= rdma::kMaxNoticeBytes &&
                  offsetof(std::decay_t<Notice>, header) == 0);
    notice.header.channel = address(peer).channel;
    send_bytes(peer, bytes_of(notice), urgent, payload);
  }

  Engine& engine_;
  const std::shared_ptr<Group> group_;
  const int rank_;
  const int size_;
  int last_to_open_ = -1;
  Stats stats_;

 private:
  struct Parcel {
    Payload payload;
    char notice[rdma::kMaxNoticeBytes];
    size_t notice_bytes;
    bool urgent;
  };
  struct Neighbour {
    rdma::Link* link;
    std::shared_ptr<rdma::Region> region;  // ours, as this neighbour sees it
    bool view_in_place;
    size_t inbox;
    Address address;
    std::shared_ptr<const std::byte> view;
    rdma::Fifo<Parcel> parcels;  // held back so that a huge array cannot clog the link
  };

  void send_bytes(int peer, std::string_view notice, bool urgent, const Payload&);
  void send_parcels(Neighbour&);
  void send_offer(int peer, int last_to_open = -1);
  void vouch(const Handshake&);
  // The peers whose offers must come before the name runs.
  std::set<int> awaited_offers(const Handshake&) const;
  void connect(const Handshake&);
  void stop();
  void set_attentive(bool);

  const Identity identity_;
  uint32_t id_ = 0;
  State state_ = State::connecting;
  std::shared_ptr<rdma::Region> region_;
  std::vector<std::unique_ptr<Neighbour>> neighbours_;  // by rank
  std::vector<int> neighbour_ranks_;
  std::vector<bool> offered_;         // by rank
  std::array<bool, 2> vouched_ = {};  // by family of the overlay
  uint64_t opened_at_ = 0;            // on the scale of ControlPlane::news
  size_t parcels_ = 0;
  size_t stopped_neighbours_ = 0;
  uint64_t events_ = 0;
  bool ended_ = false;
  bool attentive_ = false;
};

}  // namespace ssp
