// Times a notice from notify + flush to the peer's handler, between two spinning threads that have
// a fabric each. scripts/bench-fabric builds and runs it.
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#include "rdma/native/router.hpp"

namespace {

using namespace rdma;

constexpr int kBatches = 51;
constexpr char kNotice[48] = {};

struct Tally final : Receiver {
  int notices = 0;
  void on_notice(int, std::string_view) override { ++notices; }
  void on_control(int, std::string_view) override {}
  void on_disconnect(int, const std::string& reason) override { throw TransportError(reason); }
  void on_fault(int, const std::string& reason) override { throw TransportError(reason); }
};

void join_over_loopback(Router& zero, Router& one) {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0), "make a socket");
  Descriptor client(socket(AF_INET, SOCK_STREAM, 0), "make a socket");
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  if (bind(listener.get(), generic, length) || listen(listener.get(), 1) ||
      getsockname(listener.get(), generic, &length) || connect(client.get(), generic, length)) {
    throw_errno("connect over loopback");
  }
  zero.adopt_socket(1, {accept(listener.get(), nullptr, nullptr), "accept"});
  one.adopt_socket(0, std::move(client));
}

void share_memory(Router& zero, Router& one) {
  const auto offer = [](std::pair<int, int> own, int rank, Router& to) {
    to.route_over_shm(rank, {dup(own.first), "duplicate"}, {dup(own.second), "duplicate"});
  };
  const auto of_zero = zero.open_shm({0, 1}), of_one = one.open_shm({0, 1});
  offer(of_zero, 0, one);
  offer(of_one, 1, zero);
}

// The median over the batches of the time one way, in nanoseconds.
template <typename Turn>
double time_turns(int trips, Turn turn) {
  std::vector<double> times;
  for (int batch = 0, sent = 0; batch < kBatches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int trip = 0; trip < trips; ++trip) turn(sent++);
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    times.push_back(took.count() / trips / 2);
  }
  std::sort(times.begin(), times.end());
  return times[kBatches / 2];
}

template <typename Side>
void report(const char* name, Side side) {
  std::thread peer(side, 1);
  std::printf("%-9s %7.0f ns\n", name, side(0));
  peer.join();
}

// What the processor itself takes to move a cache line between the two cores.
void report_bare_flag() {
  struct alignas(kApart) Flag {
    std::atomic<int> count{0};
  } flags[2];
  report("bare flag", [&](int rank) {
    return time_turns(2000, [&](int sent) {
      while (flags[rank].count.load(std::memory_order_acquire) < sent + rank) continue;
      flags[1 - rank].count.store(sent + 1, std::memory_order_release);
    });
  });
}

void report_fabric(bool shm) {
  Router zero(0, 2, 60), one(1, 2, 60);
  if (shm) share_memory(zero, one);
  join_over_loopback(zero, one);
  report(shm ? "shm" : "tcp", [&](int rank) {
    Fabric& fabric = rank == 0 ? zero : one;
    Link& link = fabric.link(1 - rank);
    Tally tally;
    return time_turns(shm ? 2000 : 200, [&](int sent) {
      while (tally.notices < sent + rank) fabric.poll(tally);
      link.notify({kNotice, sizeof kNotice}, false);
      fabric.flush();
    });
  });
}

}  // namespace

int main() {
  std::printf("# a %zu-byte notice, one way, median of %d batches\n", sizeof kNotice, kBatches);
  report_bare_flag();
  report_fabric(true);
  report_fabric(false);
}
