#include "rdma/native/switchboard.hpp"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "rdma/native/fabric.hpp"
#include "rdma/native/liveness.hpp"

namespace rdma {
namespace {

// The poller's tags. That of a call is its peer's rank.
constexpr int kListenerTag = -1, kTimerTag = -2, kCallerTag = -3;
// Patience is counted in ticks that were served, so a suspension costs only one.
constexpr double kTickSeconds = 0.1;
constexpr size_t kTicksPerAddress = 2;
constexpr ptrdiff_t kMaxStrangers = 8;
constexpr int kAcceptsPerTurn = 64;
constexpr int kSilentCallerSeconds = 30;

struct Hangup {
  std::string reason;
};

std::string_view token(const std::string& tokens, size_t index) {
  return std::string_view(tokens).substr(index * kTokenBytes, kTokenBytes);
}

// Takes as long wherever the two differ.
void require_token(std::string_view heard, std::string_view expected) {
  volatile char difference = 0;
  for (size_t at = 0; at < kTokenBytes; ++at) difference = difference | (heard[at] ^ expected[at]);
  if (difference != 0) throw Hangup{"another program listens there"};
}

bool lacks_descriptors(int error) { return error == EMFILE || error == ENFILE; }

Descriptor begin_connecting(const std::string& address, int port) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (const int error =
          getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw Hangup{gai_strerror(error)};
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> kept(found, freeaddrinfo);
  const int fd = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0 && !lacks_descriptors(errno)) throw Hangup{describe_errno(errno)};
  Descriptor socket(fd, "open a connection to a peer");
  // The kernel may pick the very port that another job's rank 0 is about to bind.
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (connect(fd, found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS) {
    throw Hangup{describe_errno(errno)};
  }
  return socket;
}

}  // namespace

Switchboard::Line::Line(Poller& poller, Descriptor socket, int tag)
    : poller_(poller), socket_(std::move(socket)) {
  poller_.add(socket_.get(), tag);
}

bool Switchboard::Line::say(std::string_view bytes) {
  const ssize_t sent = send(socket(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent == static_cast<ssize_t>(bytes.size())) return true;
  if (sent < 0 && errno == EAGAIN) return false;
  throw Hangup{describe_errno(sent < 0 ? errno : ENOBUFS)};
}

std::optional<std::string> Switchboard::Line::hear(size_t bytes) {
  std::string rest(bytes - heard_.size(), 0);
  const ssize_t received = recv(socket(), rest.data(), rest.size(), MSG_DONTWAIT);
  if (received == 0) throw Hangup{"it hung up"};
  if (received < 0 && errno != EAGAIN) throw Hangup{describe_errno(errno)};
  if (received > 0) heard_.append(rest, 0, received);
  if (heard_.size() < bytes) return std::nullopt;
  return std::exchange(heard_, {});
}

Descriptor Switchboard::Line::release() {
  if (socket_) poller_.remove(socket());
  return std::move(socket_);
}

Switchboard::Switchboard(int rank, Descriptor listener, std::vector<Contact> contacts,
                         double timeout_seconds)
    : rank_(rank),
      contacts_(std::move(contacts)),
      listener_(std::move(listener)),
      timer_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "create a timer"),
      states_(contacts_.size()) {
  for (const Contact& contact : contacts_) {
    if (contact.tokens_to.size() != kTokensPerCall * kTokenBytes ||
        contact.tokens_from.size() != kTokensPerCall * kTokenBytes) {
      throw TransportError("a contact's tokens have the wrong length");
    }
  }
  states_.at(rank) = State::settled;
  fcntl(listener_.get(), F_SETFL, O_NONBLOCK);
  // The kernel then keeps a caller that says nothing to itself.
  setsockopt(listener_.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &kSilentCallerSeconds, sizeof(int));
  poller_.add(listener_.get(), kListenerTag);
  poller_.add(timer_.get(), kTimerTag);
  set_timeout(timeout_seconds);
}

void Switchboard::set_timeout(double seconds) {
  patience_ticks_ = allowed_silence_seconds(seconds) / kTickSeconds;
}

void Switchboard::call(int peer) {
  if (states_[peer] != State::idle) return;
  states_[peer] = State::wanted;
  Dialling& call = calls_[peer];
  call.attempts = std::vector<Attempt>(contacts_[peer].addresses.size());
  set_ticking(true);
  dial(peer, call);
}

void Switchboard::forget(int peer) {
  states_[peer] = State::settled;
  calls_.erase(peer);
}

void Switchboard::settle(int peer, Descriptor socket, std::string failure) {
  forget(peer);
  outcomes_.push_back({peer, std::move(socket), std::move(failure)});
}

// One address that hangs does not hold up the next.
void Switchboard::dial(int peer, Dialling& call) {
  const Contact& contact = contacts_[peer];
  const size_t due = std::min(call.attempts.size(), call.ticks / kTicksPerAddress + 1);
  for (size_t index = 0; index < due; ++index) {
    Attempt& attempt = call.attempts[index];
    if (attempt.line) continue;
    try {
      attempt.line.emplace(poller_, begin_connecting(contact.addresses[index], contact.port), peer);
      poller_.watch_for_room(attempt.line->socket(), peer, true);
    } catch (const Hangup& hangup) {
      attempt.problem = hangup.reason;
    }
  }
}

void Switchboard::advance_call(int peer) {
  const auto call = calls_.find(peer);
  if (call == calls_.end()) return;
  for (Attempt& attempt : call->second.attempts) {
    try {
      if (!attempt.line || !advance(peer, *attempt.line)) continue;
      if (peer < rank_) return settle(peer, attempt.line->release());
      calls_.erase(call);
      return;
    } catch (const Hangup& hangup) {
      attempt.problem = hangup.reason;
      attempt.line.reset();
    }
  }
}

// Returns whether the caller's part is done.
bool Switchboard::advance(int peer, Line& line) {
  const std::string& tokens = contacts_[peer].tokens_to;
  if (line.peer < 0) {
    std::string knock(reinterpret_cast<const char*>(&rank_), sizeof rank_);
    if (!line.say(knock.append(token(tokens, 0)))) return false;
    line.peer = peer;
    poller_.watch_for_room(line.socket(), peer, false);
  }
  const auto answer = line.hear(kTokenBytes);
  if (!answer) return false;
  require_token(*answer, token(tokens, 1));
  if (peer < rank_ && !line.say(token(tokens, 2))) throw Hangup{describe_errno(ENOBUFS)};
  return true;
}

void Switchboard::accept_callers() {
  for (int count = 0; count < kAcceptsPerTurn; ++count) {
    const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && lacks_descriptors(errno)) {
      // The caller waits in the kernel until the next tick. Only a rank's call is worth an error.
      const int error = errno;
      poller_.remove(listener_.get());
      listening_ = false;
      set_ticking(true);
      errno = error;
      if (std::count(states_.begin() + rank_, states_.end(), State::wanted) > 0) {
        throw_errno("accept a peer's connection");
      }
    }
    if (fd < 0) return;
    Line& caller = callers_.emplace_back(poller_, Descriptor(fd, "accept"), kCallerTag);
    examine(caller) ? make_room(caller.peer) : callers_.pop_back();
  }
}

bool Switchboard::examine(Line& caller) {
  try {
    if (caller.peer < 0) {
      int peer;
      const auto knock = caller.hear(sizeof peer + kTokenBytes);
      if (!knock) return true;
      std::memcpy(&peer, knock->data(), sizeof peer);
      if (static_cast<size_t>(peer) >= states_.size() || states_[peer] == State::settled) {
        return false;
      }
      require_token(knock->substr(sizeof peer), token(contacts_[peer].tokens_from, 0));
      if (!caller.say(token(contacts_[peer].tokens_from, 1))) return false;
      caller.peer = peer;
      if (peer < rank_) call(peer);
      return peer > rank_;
    }
    const auto last = caller.hear(kTokenBytes);
    if (!last) return true;
    require_token(*last, token(contacts_[caller.peer].tokens_from, 2));
    if (states_[caller.peer] != State::settled) settle(caller.peer, caller.release());
  } catch (const Hangup&) {
  }
  return false;
}

// Strangers push out only each other. A rank that was taken for one calls again.
void Switchboard::make_room(int peer) {
  const auto is_alike = [&](const Line& caller) { return caller.peer == peer; };
  if (std::count_if(callers_.begin(), callers_.end(), is_alike) > kMaxStrangers) {
    callers_.erase(std::find_if(callers_.begin(), callers_.end(), is_alike));
  }
}

void Switchboard::tick() {
  uint64_t expirations;
  if (read(timer_.get(), &expirations, sizeof expirations) < 0) return;
  if (!std::exchange(listening_, true)) poller_.add(listener_.get(), kListenerTag);
  for (auto next = calls_.begin(); next != calls_.end();) {
    auto& [peer, call] = *next++;
    ++call.ticks;
    // The kernel of a stopped or slow rank takes the call, and that is for a wait's own timeout.
    const bool taken = std::any_of(call.attempts.begin(), call.attempts.end(),
                                   [](auto& each) { return each.line && each.line->peer >= 0; });
    if (taken || ++call.unanswered_ticks <= patience_ticks_) {
      dial(peer, call);
      continue;
    }
    std::string tried;
    for (size_t index = 0; index < call.attempts.size(); ++index) {
      tried += (index ? "; " : "") + contacts_[peer].addresses[index] + " port " +
               std::to_string(contacts_[peer].port) + ": " + call.attempts[index].problem;
    }
    settle(peer, {},
           "rank " + std::to_string(peer) + " cannot be reached from rank " +
               std::to_string(rank_) + " (" + tried +
               "). Check the firewall, or set SSP_SOCKET_IFNAME to a network that all hosts share");
  }
  set_ticking(!calls_.empty());
}

void Switchboard::set_ticking(bool ticking) {
  if (std::exchange(ticking_, ticking) == ticking) return;
  const timespec period{0, ticking ? static_cast<long>(kTickSeconds * 1e9) : 0};
  const itimerspec schedule{period, period};
  timerfd_settime(timer_.get(), 0, &schedule, nullptr);
}

std::vector<Switchboard::CallResult> Switchboard::serve() {
  Poller::Events events;
  bool callers_spoke = false;
  for (int index = 0, count = poller_.ready(events); index < count; ++index) {
    const int tag = events[index].data.fd;
    if (tag >= 0) advance_call(tag);
    if (tag == kListenerTag) accept_callers();
    if (tag == kTimerTag) tick();
    callers_spoke |= tag == kCallerTag;
  }
  if (callers_spoke) callers_.remove_if([&](Line& caller) { return !examine(caller); });
  return std::exchange(outcomes_, {});
}

}  // namespace rdma
