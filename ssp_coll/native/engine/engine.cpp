#include "ssp_coll/native/engine/engine.hpp"

#include <algorithm>
#include <utility>

#include "ssp_coll/native/cuda/api.hpp"

namespace ssp {

Engine::Engine(std::shared_ptr<rdma::Fabric> fabric, Nanos latency, bool traced)
    : fabric_(std::move(fabric)),
      control_(*fabric_, *this),
      latency_(latency),
      trace_(traced ? std::make_unique<Trace>() : nullptr) {}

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

void Engine::open(const std::shared_ptr<Channel>& channel) {
  channel->attach(++channel_ids_);
  control_.note_opened(channel->identity().key);
  by_key_.emplace(channel->identity().key, channel);
  by_id_.emplace(channel->id(), channel.get());
  if (trace_) trace_->name_channel(channel->id(), channel->identity().label);
  unshared_.insert(channel.get());
  channel->send_first_offers();
  if (control_.ended().count(fabric_->rank())) channel->end();
  on_handshake(channel->identity().key);
}

void Engine::release(Channel& channel) {
  if (halted() || channel.ended()) return;
  channel.end();
  control_.announce_release(channel.identity().key);
  on_handshake(channel.identity().key);
}

void Engine::end() {
  if (halted()) return;
  for (auto& [key, channel] : by_key_) channel->end();
  std::vector<std::string> running;
  for (auto& [key, channel] : by_key_) {
    if (channel->running()) running.push_back(key);
  }
  control_.announce_end(running);
  on_peer_ended();
}

void Engine::say_goodbye() {
  leaving_ = true;
  for (auto& [key, channel] : by_key_) channel->let_go_of_peers();
  control_.announce_goodbye();
}

void Engine::close() {
  if (closed_) return;
  closed_ = true;
  fabric_->close();
  for (auto& [key, channel] : by_key_) channel->close();
  ready_.clear();
  backlogged_.clear();
  unshared_.clear();
  on_gpu_.clear();
  by_id_.clear();
  by_key_.clear();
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
  const std::string key = channel.identity().key;
  backlogged_.erase(std::remove(backlogged_.begin(), backlogged_.end(), &channel),
                    backlogged_.end());
  unshared_.erase(&channel);
  on_gpu_.erase(std::remove(on_gpu_.begin(), on_gpu_.end(), &channel), on_gpu_.end());
  by_id_.erase(channel.id());
  control_.forget(key);
  by_key_.erase(key);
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
    if (found != by_id_.end()) found->second->receive(peer, notice);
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
  guarded(peer, [&] { control_.on_message(peer, message); });
}

void Engine::on_disconnect(int peer, const std::string& reason) {
  control_.on_disconnect(peer, reason);
}

void Engine::on_fault(int peer, const std::string& reason) {
  const int rank = fabric_->rank();
  control_.fail({Failure::Kind::transport, peer < 0 ? rank : peer, rank, reason});
}

void Engine::on_handshake(const std::string& key) {
  auto found = by_key_.find(key);
  if (found != by_key_.end() && !leaving_) guarded(-1, [&] { found->second->review_handshake(); });
}

void Engine::on_peer_ended() {
  if (leaving_) return;
  for (auto& entry : by_key_) guarded(-1, [&] { entry.second->review_handshake(); });
}

void Engine::share_offers(int peer) {
  for (auto next = unshared_.begin(); next != unshared_.end();) {
    const bool needed = (*next)->state() == Channel::State::connecting;
    if (needed) (*next)->share_offer(peer);
    next = needed && peer >= 0 ? std::next(next) : unshared_.erase(next);
  }
}

std::map<std::string, Position> Engine::positions() const {
  std::map<std::string, Position> positions;
  for (const auto& [key, channel] : by_key_) {
    positions[key] = channel->ended() ? Position{kForever, kForever} : channel->position();
  }
  return positions;
}

std::string Engine::describe() {
  std::string text = "ssp-coll: state of rank " + std::to_string(fabric_->rank()) + " of " +
                     std::to_string(fabric_->size()) + "\n";
  for (auto& [key, channel] : by_key_) text += "  " + channel->describe() + "\n";
  return by_key_.empty() ? text + "  no collective is open\n" : text;
}

}  // namespace ssp
