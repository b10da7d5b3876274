#include "rdma/native/router.hpp"

#include <algorithm>

#include "rdma/native/device_region.hpp"

namespace rdma {
namespace {

// The poller's tags. A socket's is its peer's rank.
constexpr int kShmTag = -1, kVerbsTag = -2, kTimerTag = -3, kSwitchboardTag = -4;

size_t checked_size(int rank, int size) {
  if (rank >= 0 && rank < size) return size;
  throw TransportError("there is no rank " + std::to_string(rank) + " in a job of " +
                       std::to_string(size));
}

void check_control(std::string_view message) {
  if (message.size() <= kMaxControlBytes) return;
  throw TransportError("a control message can have at most " + std::to_string(kMaxControlBytes) +
                       " bytes, not " + std::to_string(message.size()));
}

}  // namespace

// Hands one peer's frames to whoever they are for.
class Router::Delivery final : public FrameSink {
 public:
  Delivery(Router& router, int peer, Receiver& receiver)
      : router_(router), peer_(peer), receiver_(receiver) {}

  void on_message(FrameKind kind, std::string_view message) override {
    if (kind == FrameKind::control) {
      receiver_.on_control(peer_, message);
    } else if (kind == FrameKind::relayed) {
      router_.relay_.receive(peer_, message, receiver_);
    } else if (kind == FrameKind::notice) {
      require_route(nullptr);
      receiver_.on_notice(peer_, message);
    } else {
      if (!router_.verbs_) throw TransportError("it tried to set up verbs, which is not in use");
      require_route(router_.verbs_.get());
      router_.verbs_->on_setup(peer_, message, receiver_);
    }
  }

  std::shared_ptr<Region> find_region(uint64_t id) override {
    require_route(nullptr);
    auto region = router_.arena_->find(id);
    if (!region) ++router_.discarded_writes_;
    return region;
  }

 private:
  void require_route(const Transport* transport) const {
    if (router_.peers_[peer_].transport == transport) return;
    throw TransportError("it sent a frame for a transport that this pair does not use");
  }

  Router& router_;
  const int peer_;
  Receiver& receiver_;
};

Router::Router(int rank, int size, double timeout_seconds)
    : rank_(rank),
      arena_(std::make_shared<Arena>()),
      liveness_(timeout_seconds),
      peers_(checked_size(rank, size)),
      relay_(rank, size, *this) {
  sockets_.unflushed.reserve(size);
  if (size > 1) sockets_.poller.add(liveness_.timer(), kTimerTag);
}

Router::~Router() {
  close();
  // In a child, the queue pairs are the parent's.
  if (birthplace_.forked()) new std::shared_ptr<Transport>(std::move(verbs_));
}

std::pair<int, int> Router::open_shm(std::vector<int> members) {
  shm_ = std::make_unique<ShmTransport>(*arena_, rank_, std::move(members));
  sockets_.poller.add(shm_->doorbell(), kShmTag);
  return {arena_->fd(), shm_->doorbell()};
}

void Router::route_over_shm(int peer, Descriptor arena, Descriptor doorbell) {
  if (!shm_) throw TransportError("shm is not open");
  Peer& route = other(peer);
  shm_->add_peer(peer, std::move(arena), std::move(doorbell));
  route.transport = shm_.get();
}

void Router::route_over_verbs(std::shared_ptr<Transport> verbs, const std::vector<int>& peers) {
  verbs_ = std::move(verbs);
  verbs_->attach([this](int peer, std::string_view message) {
    socket_link(peer).queue(FrameKind::setup, message);
    posted_ = true;
  });
  for (int fd : verbs_->fds()) sockets_.poller.add(fd, kVerbsTag);
  for (int peer : peers) other(peer).transport = verbs_.get();
}

void Router::adopt_socket(int peer, Descriptor socket) {
  Peer& route = other(peer);
  route.is_neighbour = true;
  uses_tcp_ |= route.transport == nullptr;
  attach(peer, std::move(socket));
}

void Router::open_switchboard(Descriptor listener, std::vector<Contact> contacts,
                              double timeout_seconds) {
  if (contacts.size() != peers_.size()) throw TransportError("every rank needs a contact");
  switchboard_ = std::make_unique<Switchboard>(rank_, std::move(listener), std::move(contacts),
                                               timeout_seconds);
  sockets_.poller.add(switchboard_->fd(), kSwitchboardTag);
  for (int peer = 0; peer < size(); ++peer) {
    if (peers_[peer].is_neighbour) switchboard_->forget(peer);
    uses_tcp_ |= peer != rank_ && peers_[peer].transport == nullptr;
  }
}

void Router::attach(int peer, Descriptor socket) {
  auto& link = peers_[peer].socket_link;
  if (!link) link = std::make_unique<SocketLink>(sockets_, peer);
  liveness_.watch(socket.get());
  link->attach(std::move(socket));
}

const Router::Peer& Router::other(int peer) const {
  if (peer >= 0 && peer < size() && peer != rank_) return peers_[peer];
  throw TransportError("rank " + std::to_string(rank_) + " of " + std::to_string(size()) +
                       " has no peer " + std::to_string(peer));
}

SocketLink& Router::socket_link(int peer) {
  Peer& route = other(peer);
  if (route.socket_link) return *route.socket_link;
  const bool is_in_reach = is_open() && !route.has_parted;
  if (is_in_reach && !switchboard_) {
    throw TransportError("rank " + std::to_string(peer) + " is not connected");
  }
  route.socket_link = std::make_unique<SocketLink>(sockets_, peer);
  is_in_reach ? switchboard_->call(peer) : route.socket_link->close();
  return *route.socket_link;
}

Transport* Router::registrar_for(const std::vector<int>& peers) const {
  bool over_verbs = false;
  for (int peer : peers) {
    if (peer != rank_) over_verbs |= other(peer).transport == verbs_.get();
  }
  return over_verbs ? verbs_.get() : nullptr;
}

std::shared_ptr<Region> Router::allocate(size_t bytes, size_t committed,
                                         const std::vector<int>& peers) {
  return arena_->allocate(bytes, committed, registrar_for(peers));
}

std::shared_ptr<Region> Router::allocate_pooled(size_t bytes, size_t committed,
                                                const std::vector<int>& peers) {
  return arena_->allocate_pooled(bytes, committed, registrar_for(peers));
}

std::shared_ptr<Region> Router::enroll_device(std::shared_ptr<std::byte> memory, size_t bytes,
                                              int dmabuf_fd) {
  if (!is_open()) throw TransportError("cannot register GPU memory: the fabric is closed");
  if (!verbs_) throw TransportError("cannot register GPU memory: no peer is reached over verbs");
  try {
    return std::make_shared<DeviceRegion>(std::move(memory), bytes, arena_->fresh_id(), *verbs_,
                                          dmabuf_fd);
  } catch (const ResourceError& error) {
    throw TransportError(error.what());
  }
}

const char* Router::transport(int peer) const {
  const Transport* transport = other(peer).transport;
  return !transport ? "tcp" : transport == shm_.get() ? "shm" : "verbs";
}

// A closed socket drops what it is given, which is all that is left to do without a fabric.
Link& Router::link(int peer) {
  // Whatever carries the data, what the two say about it should not load the overlay's inner ranks.
  SocketLink& socket = socket_link(peer);
  Transport* transport = peers_[peer].transport;
  return transport && is_open() ? transport->link(peer) : socket;
}

void Router::send_control(int peer, std::string_view message) {
  check_control(message);
  const Peer& route = other(peer);
  if (route.is_neighbour) {
    post(peer, FrameKind::control, message);
  } else if (route.socket_link) {
    relay_.send_directly(peer, message);
  } else {
    relay_.send_through_overlay(peer, message);
  }
}

void Router::send_control_to_all(std::string_view message) {
  check_control(message);
  relay_.send_to_all(message);
}

void Router::post(int peer, FrameKind kind, std::string_view message) {
  if (const auto& link = peers_[peer].socket_link) link->queue(kind, message);
  ++control_messages_;
  posted_ = true;
}

void Router::flush() {
  if (!is_open()) return;
  if (shm_) shm_->flush();
  if (verbs_) verbs_->flush();
  flush_sockets();
}

void Router::flush_sockets() {
  for (SocketLink* link : sockets_.unflushed) link->flush();
  sockets_.unflushed.clear();
  posted_ = false;
}

// The caller knows nothing of set-up messages and of what is relayed, so it would not flush them.
void Router::flush_own_messages() {
  if (posted_) flush_sockets();
}

bool Router::poll(Receiver& receiver) {
  if (!is_open()) return false;
  bool progress = shm_ && shm_->poll(receiver);
  if (verbs_) progress |= verbs_->poll(receiver);
  if (uses_tcp_) progress |= serve_descriptors(receiver, true);
  flush_own_messages();
  return progress;
}

bool Router::poll_events(Receiver& receiver) {
  return is_open() && serve_descriptors(receiver, false);
}

bool Router::serve_descriptors(Receiver& receiver, bool sockets_only) {
  Poller::Events events;
  bool progress = false;
  for (int index = 0, count = sockets_.poller.ready(events); index < count; ++index) {
    const int tag = events[index].data.fd;
    if (tag >= 0) {
      serve_socket(tag, events[index].events, receiver);
      progress = true;
    } else if (tag == kTimerTag) {
      look_for_cut_links(receiver);
    } else if (tag == kSwitchboardTag) {
      serve_switchboard(receiver);
    } else if (!sockets_only) {
      progress |= tag == kShmTag ? shm_->poll_events(receiver) : verbs_->poll_events(receiver);
    }
  }
  flush_own_messages();
  return progress;
}

void Router::serve_socket(int peer, uint32_t events, Receiver& receiver) {
  SocketLink& link = *peers_[peer].socket_link;
  if (link.socket() < 0) return;
  if (events & EPOLLOUT) link.send();
  if (events == EPOLLOUT) return;
  Delivery delivery(*this, peer, receiver);
  std::optional<std::string> end;
  try {
    end = link.receive(delivery);
  } catch (const std::runtime_error& error) {
    end = error.what();
    receiver.on_fault(peer, *end);
  }
  if (end) on_socket_end(peer, *end, receiver);
}

void Router::drain_socket(int peer, Receiver& receiver) {
  for (uint64_t before = ~sockets_.bytes_received; before != sockets_.bytes_received;) {
    before = sockets_.bytes_received;
    serve_socket(peer, EPOLLIN, receiver);
  }
}

void Router::serve_switchboard(Receiver& receiver) {
  for (auto& [peer, socket, failure] : switchboard_->serve()) {
    if (socket) {
      attach(peer, std::move(socket));
    } else {
      on_socket_end(peer, failure, receiver);
    }
  }
}

void Router::look_for_cut_links(Receiver& receiver) {
  liveness_.acknowledge();
  for (int peer = 0; peer < size(); ++peer) {
    if (peers_[peer].socket() < 0) continue;
    const std::string reason = liveness_.diagnose(peers_[peer].socket());
    if (reason.empty()) continue;
    drain_socket(peer, receiver);
    if (peers_[peer].socket() >= 0) on_socket_end(peer, reason, receiver);
  }
}

void Router::on_socket_end(int peer, const std::string& reason, Receiver& receiver) {
  socket_link(peer).close();
  if (peers_[peer].is_neighbour) {
    relay_.lose_neighbour(peer, reason, receiver);
  } else {
    relay_.lose_socket(peer, reason);
  }
}

void Router::part_with(int peer, const std::string& reason, Receiver& receiver) {
  Peer& route = peers_[peer];
  if (std::exchange(route.has_parted, true)) return;
  if (route.socket_link) {
    drain_socket(peer, receiver);
    route.socket_link->close();
  }
  if (switchboard_) switchboard_->forget(peer);
  relay_.ignore(peer);
  if (route.transport) {
    route.transport->poll(receiver);  // its last notices come before the news of its end
    route.transport->abandon(peer);
  }
  receiver.on_disconnect(peer, reason);
}

bool Router::arm(Wake level) {
  if (!is_open()) return true;
  bool quiet = !shm_ || shm_->arm(level);
  if (verbs_) quiet &= verbs_->arm(level);
  flush_own_messages();
  return quiet;
}

bool Router::control_drained() const {
  return std::none_of(peers_.begin(), peers_.end(), [](const Peer& peer) {
    return peer.socket_link && peer.socket_link->has_control();
  });
}

void Router::set_timeout(double seconds) {
  if (!is_open()) return;
  liveness_.set_timeout(seconds);
  for (const Peer& peer : peers_) {
    if (peer.socket() >= 0) liveness_.watch(peer.socket());
  }
  if (switchboard_) switchboard_->set_timeout(seconds);
  if (verbs_) verbs_->set_timeout(seconds);
}

Counters Router::counters() const {
  Counters counters{{"control.messages", control_messages_},
                    {"control.forwarded", relay_.forwarded()},
                    {"tcp.connections", sockets_.connections},
                    {"tcp.notices", sockets_.notices},
                    {"tcp.sends", sockets_.sends},
                    {"tcp.receives", sockets_.receives},
                    {"tcp.bytes_sent", sockets_.bytes_sent},
                    {"tcp.bytes_sent_uncopied", sockets_.bytes_sent_uncopied},
                    {"tcp.bytes_received", sockets_.bytes_received},
                    {"tcp.discarded_writes", discarded_writes_}};
  arena_->add_counters(counters);
  if (shm_) shm_->add_counters(counters);
  if (verbs_) verbs_->add_counters(counters);
  return counters;
}

void Router::close() {
  if (!is_open()) return;
  closed_ = true;
  arena_->close();
  for (Peer& peer : peers_) {
    if (peer.socket_link) peer.socket_link->close();
  }
  switchboard_.reset();
  if (shm_) shm_->close();
  if (verbs_) verbs_->close();
  liveness_.close();
  sockets_.poller.close();
}

}  // namespace rdma
