// The threads that run an engine. A caller drives it while inside a call, spinning briefly and then
// sleeping on the fabric. At all other times one sleeping progress thread does.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "ssp_coll/native/engine/engine.hpp"
#include "ssp_coll/native/engine/process.hpp"

namespace ssp {

// A mutex that a spinning holder can hand to whoever waits for it.
class TurnLock {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    ++waiting_;
    mutex_.lock();
    ++handovers_;
    --waiting_;
  }
  void unlock() { mutex_.unlock(); }
  void pass() {
    if (waiting_.load(std::memory_order_relaxed) == 0) return;
    const unsigned before = handovers_;
    unlock();
    while (handovers_ == before) std::this_thread::yield();
    lock();
  }

 private:
  std::mutex mutex_;
  std::atomic<unsigned> waiting_{0};
  std::atomic<unsigned> handovers_{0};
};

struct DriverOptions {
  bool crowded = false;          // more ranks than cores: spinning would delay the awaited rank
  bool data_on_sockets = false;  // arrivals cannot be kept from waking the progress thread
  std::vector<int> cpus;         // where the progress thread runs; empty for anywhere
  Nanos latency{0};
  bool traced = false;
};

class Driver {
 public:
  class Visit;

  // A forked child has the memory but not the thread, so there the driver is never destroyed.
  static std::shared_ptr<Driver> start(std::shared_ptr<rdma::Fabric>, DriverOptions);
  bool forked() const { return forks_ != fork_count(); }
  bool crowded() const { return options_.crowded; }
  const std::shared_ptr<Group>& whole_job() const { return engine_.whole_job(); }
  // Says goodbye, gives the peers `linger` to do the same, and closes the engine.
  void shut_down(Nanos linger);

 private:
  struct Sleeper {
    const std::function<bool()>& done;
    std::unique_ptr<Bell> bell;
  };

  // What the progress thread sleeps on.
  struct ProgressDescriptors {
    ProgressDescriptors();
    Descriptor gate;  // an epoll set that passes the fabric's events on, unless muted
    Bell bell;
    SignalBell dump_bell;
  };

  Driver(std::shared_ptr<rdma::Fabric>, DriverOptions);
  ~Driver();

  void run_progress_thread();
  void stop_progress_thread();
  // How often a waiter polls before it reads the clock, which would delay a peer that is on time.
  unsigned eager_polls() const { return options_.crowded || options_.data_on_sockets ? 0 : 128; }
  bool progress();
  bool arm();
  void leave();
  void mute_progress_thread(bool muted);
  void rest(Nanos idle);
  // Returns false if a signal cut the sleep short.
  bool sleep(const std::function<bool()>& done, Instant deadline);
  void adapt_spin(Nanos idle);
  void wake_sleepers();

  const DriverOptions options_;
  const uint64_t forks_ = fork_count();
  TurnLock lock_;
  Engine engine_;
  std::optional<ProgressDescriptors> descriptors_;  // until the engine closes
  std::vector<Sleeper*> sleepers_;
  std::vector<std::unique_ptr<Bell>> spare_bells_;
  Nanos spin_;
  int spinners_ = 0;
  bool muted_ = false;
  bool stopping_ = false;
  std::once_flag joined_;
  std::thread thread_;
};

// Holds the lock and drives the engine. Never take the GIL during one.
class Driver::Visit {
 public:
  explicit Visit(Driver&);
  ~Visit() { driver_.leave(); }
  Visit(const Visit&) = delete;

  Engine& engine() { return driver_.engine_; }
  // Time that `wait` spent with nothing to do.
  Nanos idle() const { return idle_; }

  // Drives until `done()`, which any thread may call under the lock. Returns false if `limit`
  // passes first, or a signal arrives.
  template <class Done>
  bool wait(const Done& done, Nanos limit) {
    Instant deadline{};
    Instant idle_since{};
    unsigned eager_polls = driver_.eager_polls();
    for (unsigned busy_rounds = 0; !done();) {
      const bool moved = driver_.progress();
      // A call whose data is already there never reads the clock.
      if (moved && idle_since == Instant{} && ++busy_rounds % 16 != 0) {
        driver_.lock_.pass();
        continue;
      }
      if (!moved && eager_polls > 0) {
        eager_polls = engine().poll_until_news(eager_polls);
        continue;
      }
      const Instant time = now();
      if (deadline == Instant{}) deadline = time + limit;
      bool go_on = time < deadline;
      if (!moved && go_on) {
        if (idle_since == Instant{}) idle_since = time;
        if (time - idle_since < driver_.spin_) {
          driver_.rest(time - idle_since);
          continue;
        }
        go_on = driver_.sleep(std::cref(done), deadline);
        if (go_on) continue;
      }
      end_idling(idle_since, time);
      if (!go_on) return done();
    }
    if (idle_since != Instant{}) end_idling(idle_since, now());
    return true;
  }

 private:
  void end_idling(Instant& since, Instant time) {
    if (since == Instant{}) return;
    idle_ += time - since;
    driver_.adapt_spin(time - since);
    since = {};
  }

  Driver& driver_;
  Nanos idle_{0};
};

}  // namespace ssp
