#include "ssp_coll/native/engine/group.hpp"

#include <utility>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {
namespace {

std::vector<int> invert(const std::vector<int>& members, int job_size) {
  std::vector<int> ranks(job_size, -1);
  for (size_t rank = 0; rank < members.size(); ++rank) ranks.at(members[rank]) = rank;
  return ranks;
}

}  // namespace

Group::Group(Engine& engine, uint64_t id, std::vector<int> members)
    : engine_(engine),
      fabric_(engine.fabric()),
      id_(id),
      members_(std::move(members)),
      ranks_(invert(members_, fabric_.size())),
      rank_(ranks_[fabric_.rank()]),
      control_(rank_, size(), *this, engine.news()) {}

std::shared_ptr<rdma::Region> Group::allocate(size_t bytes, size_t committed,
                                              std::vector<int> peers) {
  for (int& peer : peers) peer = job_rank(peer);
  return fabric_.allocate_pooled(bytes, committed, peers);
}

void Group::open(const std::shared_ptr<Channel>& channel) {
  engine_.enlist(*channel);
  control_.note_opened(channel->identity().key);
  by_key_.emplace(channel->identity().key, channel);
  unshared_.insert(channel.get());
  channel->send_first_offers();
  if (control_.ended().count(rank_)) channel->end();
  on_handshake(channel->identity().key);
}

void Group::release(Channel& channel) {
  if (engine_.halted() || channel.ended()) return;
  channel.end();
  control_.announce_release(channel.identity().key);
  on_handshake(channel.identity().key);
}

void Group::end() {
  if (engine_.halted()) return;
  std::vector<std::string> running;
  for (auto& [key, channel] : by_key_) {
    channel->end();
    if (channel->running()) running.push_back(key);
  }
  control_.announce_end(running);
  on_ended(rank_);
}

void Group::forget(Channel& channel) {
  const std::string key = channel.identity().key;
  unshared_.erase(&channel);
  control_.forget(key);
  by_key_.erase(key);
}

void Group::close() {
  unshared_.clear();
  for (auto& [key, channel] : std::exchange(by_key_, {})) channel->close();
}

void Group::send(int peer, std::string_view message) {
  const std::string tagged = std::string(bytes_of(id_)).append(message);
  if (peer >= 0) return fabric_.send_control(job_rank(peer), tagged);
  if (size() == fabric_.size()) return fabric_.send_control_to_all(tagged);
  for (int member : members_) {
    if (member != fabric_.rank()) fabric_.send_control(member, tagged);
  }
}

void Group::on_handshake(const std::string& key) {
  if (auto found = by_key_.find(key); found != by_key_.end()) engine_.review(*found->second);
}

void Group::on_ended(int rank) {
  for (auto& entry : by_key_) engine_.review(*entry.second);
  engine_.on_ended(*this, rank);
}

void Group::share_offers(int peer) {
  for (auto next = unshared_.begin(); next != unshared_.end();) {
    const bool needed = (*next)->state() == Channel::State::connecting;
    if (needed) (*next)->share_offer(peer);
    next = needed && peer >= 0 ? std::next(next) : unshared_.erase(next);
  }
}

std::map<std::string, Position> Group::positions() const { return engine_.positions(); }

}  // namespace ssp
