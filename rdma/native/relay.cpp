#include "rdma/native/relay.hpp"

#include <cstring>
#include <utility>

namespace rdma {
namespace {

constexpr const char* kMalformed = "it sent a malformed frame to be relayed";

template <class Plain>
Plain take(std::string_view& bytes) {
  if (bytes.size() < sizeof(Plain)) throw TransportError(kMalformed);
  Plain value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

}  // namespace

Relay::Relay(int rank, int size, Sockets& sockets)
    : rank_(rank), size_(size), overlay_(rank, size), sockets_(sockets), peers_(size) {}

std::string Relay::wrap(Kind kind, int origin, int target, const std::vector<Precedence>& marks,
                        std::string_view message) {
  const Envelope envelope{kind, origin, target, static_cast<uint32_t>(marks.size())};
  std::string frame(reinterpret_cast<const char*>(&envelope), sizeof envelope);
  for (const Precedence& mark : marks)
    frame.append(reinterpret_cast<const char*>(&mark), sizeof mark);
  return frame.append(message);
}

void Relay::post_towards(int target, std::string_view frame) {
  sockets_.post(Overlay::next_hop(rank_, target), FrameKind::relayed, frame);
}

void Relay::pass_on(int from, std::string_view frame) {
  for (int peer : overlay_.family_without(from)) {
    sockets_.post(peer, FrameKind::relayed, frame);
    ++forwarded_;
  }
}

void Relay::send_through_overlay(int peer, std::string_view message) {
  ++peers_[peer].sent[kOverlay];
  post_towards(peer, wrap(Kind::to_one, rank_, peer, {}, message));
}

void Relay::send_directly(int peer, std::string_view message) {
  unmarked_[peer] = ++peers_[peer].sent[kDirect];
  const Precedence mark{peer, peers_[peer].sent[kOverlay] + sent_to_all_};
  sockets_.post(peer, FrameKind::relayed, wrap(Kind::direct, rank_, peer, {mark}, message));
}

void Relay::send_to_all(std::string_view message) {
  ++sent_to_all_;
  std::vector<Precedence> marks;
  for (const auto& [peer, count] : std::exchange(unmarked_, {})) marks.push_back({peer, count});
  const std::string frame = wrap(Kind::to_all, rank_, -1, marks, message);
  for (const auto& family : overlay_.families) {
    for (int peer : family) sockets_.post(peer, FrameKind::relayed, frame);
  }
}

bool Relay::is_plausible(int from, const Envelope& envelope, size_t bytes_left) const {
  const auto [kind, origin, target, marks] = envelope;
  if (origin < 0 || origin >= size_ || origin == rank_ || marks > bytes_left / sizeof(Precedence)) {
    return false;
  }
  if (kind == Kind::direct) return origin == from && target == rank_;
  if (Overlay::next_hop(rank_, origin) != from) return false;
  // A neighbour needs no relay to this rank, and does not report its own end.
  if (origin == from && (target == rank_ || kind == Kind::gone)) return false;
  if (kind == Kind::to_all || kind == Kind::gone) return target == -1;
  return (kind == Kind::to_one || kind == Kind::broken) && target >= 0 && target < size_;
}

void Relay::receive(int from, std::string_view frame, Receiver& receiver) {
  std::string_view message = frame;
  const auto envelope = take<Envelope>(message);
  if (!is_plausible(from, envelope, message.size())) throw TransportError(kMalformed);
  const auto [kind, origin, target, marks] = envelope;
  if (target >= 0 && target != rank_) {
    ++forwarded_;
    return post_towards(target, frame);
  }
  // First, so that what this rank says in answer travels behind it.
  if (target < 0) pass_on(from, frame);

  uint64_t after = 0;
  for (uint32_t index = 0; index < marks; ++index) {
    if (const auto mark = take<Precedence>(message); mark.rank == rank_) after = mark.count;
  }
  if (kind == Kind::gone) {
    lose(origin, std::string(message), receiver);
  } else if (kind == Kind::broken) {
    lose_socket(origin, std::string(message));
    sockets_.part_with(origin, std::string(message), receiver);
  } else {
    deliver(origin, kind == Kind::direct ? kDirect : kOverlay, after, message, receiver);
  }
}

void Relay::deliver(int origin, Way way, uint64_t after, std::string_view message,
                    Receiver& receiver) {
  Peer& peer = peers_[origin];
  if (peer.ignored) return;
  if (!peer.early[way].empty() || peer.delivered[1 - way] < after) {
    peer.early[way].push() = {after, std::string(message)};
    return;
  }
  ++peer.delivered[way];
  receiver.on_control(origin, message);
  for (bool moved = true; std::exchange(moved, false);) {
    for (const Way each : {kOverlay, kDirect}) {
      for (auto& early = peer.early[each];
           !early.empty() && early[0].after <= peer.delivered[1 - each]; early.pop()) {
        ++peer.delivered[each];
        receiver.on_control(origin, early[0].message);
        moved = true;
      }
    }
  }
}

void Relay::lose_neighbour(int peer, const std::string& reason, Receiver& receiver) {
  pass_on(peer, wrap(Kind::gone, peer, -1, {}, reason));
  lose(peer, reason, receiver);
}

// The peer comes first, so that it is the one that is blamed, and then the ranks behind it.
void Relay::lose(int peer, const std::string& reason, Receiver& receiver) {
  const std::string behind =
      "it was reached through rank " + std::to_string(peer) + ", which is lost";
  for (std::vector<int> lost{peer}; !lost.empty();) {
    const int rank = lost.back();
    lost.pop_back();
    if (std::exchange(peers_[rank].out_of_reach, true)) continue;
    sockets_.part_with(rank, rank == peer ? reason : behind, receiver);
    const Overlay its(rank, size_);
    const std::vector<int>& further = its.family_without(Overlay::next_hop(rank, rank_));
    lost.insert(lost.end(), further.begin(), further.end());
  }
}

void Relay::lose_socket(int peer, const std::string& reason) {
  if (peers_[peer].out_of_reach || std::exchange(peers_[peer].told_broken, true)) return;
  post_towards(peer, wrap(Kind::broken, rank_, peer, {}, reason));
}

// What still waits is dropped: a peer's messages may end early, but never have a gap.
void Relay::ignore(int peer) {
  peers_[peer].ignored = true;
  for (auto& early : peers_[peer].early) early.clear();
}

}  // namespace rdma
