#include "rdma/native/liveness.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace rdma {
namespace {

constexpr uint64_t kLooksPerSilence = 4;
constexpr int kUnansweredTries = 2;  // one may simply be on its way
constexpr int kMaxKeepaliveProbes = 127;

}  // namespace

double allowed_silence_seconds(double timeout_seconds) {
  return std::clamp(timeout_seconds / 2, 1.0, 3600.0);
}

// This clock runs on while the host is suspended, so that `acknowledge` notices.
Liveness::Liveness(double timeout_seconds)
    : timer_(timerfd_create(CLOCK_BOOTTIME, TFD_CLOEXEC | TFD_NONBLOCK), "create a timer") {
  set_timeout(timeout_seconds);
}

void Liveness::set_timeout(double seconds) {
  silence_seconds_ = allowed_silence_seconds(seconds);
  punctual_looks_ = 0;
  const auto nanoseconds = static_cast<int64_t>(silence_seconds_ / kLooksPerSilence * 1e9);
  const timespec period{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  const itimerspec schedule{period, period};
  if (timerfd_settime(timer(), 0, &schedule, nullptr) != 0) throw_errno("start a timer");
}

void Liveness::watch(int socket) const {
  const int on = 1;
  const int seconds = std::max(1, static_cast<int>(silence_seconds_ / kLooksPerSilence));
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof seconds);
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPCNT, &kMaxKeepaliveProbes, sizeof kMaxKeepaliveProbes);
  setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
}

void Liveness::acknowledge() {
  uint64_t expirations;
  if (read(timer(), &expirations, sizeof expirations) < 0) return;
  punctual_looks_ = expirations > 1 ? 0 : punctual_looks_ + 1;
}

std::string Liveness::diagnose(int socket) const {
  // A rank that missed a look was suspended, and the network may wake later than it does.
  if (punctual_looks_ < kLooksPerSilence) return "";
  tcp_info info{};
  socklen_t length = sizeof info;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length) != 0) return "";
  const double silent = std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv) / 1000.0;
  if (silent < silence_seconds_ ||
      std::max(info.tcpi_retransmits, info.tcpi_probes) < kUnansweredTries) {
    return "";
  }
  char reason[96];
  std::snprintf(reason, sizeof reason,
                "its host has not answered for %.0f s; the host or the link is down", silent);
  return reason;
}

}  // namespace rdma
