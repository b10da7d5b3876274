#include "rdma/native/verbs/transport.hpp"

#include "rdma/native/verbs/link.hpp"

#ifdef RDMA_HAS_VERBS

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

namespace rdma::verbs {
namespace {

class VerbsTransport final : public Transport {
 public:
  explicit VerbsTransport(Config config) : links_(config.size) {
    adapter_.config = std::move(config);
    for (const Rail& rail : adapter_.config.rails) {
      adapter_.devices.push_back(std::make_shared<Device>(rail));
      adapter_.completions.emplace_back(adapter_.devices.back(), adapter_.config, adapter_.tally);
    }
    adapter_.registry = std::make_shared<Registry>(adapter_.devices);
  }

  ~VerbsTransport() override { close(); }

  void attach(SetupSender sender) override { sender_ = std::move(sender); }

  void on_setup(int peer, std::string_view message, Receiver& receiver) override {
    poll(receiver);  // notices that have arrived come before news of a failure
    find_link(peer).on_setup(message);
    poll(receiver);
  }

  void place(std::byte* data, size_t bytes) const override {
    prefer_node(data, bytes, adapter_.config.numa_node);
  }

  std::shared_ptr<void> enroll(std::byte* data, RegionKey& key) override {
    const Devices devices = adapter_.registry->devices();
    if (key.size == 0) return nullptr;
    return adapter_.registry->add(Registration::of_host(devices, data, key.size, ordering()), data,
                                  key);
  }

  std::shared_ptr<void> enroll_device(std::byte* data, RegionKey& key, int dmabuf_fd) override {
    const Devices devices = adapter_.registry->devices();
    if (key.size == 0) return nullptr;
    return adapter_.registry->add(
        Registration::of_gpu(devices, data, key.size, dmabuf_fd, ordering()), data, key);
  }

  Link& link(int peer) override {
    VerbsLink& link = find_link(peer);
    link.open();
    return link;
  }

  void abandon(int peer) override { find_link(peer).close(); }

  void flush() override {
    if (busy_.empty()) return;
    for (VerbsLink* link : busy_) link->flush();
    keep_arming();
  }

  bool poll(Receiver& receiver) override {
    bool happened = gather();
    // By index, since handlers make other links busy.
    for (size_t i = 0; i < busy_.size(); ++i) happened |= busy_[i]->poll(receiver);
    if (unreported_fault_) {
      receiver.on_fault(-1, *std::exchange(unreported_fault_, std::nullopt));
      happened = true;
    }
    if (happened) keep_arming();
    return happened;
  }

  bool poll_events(Receiver& receiver) override {
    if (std::exchange(alarm_is_set_, false)) {
      eventfd_t unused;
      eventfd_read(alarm_.get(), &unused);
    }
    guard([&] {
      for (Completions& completions : adapter_.completions) {
        if (completions.take_events()) arming_ = Arming::none;
        take_async_events(completions.device());
      }
    });
    retries_.run_due([&](int peer) { return links_[peer]->retry(); });
    return poll(receiver);
  }

  bool arm(Wake wake) override {
    wake_ = wake;
    // Failures and full rings must wake even Wake::never, and both count as solicited. What the
    // queues held before they were armed raises no event, so they are emptied afterwards.
    Arming wanted = wake == Wake::always ? Arming::all : Arming::solicited;
    do {
      if (needs_every_completion()) wanted = Arming::all;
      guard([&] {
        for (Completions& completions : adapter_.completions) completions.arm(wanted);
      });
      arming_ = std::max(arming_, wanted);
      gather();
    } while (wanted != Arming::all && needs_every_completion());
    return !must_wake();
  }

  std::vector<int> fds() const override {
    std::vector<int> fds{alarm_.get(), retries_.fd()};
    for (const Completions& completions : adapter_.completions) {
      fds.insert(fds.end(), {completions.fd(), completions.device().context->async_fd});
    }
    return fds;
  }

  void set_timeout(double seconds) override { adapter_.config.timeout_seconds = seconds; }

  void add_counters(Counters& counters) const override {
    counters["verbs.registrations"] = adapter_.registry->added();
    adapter_.tally.add_to(counters, adapter_.config.rails.size());
  }

  void close() override {
    stop();
    alarm_.close();
    retries_.close();
  }

 private:
  bool has_stopped() const { return adapter_.devices.empty(); }

  Ordering ordering() const {
    return adapter_.config.relaxed_ordering ? Ordering::relaxed : Ordering::strict;
  }

  VerbsLink& find_link(int peer) {
    std::unique_ptr<VerbsLink>& link = links_.at(peer);
    if (!link) {
      link = std::make_unique<VerbsLink>(adapter_, peer, sender_, busy_, retries_);
      if (has_stopped()) link->close();
    }
    return *link;
  }

  void stop() {
    for (const auto& link : links_) {
      if (link) link->close();
    }
    busy_.clear();
    adapter_.completions.clear();
    adapter_.registry->close();
    adapter_.devices.clear();  // a dead device's descriptors would stay readable
  }

  // A failure in `action` concerns a whole device.
  template <class Action>
  void guard(Action&& action) {
    try {
      action();
    } catch (const TransportError& error) {
      unreported_fault_ = error.what();
      stop();
    }
  }

  // Moves completions into the links' state, without calling any handler.
  bool gather() {
    const uint64_t before = adapter_.tally.completions;
    guard([&] {
      for (Completions& completions : adapter_.completions) {
        completions.drain([&](const ibv_wc& completion) {
          const WorkId id = WorkId::unpack(completion.wr_id);
          if (const auto& link = links_[id.peer]) link->on_completion(id, completion);
        });
      }
    });
    return adapter_.tally.completions != before;
  }

  void take_async_events(const Device& device) {
    ibv_async_event event;
    while (ibv().get_async_event(device.context.get(), &event) == 0) {
      const ibv_event_type type = event.event_type;
      const std::string reason = device.rail.device + " reports: " + ibv().event_type_str(type);
      ibv().ack_async_event(&event);  // first, since destroying its subject waits for this
      if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR) throw TransportError(reason);
      // A port that goes down may be back before the retries have run out.
      if (type != IBV_EVENT_QP_FATAL && type != IBV_EVENT_QP_REQ_ERR &&
          type != IBV_EVENT_QP_ACCESS_ERR) {
        continue;
      }
      for (const auto& link : links_) {
        if (link && link->uses(event.element.qp)) link->fail(reason);
      }
    }
  }

  bool needs_every_completion() const {
    return std::any_of(busy_.begin(), busy_.end(), std::mem_fn(&VerbsLink::needs_every_completion));
  }

  bool must_wake() const {
    return unreported_fault_ || std::any_of(busy_.begin(), busy_.end(), [&](VerbsLink* link) {
             return link->must_wake(wake_);
           });
  }

  // A backlog or a fault that arises after `arm` must still wake whoever sleeps on it.
  void keep_arming() {
    busy_.erase(std::remove_if(busy_.begin(), busy_.end(), std::mem_fn(&VerbsLink::retire_if_idle)),
                busy_.end());
    if (arming_ == Arming::solicited && needs_every_completion()) arm(wake_);
    if (must_wake() && !std::exchange(alarm_is_set_, true)) eventfd_write(alarm_.get(), 1);
  }

  Adapter adapter_;
  SetupSender sender_;
  std::vector<VerbsLink*> busy_;
  Retries retries_;
  std::vector<std::unique_ptr<VerbsLink>> links_;  // by rank
  std::optional<std::string> unreported_fault_;
  Wake wake_ = Wake::never;
  Arming arming_ = Arming::solicited;  // at least this on every queue, until an event comes
  // Readable for work that raised no completion event.
  Descriptor alarm_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd"};
  bool alarm_is_set_ = false;
};

}  // namespace

std::string library_problem() {
  try {
    ibv();
    return "";
  } catch (const TransportError& error) {
    return error.what();
  }
}

std::shared_ptr<Transport> open_transport(Config config) {
  const size_t lanes = config.rails.size() * config.queue_pairs;
  if (config.rails.size() > kMaxRails || lanes == 0 || lanes > kMaxLanes || !config.poll_batch) {
    throw TransportError("the number of devices, queue pairs or polled entries is out of range");
  }
  return std::make_shared<VerbsTransport>(std::move(config));
}

}  // namespace rdma::verbs

#else

namespace rdma::verbs {

std::string library_problem() {
  return "this build has no verbs, because the headers of libibverbs were missing; install "
         "libibverbs-dev (Debian, Ubuntu) or rdma-core-devel (Red Hat), then run scripts/setup "
         "again, or reinstall ssp-coll with pip's --no-cache-dir";
}

std::shared_ptr<Transport> open_transport(Config) { throw TransportError(library_problem()); }

}  // namespace rdma::verbs

#endif
