// The socket to one peer. It carries control messages, and is the link itself on tcp.
#pragma once

#include <optional>

#include "rdma/native/outbox.hpp"
#include "rdma/native/poller.hpp"

namespace rdma {

class SocketLink;

// What the sockets of one fabric share.
struct SocketGroup {
  Poller poller;
  std::vector<SocketLink*> unflushed;
  uint64_t sends = 0, receives = 0, bytes_sent = 0, bytes_sent_uncopied = 0, bytes_received = 0;
  uint64_t connections = 0, notices = 0;
};

class SocketLink final : public Link {
 public:
  // It queues what it is given until it has its socket.
  SocketLink(SocketGroup& group, int peer) : group_(group), peer_(peer) {}
  void attach(Descriptor socket);

  const char* transport() const override { return "tcp"; }
  void write(const std::shared_ptr<Region>& source, size_t source_offset, const RegionKey& target,
             size_t target_offset, size_t bytes) override;
  void notify(std::string_view notice, bool urgent) override;
  size_t backlog() const override { return outbox_.write_bytes(); }

  void queue(FrameKind kind, std::string_view message);
  bool has_control() const { return outbox_.has_control(); }
  // For the sockets in `unflushed`.
  void flush();
  // Sends a bounded amount, and has the poller watch for room if more is left.
  void send();
  // Receives a bounded amount. Once the stream has ended, returns why. Throws what the parser
  // does.
  std::optional<std::string> receive(FrameSink& sink);

  int socket() const { return socket_.get(); }
  void close();

 private:
  // False if nothing can be sent any more.
  bool prepare_to_queue();
  // One system call for the outbox's next bytes, of which it is `offered` so many.
  ssize_t send_next(size_t& offered);

  SocketGroup& group_;
  const int peer_;
  Descriptor socket_;
  Outbox outbox_;
  FrameParser parser_;
  bool closed_ = false;
  bool unflushed_ = false;
  bool wants_room_ = false;
  int send_error_ = 0;
};

}  // namespace rdma
