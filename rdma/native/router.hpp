// The fabric itself: it holds the arena, the sockets and the transports, and routes each peer.
#pragma once

#include <utility>

#include "rdma/native/liveness.hpp"
#include "rdma/native/relay.hpp"
#include "rdma/native/shm.hpp"
#include "rdma/native/socket_link.hpp"
#include "rdma/native/switchboard.hpp"

namespace rdma {

class Router final : public Fabric, Relay::Sockets {
 public:
  Router(int rank, int size, double timeout_seconds);
  ~Router() override;

  // Set-up, in this order. A peer that gets no other route uses tcp.
  // Returns the arena and the doorbell that the other members need; they stay this fabric's.
  std::pair<int, int> open_shm(std::vector<int> members);
  void route_over_shm(int peer, Descriptor arena, Descriptor doorbell);
  void route_over_verbs(std::shared_ptr<Transport> verbs, const std::vector<int>& peers);
  // To a neighbour in the overlay.
  void adopt_socket(int peer, Descriptor socket);
  // For the other peers, if there are any.
  void open_switchboard(Descriptor listener, std::vector<Contact> contacts, double timeout_seconds);

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(peers_.size()); }
  std::shared_ptr<Region> allocate(size_t bytes, size_t committed,
                                   const std::vector<int>& peers) override;
  std::shared_ptr<Region> allocate_pooled(size_t bytes, size_t committed,
                                          const std::vector<int>& peers) override;
  std::shared_ptr<Region> enroll_device(std::shared_ptr<std::byte> memory, size_t bytes,
                                        int dmabuf_fd) override;
  const char* transport(int peer) const override;
  Link& link(int peer) override;
  void send_control(int peer, std::string_view message) override;
  void send_control_to_all(std::string_view message) override;
  void flush() override;
  bool poll(Receiver&) override;
  bool poll_events(Receiver&) override;
  bool arm(Wake) override;
  int fd() const override { return sockets_.poller.fd(); }
  bool control_drained() const override;
  void set_timeout(double seconds) override;
  Counters counters() const override;
  void close() override;

 private:
  class Delivery;
  struct Peer {
    std::unique_ptr<SocketLink> socket_link;
    Transport* transport = nullptr;  // null on tcp
    bool is_neighbour = false;
    bool has_parted = false;

    int socket() const { return socket_link ? socket_link->socket() : -1; }
  };

  bool is_open() const { return !closed_ && !birthplace_.forked(); }
  const Peer& other(int peer) const;
  // The transport that must know memory which these peers use, if any.
  Transport* registrar_for(const std::vector<int>& peers) const;
  Peer& other(int peer) { return const_cast<Peer&>(std::as_const(*this).other(peer)); }
  // Connects on first use.
  SocketLink& socket_link(int peer);
  void attach(int peer, Descriptor socket);
  void post(int peer, FrameKind, std::string_view) override;
  void flush_sockets();
  void flush_own_messages();
  bool serve_descriptors(Receiver&, bool sockets_only);
  void serve_socket(int peer, uint32_t events, Receiver&);
  void drain_socket(int peer, Receiver&);
  void serve_switchboard(Receiver&);
  void look_for_cut_links(Receiver&);
  void on_socket_end(int peer, const std::string& reason, Receiver&);
  void part_with(int peer, const std::string& reason, Receiver&) override;

  const Birthplace birthplace_;
  const int rank_;
  const std::shared_ptr<Arena> arena_;
  SocketGroup sockets_;
  Liveness liveness_;
  std::vector<Peer> peers_;
  Relay relay_;
  std::unique_ptr<Switchboard> switchboard_;
  std::unique_ptr<ShmTransport> shm_;
  std::shared_ptr<Transport> verbs_;
  bool uses_tcp_ = false;
  bool posted_ = false;
  std::atomic<bool> closed_{false};
  uint64_t discarded_writes_ = 0, control_messages_ = 0;
};

}  // namespace rdma
