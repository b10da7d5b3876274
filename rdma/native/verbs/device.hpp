// One port of one RDMA device, and the completion queues on it.
#pragma once

#include "rdma/native/verbs/library.hpp"

#ifdef RDMA_HAS_VERBS

#include <vector>

#include "rdma/native/verbs/config.hpp"
#include "rdma/native/verbs/tally.hpp"
#include "rdma/native/verbs/wire.hpp"

namespace rdma::verbs {

struct Device {
  explicit Device(const Rail&);

  // Where the port's GID stands now: an address that was taken away while queue pairs used it
  // comes back at another index. Throws NoPath while it is away.
  uint8_t find_gid_index() const;

  const Rail rail;
  Owned<ibv_context> context;
  Owned<ibv_pd> domain;
  ibv_device_attr limits{};
  PortAddress address{};
  const std::string gid_kind;
};

// Which completions raise an event. Failed ones count as solicited.
enum class Arming { none, solicited, all };

// A completion queue that overruns is lost, and not every device can resize one. So queues are
// added, each twice as large as the last, as queue pairs reserve room.
class Completions {
 public:
  Completions(std::shared_ptr<Device>, const Config&, Tally&);

  // A queue that has room for `entries` more.
  ibv_cq* reserve(int entries);

  // Hands every waiting completion to `handle`. Credits and send slots bound their number.
  template <class Handler>
  void drain(Handler&& handle) {
    for (const Queue& queue : queues_) {
      size_t count;
      do {
        count = poll(queue);
        for (size_t i = 0; i < count; ++i) handle(batch_[i]);
      } while (count == batch_.size());
    }
  }

  // Skips queues that are armed enough already.
  void arm(Arming);
  // Empties the channel. Returns whether it held an event, which uses up the arming of its queue.
  bool take_events();
  int fd() const { return channel_->fd; }
  const Device& device() const { return *device_; }

 private:
  struct Queue {
    Owned<ibv_cq> cq;
    int room;
    Arming armed;
  };

  size_t poll(const Queue&);

  const std::shared_ptr<Device> device_;
  const int vector_;
  Tally& tally_;
  Owned<ibv_comp_channel> channel_;
  std::vector<Queue> queues_;
  std::vector<ibv_wc> batch_;
};

}  // namespace rdma::verbs

#endif
