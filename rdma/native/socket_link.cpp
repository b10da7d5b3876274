#include "rdma/native/socket_link.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "rdma/native/mapping.hpp"
#include "rdma/native/notice.hpp"
#include "rdma/native/send_file.hpp"

namespace rdma {
namespace {

// What one peer may move before the others, and the opposite direction, get their turn.
constexpr size_t kTurnBytes = size_t{2} << 20;
constexpr size_t kMaxPieces = 64;
// What arrives with a header is copied from here. The rest of a write is received in place.
constexpr size_t kStagingBytes = size_t{16} << 10;
constexpr size_t kMaxUnreadBytes = size_t{64} << 20;

bool is_transient(int error) { return error == EAGAIN || error == EINTR || error == ENOBUFS; }
// Of sendfile as such, as in a sandbox, and not of the connection.
bool is_refusal(int error) {
  return error == ENOSYS || error == EINVAL || error == EOPNOTSUPP || error == EPERM ||
         error == EACCES || error == ENOMEM;
}

void cork(int socket, int on) { setsockopt(socket, IPPROTO_TCP, TCP_CORK, &on, sizeof on); }

}  // namespace

void SocketLink::attach(Descriptor socket) {
  socket_ = std::move(socket);
  ++group_.connections;
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  fcntl(socket_.get(), F_SETFL, O_NONBLOCK);  // sendfile has no flag for it
  group_.poller.add(socket_.get(), peer_);
  send();
}

bool SocketLink::prepare_to_queue() {
  if (closed_ || send_error_) return false;
  if (!unflushed_) group_.unflushed.push_back(this);
  unflushed_ = true;
  return true;
}

void SocketLink::write(const std::shared_ptr<Region>& source, size_t source_offset,
                       const RegionKey& target, size_t target_offset, size_t bytes) {
  check_host_write(*source, source_offset, target, target_offset, bytes);
  if (prepare_to_queue())
    outbox_.push_write(source, source_offset, target.id, target_offset, bytes);
}

void SocketLink::notify(std::string_view notice, bool) {
  check_notice(notice);
  ++group_.notices;
  queue(FrameKind::notice, notice);
}

void SocketLink::queue(FrameKind kind, std::string_view message) {
  if (prepare_to_queue()) outbox_.push_message(kind, message);
}

void SocketLink::flush() {
  unflushed_ = false;
  if (!wants_room_ || has_control()) send();
}

ssize_t SocketLink::send_next(size_t& offered) {
  if (const auto range = outbox_.next_in_file()) {
    offered = range->bytes;
    const ssize_t sent = send_file(socket(), range->file, range->offset, range->bytes);
    if (sent > 0) group_.bytes_sent_uncopied += sent;
    if (sent > 0 || (sent < 0 && !is_refusal(errno))) return sent;
    outbox_.stop_using_files();
  }
  iovec pieces[kMaxPieces];
  const Outbox::Gathered gathered = outbox_.gather(pieces, kMaxPieces, kTurnBytes);
  offered = gathered.bytes;
  msghdr message{};
  message.msg_iov = pieces;
  message.msg_iovlen = gathered.pieces;
  return sendmsg(socket(), &message,
                 MSG_DONTWAIT | MSG_NOSIGNAL | (gathered.file_follows ? MSG_MORE : 0));
}

void SocketLink::send() {
  if (!socket_) return;
  // Or each sendfile would end in a short packet, and its notice would take another.
  const bool corks = outbox_.may_send_from_file();
  if (corks) cork(socket(), true);
  for (size_t moved = 0; !outbox_.empty() && moved < kTurnBytes;) {
    size_t offered = 0;
    const ssize_t sent = send_next(offered);
    ++group_.sends;
    if (sent < 0) {
      if (is_transient(errno)) break;
      // Reported by `receive`, after whatever the peer sent first.
      send_error_ = errno;
      shutdown(socket(), SHUT_RDWR);
      outbox_.clear();
      break;
    }
    outbox_.consume(sent);
    group_.bytes_sent += sent;
    moved += sent;
    if (static_cast<size_t>(sent) < offered) break;
  }
  if (corks) cork(socket(), false);
  if (wants_room_ == outbox_.empty()) {
    wants_room_ = !wants_room_;
    group_.poller.watch_for_room(socket(), peer_, wants_room_);
  }
}

std::optional<std::string> SocketLink::receive(FrameSink& sink) {
  char staging[kStagingBytes];
  for (size_t moved = 0; moved < kTurnBytes;) {
    const auto [target, wanted] = parser_.destination();
    iovec pieces[] = {{target, wanted}, {staging, sizeof staging}};
    msghdr message{};
    message.msg_iov = wanted ? pieces : pieces + 1;
    message.msg_iovlen = wanted ? 2 : 1;
    const ssize_t result = recvmsg(socket(), &message, MSG_DONTWAIT);
    ++group_.receives;
    if (result < 0 && is_transient(errno)) break;
    if (result <= 0) {
      const int error = result < 0 ? errno : send_error_;
      if (error == 0 || error == EPIPE) return "its connection closed";
      return "its connection failed: " + describe_errno(error);
    }
    const size_t received = result, in_place = std::min(received, wanted);
    group_.bytes_received += received;
    moved += received;
    if (in_place > 0) parser_.filled(in_place);
    parser_.feed({staging, received - in_place}, sink);
    if (received < wanted + sizeof staging) break;
  }
  return std::nullopt;
}

void SocketLink::close() {
  closed_ = true;
  if (socket_) {
    // Closing with unread bytes resets the connection, and the peer would lose our last messages.
    recv(socket(), nullptr, kMaxUnreadBytes, MSG_DONTWAIT | MSG_TRUNC);
    group_.poller.remove(socket());
    socket_.close();
  }
  outbox_.clear();
  parser_ = {};
}

}  // namespace rdma
