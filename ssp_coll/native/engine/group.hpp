// Some ranks of a job, with names and a control plane of their own. The whole job is group 0.
// Ranks are numbered within the group, in all that it and its channels say, unless called job
// ranks.
#pragma once

#include <memory>

#include "ssp_coll/native/engine/control_plane.hpp"

namespace ssp {

class Channel;
class Engine;

class Group final : public std::enable_shared_from_this<Group>, public ControlPlane::Listener {
 public:
  // `members` are job ranks, this one among them. `id` is equal on all of them.
  Group(Engine&, uint64_t id, std::vector<int> members);

  // These need no lock.
  Engine& engine() const { return engine_; }
  uint64_t id() const { return id_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  // Both give -1 for no rank.
  int job_rank(int rank) const { return rank < 0 ? -1 : members_.at(rank); }
  int rank_of(int job_rank) const { return ranks_[job_rank]; }

  // As their namesakes in rdma::Fabric.
  const char* transport(int peer) const { return fabric_.transport(job_rank(peer)); }
  rdma::Link& link(int peer) { return fabric_.link(job_rank(peer)); }
  std::shared_ptr<rdma::Region> allocate(size_t bytes, size_t committed, std::vector<int> peers);
  std::shared_ptr<rdma::Region> enroll_device(std::shared_ptr<std::byte> memory, size_t bytes,
                                              int dmabuf_fd) {
    return fabric_.enroll_device(std::move(memory), bytes, dmabuf_fd);
  }

  ControlPlane& control() { return control_; }
  void open(const std::shared_ptr<Channel>&);
  void release(Channel&);
  // This rank has ended cleanly.
  void end();

  // From here on, for the engine alone.
  const std::map<std::string, std::shared_ptr<Channel>>& channels() const { return by_key_; }
  void forget(Channel&);
  void close();
  bool is_over() const { return by_key_.empty() && control_.all_ended(); }

 private:
  void send(int peer, std::string_view message) override;
  void on_handshake(const std::string& key) override;
  void on_ended(int rank) override;
  void share_offers(int peer) override;
  std::map<std::string, Position> positions() const override;

  Engine& engine_;
  rdma::Fabric& fabric_;
  const uint64_t id_;
  const std::vector<int> members_;
  const std::vector<int> ranks_;  // by job rank
  const int rank_;
  ControlPlane control_;
  std::map<std::string, std::shared_ptr<Channel>> by_key_;
  std::set<Channel*> unshared_;  // may not run yet, and some peer lacks their offer
};

inline bool is_on(const Group& group, int peer, std::string_view transport) {
  return group.transport(peer) == transport;
}

}  // namespace ssp
