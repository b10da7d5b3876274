// Moves every channel of a job's groups on, a bounded turn each. It has no thread and no lock of
// its own: see Driver.
#pragma once

#include <deque>
#include <future>
#include <memory>

#include "ssp_coll/native/engine/channel.hpp"
#include "ssp_coll/native/engine/trace.hpp"

namespace ssp {

class Engine final : rdma::Receiver {
 public:
  Engine(std::shared_ptr<rdma::Fabric>, Nanos latency, bool traced);

  rdma::Fabric& fabric() { return *fabric_; }
  // The whole job's.
  ControlPlane& control() { return control_; }
  uint64_t& news() { return news_; }
  Trace* trace() { return trace_.get(); }
  // After a failure no channel moves again, so the caller's arrays are no longer touched.
  bool halted() const { return leaving_ || closed_ || control_.failure(); }
  bool closed() const { return closed_; }

  const std::shared_ptr<Group>& whole_job() const { return whole_job_; }
  // Each member adds the group when it comes to it. What its peers said earlier has been kept.
  std::shared_ptr<Group> add_group(uint64_t id, std::vector<int> members);
  // Stops every channel, and tells the peers that their memory is no longer read.
  void say_goodbye();
  void close();

  // One round of work. Returns whether another could find more.
  bool progress();
  // Takes in all that has arrived.
  void catch_up();
  // For when there is no work: does nothing but poll. Returns how many of `polls` are left.
  unsigned poll_until_news(unsigned polls);
  void serve_events();
  void flush();
  bool has_ready_work() const { return !ready_.empty() && !halted(); }
  // Whether notices that are not urgent must wake this rank.
  bool attentive() const { return attentive_ > 0 || injects_latency(); }
  bool injects_latency() const { return latency_.count() > 0; }
  // When to look again although nothing wakes this rank: for injected latency, or for a GPU.
  Instant next_due() const {
    const Instant due = delayed_.empty() ? Instant::max() : delayed_.front().due;
    return watches_gpu() ? std::min(due, now() + kGpuPollInterval) : due;
  }
  // Notices that see the same value here were waiting together.
  uint64_t empty_polls() const { return empty_polls_; }

  // By key. A group in which this rank has ended is there too, as "@" and its id.
  std::map<std::string, Position> positions() const;
  std::string describe();

  // For groups.
  void enlist(Channel&);
  void review(Channel&);
  void on_ended(Group&, int rank);

  // For channels.
  // Destroys on another thread: freeing GPU memory can wait for all of the program's kernels,
  // and freeing a large region takes long.
  void discard(std::shared_ptr<void>);
  // Calls the channel's `poll_gpu` in every round until that returns false.
  void watch_gpu(Channel&);
  void count_attentive(int change) { attentive_ += change; }
  void schedule(Channel& channel) {
    if (channel.scheduled) return;
    channel.scheduled = true;
    ready_.push_back(&channel);
  }

 private:
  static constexpr Nanos kGpuPollInterval = std::chrono::microseconds(20);

  struct Delayed {
    Instant due;
    int peer;
    std::string notice;
  };

  void on_notice(int peer, std::string_view notice) override;
  void on_control(int peer, std::string_view message) override;
  void on_disconnect(int peer, const std::string& reason) override;
  void on_fault(int peer, const std::string& reason) override;

  template <class Work>
  void guarded(int peer, Work&&);
  void dispatch(int peer, std::string_view notice);
  void give_turns();
  void retire(Channel&);
  void pass_to(Group&, int job_rank, std::string_view message);
  bool poll();
  bool watches_gpu() const { return !on_gpu_.empty() && !halted(); }
  [[gnu::cold]] void poll_gpus();

  std::shared_ptr<rdma::Fabric> fabric_;
  uint64_t news_ = 0;
  const std::shared_ptr<Group> whole_job_;
  ControlPlane& control_;
  const Nanos latency_;
  std::unique_ptr<Trace> trace_;
  std::map<uint64_t, std::shared_ptr<Group>> groups_;
  std::map<uint64_t, std::vector<std::pair<int, std::string>>> early_messages_;  // by group
  std::map<uint32_t, Channel*> by_id_;
  std::vector<Channel*> ready_;
  std::vector<Channel*> turn_order_;
  std::vector<Channel*> backlogged_;
  std::vector<Channel*> on_gpu_;
  std::deque<Delayed> delayed_;
  std::future<void> discarding_;
  uint64_t empty_polls_ = 0;
  uint32_t channel_ids_ = 0;
  int attentive_ = 0;
  bool leaving_ = false;
  bool closed_ = false;
};

}  // namespace ssp
