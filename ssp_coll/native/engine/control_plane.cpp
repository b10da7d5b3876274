#include "ssp_coll/native/engine/control_plane.hpp"

namespace ssp {

ControlPlane::ControlPlane(int rank, int size, Listener& listener, uint64_t& news)
    : rank_(rank),
      size_(size),
      listener_(listener),
      overlay_(rank, size),
      fenced_(size),
      news_(news) {}

void ControlPlane::tell(int peer, const Encoder& message) { listener_.send(peer, message.bytes()); }

void ControlPlane::tell_all(const Encoder& message) { tell(-1, message); }

void ControlPlane::announce(const Encoder& message) {
  listener_.share_offers(-1);
  tell_all(message);
}

void ControlPlane::send_offer(int peer, const std::string& key, const Offer& offer, bool again) {
  Encoder message;
  message.put(Kind::offer).put(key).put(offer.signature).put(offer.context);
  tell(peer,
       message.put(offer.memory).put(offer.address).put(offer.last_to_open).put(uint8_t{again}));
}

// A peer that vouches may have sent its offer before, and that first arrival stands.
void ControlPlane::read_offer(int peer, Decoder& message) {
  const std::string key = message.text();
  const Offer offer{message.text(),         message.text(),     message.text(),
                    message.get<Address>(), message.get<int>(), news_};
  if (message.get<uint8_t>() && !handshakes_.count(key)) return;  // The name is gone already.
  Handshake& heard = handshakes_[key];
  if (!heard.opened_here) unopened_.insert(key);
  Offer& kept = heard.offers.emplace(peer, offer).first->second;
  if (offer.last_to_open >= 0) {
    kept.last_to_open = std::min(offer.last_to_open, size_ - 1);
    heard.vouchers[news_] = peer;
  }
  listener_.on_handshake(key);
}

void ControlPlane::count_curious(int change) {
  const bool was_curious = curious_threads_ > 0;
  const bool is_curious = (curious_threads_ += change) > 0;
  if (is_curious != was_curious && !overlay_.is_complete) {
    tell_all(Encoder().put(Kind::curious).put(uint8_t{is_curious}));
  }
}

void ControlPlane::fence() { tell_all(Encoder().put(Kind::fence).put(++fences_)); }

std::set<int> ControlPlane::unfenced() const {
  std::set<int> peers;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && fenced_[peer] < fences_) peers.insert(peer);
  }
  return peers;
}

void ControlPlane::announce_release(const std::string& key) {
  announce(Encoder().put(Kind::release).put(key));
}

void ControlPlane::announce_flushes(Answer::Kind kind, const Rounds& rounds) {
  // Keys are at most about 1 KiB, so a message stays far below the fabric's limit.
  constexpr size_t kKeysPerMessage = 1024;
  for (size_t first = 0; first < rounds.size(); first += kKeysPerMessage) {
    Encoder message;
    message.put(Kind::flushes).put(kind);
    for (size_t at = first; at < std::min(rounds.size(), first + kKeysPerMessage); ++at) {
      message.put(rounds[at].first).put(rounds[at].second);
    }
    announce(message);
  }
}

void ControlPlane::read_flushes(int peer, Decoder& message) {
  const auto kind = message.get<Answer::Kind>();
  while (!message.empty()) {
    const std::string key = message.text();
    const auto round = message.get<uint64_t>();
    handshakes_[key].flushes[peer][round % 2] = {kind, round, news_};
  }
}

void ControlPlane::note_opened(const std::string& key) {
  handshakes_[key].opened_here = true;
  unopened_.erase(key);
}

const Handshake& ControlPlane::handshake(const std::string& key) const {
  static const Handshake nothing;
  const auto found = handshakes_.find(key);
  return found == handshakes_.end() ? nothing : found->second;
}

Answer ControlPlane::answer(const std::string& key, uint64_t round, int peer) const {
  const Handshake& heard = handshake(key);
  if (const auto flushes = heard.flushes.find(peer); flushes != heard.flushes.end()) {
    const Answer& flush = flushes->second[round % 2];
    if (flush.kind != Answer::Kind::none && flush.round == round) return flush;
  }
  const auto release = heard.released.find(peer);
  if (release != heard.released.end()) return {Answer::Kind::release, round, release->second};
  return {};
}

void ControlPlane::announce_end(const std::vector<std::string>& running) {
  if (!ended_.insert(rank_).second) return;
  Encoder message;
  message.put(Kind::end);
  // In a small job every peer has had every offer, which says as much.
  if (!overlay_.is_complete) {
    for (const std::string& key : running) message.put(std::hash<std::string>()(key));
  }
  announce(message);
}

void ControlPlane::read_end(int peer, Decoder& message) {
  std::set<size_t> running;
  while (!message.empty()) running.insert(message.get<size_t>());
  for (auto& [key, heard] : handshakes_) {
    heard.runs_elsewhere = heard.runs_elsewhere || running.count(std::hash<std::string>()(key));
  }
  note_end(peer);
}

void ControlPlane::note_end(int peer) {
  if (ended_.insert(peer).second) listener_.on_ended(peer);
}

// Also to peers that said goodbye first: they stay for this answer.
void ControlPlane::announce_goodbye() { tell_all(Encoder().put(Kind::goodbye)); }

void ControlPlane::fail(const Failure& failure) {
  if (failure_ || all_ended()) return;
  failure_ = failure;
  ++news_;
  Encoder message;
  message.put(Kind::failure).put(failure.kind).put(failure.rank).put(failure.witness);
  tell_all(message.put(failure.reason));
}

void ControlPlane::post(const std::string& topic, const std::string& value) {
  announce(Encoder().put(Kind::post).put(topic).put(value));
}

void ControlPlane::read_post(int peer, Decoder& message) {
  const std::string topic = message.text(), value = message.text();
  if (!value.empty()) {
    posts_[topic][peer] = {value, news_};
  } else if (auto& entries = posts_[topic]; entries.erase(peer), entries.empty()) {
    posts_.erase(topic);
  }
}

ControlPlane::Posts ControlPlane::posts(const std::string& topic) const {
  auto found = posts_.find(topic);
  return found == posts_.end() ? Posts{} : found->second;
}

uint64_t ControlPlane::query() {
  tell_all(Encoder().put(Kind::query).put(++queries_));
  return queries_;
}

void ControlPlane::send_report(int peer, uint64_t query) {
  Encoder message;
  message.put(Kind::report).put(query).put(note_);
  for (const auto& [key, position] : listener_.positions()) message.put(key).put(position);
  queries_from_below_ += peer < rank_;
  tell(peer, message);
}

void ControlPlane::read_report(int peer, Decoder& message) {
  Report report{message.get<uint64_t>(), message.text(), {}};
  while (!message.empty()) {
    std::string key = message.text();
    report.positions[key] = message.get<Position>();
  }
  reports_[peer] = std::move(report);
}

void ControlPlane::read_failure(int peer, Decoder& message) {
  Failure failure{message.get<Failure::Kind>(), message.get<int>(), message.get<int>(),
                  message.text()};
  auto is_rank = [&](int rank) { return rank >= 0 && rank < size_; };
  if (!is_rank(failure.rank) || !is_rank(failure.witness)) failure.rank = failure.witness = peer;
  // Seen from here, it is the other end of the broken link that is out of reach.
  if (failure.rank == rank_) std::swap(failure.rank, failure.witness);
  fail(failure);
}

void ControlPlane::on_message(int peer, std::string_view bytes) {
  Decoder message(bytes);
  switch (message.get<Kind>()) {
    case Kind::offer:
      read_offer(peer, message);
      break;
    case Kind::release: {
      std::string key = message.text();
      handshakes_[key].released[peer] = news_;
      listener_.on_handshake(key);
      break;
    }
    case Kind::flushes:
      read_flushes(peer, message);
      break;
    case Kind::end:
      read_end(peer, message);
      break;
    case Kind::goodbye:
      left_.insert(peer);
      goodbyes_.insert(peer);
      // A rank leaves only after a failure, which it reports first, or once all have ended.
      for (int rank = 0; rank < size_ && !failure_; ++rank) ended_.insert(rank);
      break;
    case Kind::failure:
      read_failure(peer, message);
      break;
    case Kind::post:
      read_post(peer, message);
      break;
    case Kind::curious:
      if (!message.get<uint8_t>()) return static_cast<void>(curious_peers_.erase(peer));
      curious_peers_.insert(peer);
      return listener_.share_offers(peer);
    case Kind::fence:
      return tell(peer, Encoder().put(Kind::fenced).put(message.get<uint64_t>()));
    case Kind::fenced:
      fenced_[peer] = message.get<uint64_t>();
      break;
    case Kind::query:
      return send_report(peer, message.get<uint64_t>());
    case Kind::report:
      return read_report(peer, message);
    default:
      throw rdma::TransportError("a control message of unknown kind arrived");
  }
  ++news_;
}

void ControlPlane::on_disconnect(int peer, const std::string& reason) {
  if (left_.insert(peer).second) fail({Failure::Kind::lost, peer, rank_, reason});
}

}  // namespace ssp
