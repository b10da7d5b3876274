#include "ssp_coll/native/engine/driver.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

namespace ssp {
namespace {

using namespace std::chrono_literals;

// Waking from a sleep costs tens of microseconds, so waits shorter than kMaxSpin are spun out.
constexpr Nanos kMinSpin = 30us;
constexpr Nanos kMaxSpin = 500us;
// Past this, a spinner offers its core to whatever else could run there.
constexpr Nanos kSpinWithoutYield = 10us;

void pause_briefly() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns false if a signal came first.
bool wait_readable(pollfd* fds, nfds_t count, Instant deadline) {
  if (deadline == Instant::max()) return ppoll(fds, count, nullptr, nullptr) >= 0;
  const auto left = std::max(deadline - now(), Nanos{0}).count();
  const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
  return ppoll(fds, count, &timeout, nullptr) >= 0;
}

void pin_this_thread(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  // A refusal, say by a cpuset, only costs locality.
  pthread_setaffinity_np(pthread_self(), sizeof set, &set);
}

}  // namespace

std::shared_ptr<Driver> Driver::start(std::shared_ptr<rdma::Fabric> fabric, DriverOptions options) {
  return {new Driver(std::move(fabric), std::move(options)), [](Driver* driver) {
            if (!driver->forked()) delete driver;
          }};
}

Driver::ProgressDescriptors::ProgressDescriptors() : gate(epoll_create1(EPOLL_CLOEXEC)) {}

Driver::Driver(std::shared_ptr<rdma::Fabric> fabric, DriverOptions options)
    : options_(std::move(options)),
      engine_(std::move(fabric), options_.latency, options_.traced),
      descriptors_(std::in_place),
      spin_(kMaxSpin) {
  epoll_event event{EPOLLIN, {}};
  if (epoll_ctl(descriptors_->gate.fd(), EPOLL_CTL_ADD, engine_.fabric().fd(), &event) != 0) {
    throw rdma::ResourceError("cannot watch the fabric; raise fs.epoll.max_user_watches");
  }
  spare_bells_.push_back(std::make_unique<Bell>());
  thread_ = std::thread([this] { run_progress_thread(); });
}

Driver::~Driver() {
  stop_progress_thread();
  engine_.close();
}

void Driver::stop_progress_thread() {
  std::call_once(joined_, [&] {
    {
      std::lock_guard held(lock_);
      stopping_ = true;
    }
    descriptors_->bell.ring();
    thread_.join();
  });
}

void Driver::shut_down(Nanos linger) {
  stop_progress_thread();
  Visit visit(*this);
  if (engine_.closed()) return;
  engine_.say_goodbye();
  auto parted = [&] {
    return engine_.control().all_peers_left() && engine_.fabric().control_drained();
  };
  progress();
  visit.wait(parted, linger);
  engine_.close();
  descriptors_.reset();
  spare_bells_.clear();
  wake_sleepers();
}

void Driver::run_progress_thread() {
  // Signals belong to the threads that run Python.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "ssp-progress");
  pin_this_thread(options_.cpus);

  std::unique_lock held(lock_);
  while (!stopping_) {
    engine_.serve_events();
    wake_sleepers();
    while (spinners_ == 0 && !stopping_ && (progress() || !arm())) lock_.pass();

    const Instant due = spinners_ == 0 ? engine_.next_due() : Instant::max();
    pollfd fds[] = {{descriptors_->gate.fd(), POLLIN, 0},
                    {descriptors_->bell.fd(), POLLIN, 0},
                    {descriptors_->dump_bell.fd(), POLLIN, 0}};
    held.unlock();
    wait_readable(fds, std::size(fds), due);
    if (fds[1].revents) descriptors_->bell.answer();
    if (fds[2].revents && descriptors_->dump_bell.answer()) {
      held.lock();
      const std::string state = engine_.describe();
      held.unlock();
      [[maybe_unused]] const auto written = write(STDERR_FILENO, state.data(), state.size());
    }
    held.lock();
  }
}

bool Driver::progress() {
  const bool moved = engine_.progress();
  if (!sleepers_.empty()) wake_sleepers();
  return moved;
}

void Driver::wake_sleepers() {
  for (Sleeper* sleeper : sleepers_) {
    if (engine_.closed() || sleeper->done()) sleeper->bell->ring();
  }
}

bool Driver::arm() {
  if (engine_.closed()) return true;
  const bool always = !sleepers_.empty() || engine_.attentive();
  return engine_.fabric().arm(always ? rdma::Wake::always : rdma::Wake::urgent);
}

// So that an arrival wakes the thread that waits for it, and that thread alone.
void Driver::mute_progress_thread(bool muted) {
  if (muted == muted_ || engine_.closed()) return;
  muted_ = muted;
  epoll_event event{muted ? 0u : uint32_t{EPOLLIN}, {}};
  epoll_ctl(descriptors_->gate.fd(), EPOLL_CTL_MOD, engine_.fabric().fd(), &event);
}

Driver::Visit::Visit(Driver& driver) : driver_(driver) {
  driver.lock_.lock();
  if (driver.spinners_++ > 0 || engine().closed()) return;
  engine().fabric().arm(rdma::Wake::never);
  if (driver.options_.data_on_sockets) driver.mute_progress_thread(true);
}

void Driver::leave() {
  // A little more work here is cheaper than waking the progress thread for it.
  constexpr int kLastRounds = 4;
  if (--spinners_ == 0 && !engine_.closed()) {
    engine_.flush();
    bool settled = !engine_.has_ready_work() && arm();
    for (int round = 0; round < kLastRounds && !settled; ++round) settled = !progress() && arm();
    if (!settled || engine_.next_due() != Instant::max()) descriptors_->bell.ring();
    if (sleepers_.empty()) mute_progress_thread(false);
  }
  if (!sleepers_.empty()) wake_sleepers();
  lock_.unlock();
}

void Driver::rest(Nanos idle) {
  if (options_.crowded || idle > kSpinWithoutYield) {
    lock_.unlock();
    std::this_thread::yield();
    lock_.lock();
  } else {
    pause_briefly();
    lock_.pass();
  }
}

bool Driver::sleep(const std::function<bool()>& done, Instant deadline) {
  if (engine_.closed()) return false;
  if (spare_bells_.empty()) spare_bells_.push_back(std::make_unique<Bell>());
  Sleeper sleeper{done, std::move(spare_bells_.back())};
  spare_bells_.pop_back();
  sleepers_.push_back(&sleeper);
  mute_progress_thread(true);

  bool undisturbed = true;
  // While another caller spins, it does the polling and rings this one's bell.
  if ((--spinners_ > 0 || arm()) && !done()) {
    pollfd fds[] = {{engine_.fabric().fd(), POLLIN, 0}, {sleeper.bell->fd(), POLLIN, 0}};
    const Instant until = std::min(deadline, engine_.next_due());
    lock_.unlock();
    undisturbed = wait_readable(fds, std::size(fds), until);
    lock_.lock();
    if (fds[1].revents) sleeper.bell->answer();
    if (fds[0].revents) engine_.serve_events();
  }
  if (spinners_++ == 0 && !engine_.closed()) engine_.fabric().arm(rdma::Wake::never);
  sleepers_.erase(std::find(sleepers_.begin(), sleepers_.end(), &sleeper));
  if (!engine_.closed()) spare_bells_.push_back(std::move(sleeper.bell));
  return undisturbed;
}

void Driver::adapt_spin(Nanos idle) {
  spin_ = idle < kMaxSpin ? std::min(2 * spin_, kMaxSpin) : std::max(spin_ / 2, kMinSpin);
}

}  // namespace ssp
