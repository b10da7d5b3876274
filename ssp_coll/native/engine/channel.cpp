#include "ssp_coll/native/engine/channel.hpp"

#include <algorithm>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {
namespace {

constexpr size_t kMaxWriteBytes = 512 << 10;
constexpr size_t kMaxBacklogBytes = 1 << 20;
// Payloads this small pass a backlog's limit, so a small collective never queues behind a huge one.
constexpr size_t kExpressBytes = 16 << 10;
constexpr size_t kSlowToFreeBytes = 64 << 20;

struct StoppedNotice {
  NoticeHeader header{0, NoticeKind::stopped};
};

std::string list_ranks(const Group& group, const std::set<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (int rank : ranks)
    text += (rank == *ranks.begin() ? " " : ", ") + std::to_string(group.job_rank(rank));
  return text;
}

}  // namespace

Channel::Channel(Group& group, Identity identity)
    : engine_(group.engine()),
      group_(group.shared_from_this()),
      rank_(group.rank()),
      size_(group.size()),
      identity_(std::move(identity)),
      neighbours_(size_),
      offered_(size_) {}

void Channel::allocate(size_t bytes, size_t committed, const std::set<int>& neighbours,
                       const std::map<int, size_t>& inboxes,
                       const std::shared_ptr<rdma::Region>& on_gpu) {
  neighbour_ranks_.assign(neighbours.begin(), neighbours.end());
  std::vector<int> users;
  for (int peer : neighbours) {
    const bool direct = on_gpu && is_on(*group_, peer, "verbs");
    if (!direct) users.push_back(peer);
    auto inbox = inboxes.find(peer);
    neighbours_.at(peer).reset(new Neighbour{nullptr,
                                             direct ? on_gpu : nullptr,
                                             is_on(*group_, peer, "shm"),
                                             inbox == inboxes.end() ? 0 : inbox->second,
                                             {},
                                             {},
                                             {}});
  }
  region_ = group_->allocate(bytes, committed, users);
  for (int peer : users) neighbours_[peer]->region = region_;
}

void Channel::attach(uint32_t id) {
  id_ = id;
  opened_at_ = group_->control().news();
  for (int peer : neighbour_ranks_) neighbours_[peer]->link = &group_->link(peer);
}

void Channel::send_offer(int peer, int last_to_open) {
  Offer offer{identity_.signature, identity_.context, {}, {}, last_to_open};
  if (const auto& neighbour = neighbours_[peer]) {
    offer.memory = memory_terms();
    offer.address = {neighbour->region->key(), neighbour->inbox, id_, !offer.memory.empty(),
                     forwards()};
  }
  group_->control().send_offer(peer, identity_.key, offer, offered_[peer]);
  offered_[peer] = true;
}

void Channel::share_offer(int peer) {
  for (int to = std::max(peer, 0); to < (peer < 0 ? size_ : peer + 1); ++to) {
    if (to != rank_ && !offered_[to]) send_offer(to);
  }
}

void Channel::send_first_offers() {
  const ControlPlane& control = group_->control();
  vouch(control.handshake(identity_.key));
  for (int peer : neighbour_ranks_) share_offer(peer);
  for (int peer : control.curious_peers()) share_offer(peer);
}

// Tells one family that all the ranks which it reaches through this one have opened the name.
void Channel::vouch(const Handshake& handshake) {
  const auto& families = group_->control().overlay().families;
  for (size_t family = 0; family < families.size(); ++family) {
    if (vouched_[family]) continue;
    const std::vector<int>& behind = families[1 - family];
    size_t heard = 0;
    int last = rank_;
    for (const auto& [arrival, peer] : handshake.vouchers) {
      const Offer& offer = handshake.offers.at(peer);
      if (!std::binary_search(behind.begin(), behind.end(), peer) ||
          offer.signature != identity_.signature)
        continue;
      ++heard;
      if (arrival >= opened_at_) last = offer.last_to_open;
    }
    if (heard < behind.size()) continue;
    vouched_[family] = true;
    for (int peer : families[family]) send_offer(peer, last);
  }
}

std::set<int> Channel::awaited_offers(const Handshake& handshake) const {
  std::set<int> missing;
  for (int peer : neighbour_ranks_) {
    if (!handshake.offers.count(peer)) missing.insert(peer);
  }
  for (const auto& family : group_->control().overlay().families) {
    for (int peer : family) {
      const auto offer = handshake.offers.find(peer);
      if (offer == handshake.offers.end() || offer->second.last_to_open < 0) missing.insert(peer);
    }
  }
  return missing;
}

void Channel::review_handshake() {
  ControlPlane& control = group_->control();
  const Handshake& handshake = control.handshake(identity_.key);
  if (state_ == State::connecting) {
    auto differs = [&](const auto& entry) { return entry.second.signature != identity_.signature; };
    if (std::any_of(handshake.offers.begin(), handshake.offers.end(), differs)) {
      state_ = State::mismatched;
      share_offer(-1);  // Every rank then hears of both signatures.
    } else {
      vouch(handshake);
      if (awaited_offers(handshake).empty()) connect(handshake);
    }
  }
  // When the whole job has ended, the goodbyes stop every channel.
  if (!ended_ || state_ >= State::stopping || engine_.control().all_ended()) return;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && !handshake.released.count(peer) && !control.ended().count(peer)) return;
  }
  // A release can overtake the last voucher, and the name may already run on a neighbour.
  bool all_opened = true;
  for (int peer = 0; peer < size_; ++peer) {
    all_opened &= peer == rank_ || handshake.offers.count(peer) || handshake.released.count(peer);
  }
  if (state_ == State::connecting && (all_opened || handshake.runs_elsewhere)) connect(handshake);
  stop();
}

void Channel::connect(const Handshake& handshake) {
  if (const auto last = handshake.vouchers.rbegin();
      last != handshake.vouchers.rend() && last->first >= opened_at_) {
    last_to_open_ = handshake.offers.at(last->second).last_to_open;
  }
  for (int peer : neighbour_ranks_) {
    Neighbour& neighbour = *neighbours_[peer];
    neighbour.address = handshake.offers.at(peer).address;
    if (neighbour.view_in_place) neighbour.view = neighbour.link->map(neighbour.address.region);
  }
  state_ = State::running;
  on_running();
  engine_.schedule(*this);
}

void Channel::end() {
  if (ended_) return;
  ended_ = true;
  on_end();
  engine_.schedule(*this);
}

// Memory is freed only after each neighbour has said that it is done with it: a write to a
// deregistered region would break the whole queue pair. A channel runs on all ranks or on none.
void Channel::stop() {
  let_go_of_peers();
  if (running()) {
    for (int peer : neighbour_ranks_) {
      neighbours_[peer]->parcels.clear();
      send(peer, StoppedNotice{}, true);
    }
    parcels_ = 0;
  } else {
    stopped_neighbours_ = neighbour_ranks_.size();
  }
  state_ = State::stopping;
  engine_.schedule(*this);
}

void Channel::close() {
  state_ = State::closed;
  set_attentive(false);
  parcels_ = 0;
  neighbour_ranks_.clear();
  for (auto& neighbour : neighbours_) neighbour.reset();
  if (region_ && region_->size() >= kSlowToFreeBytes) engine_.discard(std::move(region_));
  region_.reset();
}

void Channel::receive(int peer, std::string_view notice) {
  if (peer < 0 || !neighbours_[peer])
    throw rdma::TransportError("a notice came from outside the plan");
  ++events_;
  if (Decoder(notice).get<NoticeHeader>().kind == NoticeKind::stopped) {
    ++stopped_neighbours_;
  } else if (state_ != State::stopping) {
    on_notice(peer, notice);
  }
  engine_.schedule(*this);
}

bool Channel::take_turn() {
  if (state_ >= State::stopping) {
    if (stopped_neighbours_ == neighbour_ranks_.size()) close();
    return false;
  }
  ++events_;
  if (has_parcels()) {
    for (int peer : neighbour_ranks_) send_parcels(*neighbours_[peer]);
  }
  const bool more = advance();
  set_attentive(attentive());
  return more;
}

void Channel::set_attentive(bool attentive) {
  engine_.count_attentive(int{attentive} - int{attentive_});
  attentive_ = attentive;
}

const std::byte* Channel::payload(int peer, size_t offset, size_t bytes) const {
  const Neighbour& neighbour = *neighbours_[peer];
  const size_t limit = neighbour.view_in_place ? neighbour.address.region.size : region_->size();
  if (offset > limit || bytes > limit - offset) {
    throw rdma::TransportError("a notice points outside its region");
  }
  return (neighbour.view_in_place ? neighbour.view.get() : region_->data()) + offset;
}

void Channel::send_bytes(int peer, std::string_view notice, bool urgent, const Payload& payload) {
  Neighbour& neighbour = *neighbours_[peer];
  rdma::Link& link = *neighbour.link;
  stats_.bytes_sent += payload.bytes;
  if (neighbour.view_in_place) return link.notify(notice, urgent);

  const bool fits = payload.bytes <= kExpressBytes ||
                    (payload.bytes <= kMaxWriteBytes && link.backlog() < kMaxBacklogBytes);
  if (fits && neighbour.parcels.empty()) {
    if (payload.bytes > 0) {
      link.write(neighbour.region, payload.source, neighbour.address.region, payload.target,
                 payload.bytes);
    }
    return link.notify(notice, urgent);
  }
  Parcel& parcel = neighbour.parcels.push();
  parcel.payload = payload;
  parcel.notice_bytes = notice.copy(parcel.notice, sizeof parcel.notice);
  parcel.urgent = urgent;
  ++parcels_;
}

void Channel::send_parcels(Neighbour& neighbour) {
  rdma::Link& link = *neighbour.link;
  for (size_t sent = 0; !neighbour.parcels.empty() && sent < kMaxBacklogBytes &&
                        link.backlog() < kMaxBacklogBytes;) {
    Parcel& parcel = neighbour.parcels[0];
    Payload& rest = parcel.payload;
    if (const size_t bytes = std::min(rest.bytes, kMaxWriteBytes)) {
      link.write(neighbour.region, rest.source, neighbour.address.region, rest.target, bytes);
      rest = {rest.source + bytes, rest.target + bytes, rest.bytes - bytes};
      sent += bytes;
    }
    if (rest.bytes == 0) {
      link.notify({parcel.notice, parcel.notice_bytes}, parcel.urgent);
      neighbour.parcels.pop();
      --parcels_;
    }
  }
}

bool Channel::can_send_parcels() const {
  return std::any_of(neighbour_ranks_.begin(), neighbour_ranks_.end(), [&](int peer) {
    const Neighbour& neighbour = *neighbours_[peer];
    return !neighbour.parcels.empty() && neighbour.link->backlog() < kMaxBacklogBytes;
  });
}

std::string Channel::describe() {
  std::string text = identity_.label + ": ";
  if (ended_) return text + "ended here, still serving";
  if (state_ == State::mismatched) return text + "the ranks' signatures differ";

  const Position at = position();
  text += at.clock == kForever ? "in flush" : "clock " + std::to_string(at.clock);
  if (state_ == State::connecting) {
    const ControlPlane& control = group_->control();
    text += ", waits for " + list_ranks(*group_, awaited_offers(control.handshake(identity_.key)));
    if (!control.overlay().is_complete) text += ", or those behind them,";
    return text + " to use it for the first time";
  }
  const std::optional<Position> needed = need();
  if (!needed) return text + ", waits for nothing";
  text += ", waits for ";
  text += needed->clock == kForever ? "the flush" : "clock " + std::to_string(needed->clock);
  const std::set<int> awaited = awaited_neighbours();
  return awaited.empty() ? text : text + " from " + list_ranks(*group_, awaited);
}

}  // namespace ssp
