#include "ssp_coll/native/engine/engine.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ssp_coll/native/cuda/api.hpp"

namespace ssp {
namespace {

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Engine::Engine(std::shared_ptr<rdma::Fabric> fabric, Nanos latency, bool traced)
    : fabric_(std::move(fabric)),
      whole_job_(std::make_shared<Group>(*this, 0, all_ranks(fabric_->size()))),
      control_(whole_job_->control()),
      latency_(latency),
      trace_(traced ? std::make_unique<Trace>() : nullptr),
      groups_{{0, whole_job_}} {}

// Most work runs with no caller to throw to, so an exception becomes the job's failure.
template <class Work>
void Engine::guarded(int peer, Work&& work) {
  try {
    work();
  } catch (const cuda::Error& error) {
    control_.fail({Failure::Kind::gpu, fabric_->rank(), fabric_->rank(), error.what()});
  } catch (const rdma::TransportError& error) {
    on_fault(peer, error.what());
  } catch (const rdma::ResourceError& error) {
    control_.fail({Failure::Kind::resource, fabric_->rank(), fabric_->rank(), error.what()});
  } catch (const std::bad_alloc&) {
    control_.fail({Failure::Kind::resource, fabric_->rank(), fabric_->rank(), "out of memory"});
  } catch (const std::exception& error) {
    control_.fail({Failure::Kind::internal, fabric_->rank(), fabric_->rank(), error.what()});
  }
}

std::shared_ptr<Group> Engine::add_group(uint64_t id, std::vector<int> members) {
  const auto group = std::make_shared<Group>(*this, id, std::move(members));
  if (closed_) return group;
  groups_.emplace(id, group);
  if (const auto early = early_messages_.extract(id)) {
    for (const auto& [peer, message] : early.mapped()) {
      guarded(peer, [&, &peer = peer, &message = message] { pass_to(*group, peer, message); });
    }
  }
  for (int ended : control_.ended()) {
    if (const int rank = group->rank_of(ended); rank >= 0) group->control().note_end(rank);
  }
  return group;
}

void Engine::enlist(Channel& channel) {
  channel.attach(++channel_ids_);
  by_id_.emplace(channel.id(), &channel);
  if (trace_) trace_->name_channel(channel.id(), channel.identity().label);
}

void Engine::review(Channel& channel) {
  if (!leaving_) guarded(-1, [&] { channel.review_handshake(); });
}

void Engine::on_ended(Group& group, int rank) {
  if (&group != whole_job_.get()) {
    if (group.is_over()) groups_.erase(group.id());
    return;
  }
  // The rank says nothing to a group that it never added.
  for (const auto& [id, other] : std::map(groups_)) {
    const int there = other->rank_of(rank);
    if (there >= 0 && there != other->rank()) other->control().note_end(there);
  }
}

void Engine::say_goodbye() {
  leaving_ = true;
  for (auto& [id, channel] : by_id_) channel->let_go_of_peers();
  control_.announce_goodbye();
}

void Engine::close() {
  if (closed_) return;
  closed_ = true;
  fabric_->close();
  for (auto& [id, group] : std::exchange(groups_, {})) group->close();
  ready_.clear();
  backlogged_.clear();
  on_gpu_.clear();
  by_id_.clear();
  if (discarding_.valid()) discarding_.get();
}

void Engine::discard(std::shared_ptr<void> garbage) {
  discarding_ = std::async(std::launch::async, [earlier = std::move(discarding_),
                                                garbage = std::move(garbage)]() mutable {
    if (earlier.valid()) earlier.get();
    garbage.reset();
  });
}

void Engine::retire(Channel& channel) {
  backlogged_.erase(std::remove(backlogged_.begin(), backlogged_.end(), &channel),
                    backlogged_.end());
  on_gpu_.erase(std::remove(on_gpu_.begin(), on_gpu_.end(), &channel), on_gpu_.end());
  by_id_.erase(channel.id());
  const std::shared_ptr<Group> group = channel.group().shared_from_this();
  group->forget(channel);
  if (group != whole_job_ && group->is_over()) groups_.erase(group->id());
}

void Engine::give_turns() {
  turn_order_.clear();
  turn_order_.swap(ready_);
  for (Channel* channel : turn_order_) {
    // Still marked as scheduled, so that it cannot be listed again and then retired.
    const bool more = channel->take_turn();
    channel->scheduled = false;
    if (more) schedule(*channel);
    if (channel->has_parcels() &&
        std::find(backlogged_.begin(), backlogged_.end(), channel) == backlogged_.end()) {
      backlogged_.push_back(channel);
    }
    if (channel->state() == Channel::State::closed) retire(*channel);
  }
}

bool Engine::poll() {
  bool moved = fabric_->poll(*this);
  if (!moved) ++empty_polls_;
  for (; !delayed_.empty() && delayed_.front().due <= now(); delayed_.pop_front()) {
    dispatch(delayed_.front().peer, delayed_.front().notice);
    moved = true;
  }
  return moved;
}

void Engine::watch_gpu(Channel& channel) {
  if (std::find(on_gpu_.begin(), on_gpu_.end(), &channel) == on_gpu_.end()) {
    on_gpu_.push_back(&channel);
  }
}

void Engine::poll_gpus() {
  for (Channel* channel : std::exchange(on_gpu_, {})) {
    if (channel->poll_gpu()) watch_gpu(*channel);
  }
}

bool Engine::progress() {
  if (closed_) return false;
  bool moved = false;
  guarded(-1, [&] {
    if (watches_gpu()) poll_gpus();
    moved = has_ready_work();
    if (moved) give_turns();
    fabric_->flush();
    // The turns may have finished a call, whose caller should not pay for a poll.
    if (!moved || !ready_.empty() || !backlogged_.empty()) moved |= poll();
    for (auto next = backlogged_.begin(); next != backlogged_.end();) {
      if ((*next)->can_send_parcels()) schedule(**next);
      next = (*next)->has_parcels() ? std::next(next) : backlogged_.erase(next);
    }
  });
  return moved || has_ready_work();
}

void Engine::catch_up() {
  // Bounded, in case peers send as fast as this reads.
  constexpr int kMaxPolls = 256;
  guarded(-1, [&] {
    for (int polls = 0; polls < kMaxPolls && poll();) ++polls;
  });
}

unsigned Engine::poll_until_news(unsigned polls) {
  guarded(-1, [&] {
    while (--polls > 0 && !poll()) continue;
  });
  return polls;
}

void Engine::serve_events() {
  if (closed_) return;
  guarded(-1, [&] {
    fabric_->poll_events(*this);
    fabric_->flush();
  });
}

void Engine::flush() {
  guarded(-1, [&] { fabric_->flush(); });
}

void Engine::dispatch(int peer, std::string_view notice) {
  if (halted()) return;
  guarded(peer, [&] {
    auto found = by_id_.find(Decoder(notice).get<NoticeHeader>().channel);
    if (found == by_id_.end()) return;
    Channel& channel = *found->second;
    channel.receive(channel.group().rank_of(peer), notice);
  });
}

void Engine::on_notice(int peer, std::string_view notice) {
  if (injects_latency() && notice.size() >= sizeof(NoticeHeader) &&
      Decoder(notice).get<NoticeHeader>().kind == NoticeKind::data) {
    delayed_.push_back({now() + latency_, peer, std::string(notice)});
  } else {
    dispatch(peer, notice);
  }
}

void Engine::on_control(int peer, std::string_view message) {
  guarded(peer, [&] {
    const auto id = Decoder(message).get<uint64_t>();
    message.remove_prefix(sizeof id);
    if (const auto found = groups_.find(id); found != groups_.end()) {
      const std::shared_ptr<Group> kept = found->second;  // The message may be its last.
      pass_to(*kept, peer, message);
    } else {
      early_messages_[id].emplace_back(peer, message);
    }
  });
}

void Engine::pass_to(Group& group, int job_rank, std::string_view message) {
  const int peer = group.rank_of(job_rank);
  if (peer < 0) throw rdma::TransportError("a control message came from outside its group");
  group.control().on_message(peer, message);
}

void Engine::on_disconnect(int peer, const std::string& reason) {
  control_.on_disconnect(peer, reason);
}

void Engine::on_fault(int peer, const std::string& reason) {
  const int rank = fabric_->rank();
  control_.fail({Failure::Kind::transport, peer < 0 ? rank : peer, rank, reason});
}

std::map<std::string, Position> Engine::positions() const {
  std::map<std::string, Position> positions;
  constexpr Position kEnded{kForever, kForever};
  for (const auto& [id, group] : groups_) {
    if (group->control().ended().count(group->rank())) positions["@" + std::to_string(id)] = kEnded;
    for (const auto& [key, channel] : group->channels()) {
      positions[key] = channel->ended() ? kEnded : channel->position();
    }
  }
  return positions;
}

std::string Engine::describe() {
  std::string text = "ssp-coll: state of rank " + std::to_string(fabric_->rank()) + " of " +
                     std::to_string(fabric_->size()) + "\n";
  for (const auto& [id, group] : groups_) {
    for (auto& [key, channel] : group->channels()) text += "  " + channel->describe() + "\n";
  }
  return by_id_.empty() ? text + "  no collective is open\n" : text;
}

}  // namespace ssp
