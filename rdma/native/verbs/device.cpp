#include "rdma/native/verbs/device.hpp"

#ifdef RDMA_HAS_VERBS

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <fstream>

namespace rdma::verbs {
namespace {

constexpr int kFirstQueueEntries = 4095;  // drivers add one and round up to a power of two
constexpr size_t kCompletionBytes = 64;

void set_nonblocking(int fd) {
  if (fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK) != 0) {
    throw_failure("make an event channel non-blocking", errno);
  }
}

Owned<ibv_context> open_by_name(const std::string& name) {
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv().get_device_list(nullptr),
                                                                  ibv().free_device_list);
  if (!list) throw_failure("list the RDMA devices", errno);
  for (ibv_device** device = list.get(); *device; ++device) {
    if (name != ibv().get_device_name(*device)) continue;
    const std::string action = "open " + name;
    return own(ibv().open_device(*device), ibv().close_device, action.c_str());
  }
  throw TransportError("libibverbs does not see " + name +
                       "; install its driver (ibverbs-providers), load ib_uverbs, and in a "
                       "container pass /dev/infiniband in");
}

PortAddress query_address(ibv_context* context, const Rail& rail) {
  ibv_port_attr port{};
  // The exported function takes the older, shorter layout, which holds all that is read here.
  auto* compatible = reinterpret_cast<_compat_ibv_port_attr*>(&port);
  if (const int error = ibv().query_port(context, rail.port, compatible)) {
    throw_failure("query the port of " + rail.device, error);
  }
  ibv_gid gid{};
  if (ibv().query_gid(context, rail.port, rail.gid_index, &gid) != 0) {
    throw_failure("read the GID of " + rail.device, errno);
  }
  PortAddress address{};
  std::memcpy(address.gid, gid.raw, sizeof address.gid);
  address.max_message_bytes = port.max_msg_sz;
  address.lid = port.lid;
  address.mtu = port.active_mtu;
  address.is_roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  address.needs_global_route = address.is_roce || (port.flags & IBV_QPF_GRH_REQUIRED);
  return address;
}

// RoCE lists an address once for each of its versions, and older libraries have no verb for that.
std::string read_gid_kind(const ibv_context& context, int port, int index) {
  std::ifstream file(std::string(context.device->ibdev_path) + "/ports/" + std::to_string(port) +
                     "/gid_attrs/types/" + std::to_string(index));
  std::string kind;
  std::getline(file, kind);
  return kind;
}

}  // namespace

Device::Device(const Rail& chosen)
    : rail(chosen),
      context(open_by_name(rail.device)),
      domain(own(ibv().alloc_pd(context.get()), ibv().dealloc_pd, "make a protection domain")),
      address(query_address(context.get(), rail)),
      gid_kind(read_gid_kind(*context, rail.port, rail.gid_index)) {
  if (const int error = ibv().query_device(context.get(), &limits)) {
    throw_failure("query " + rail.device, error);
  }
  set_nonblocking(context->async_fd);
}

uint8_t Device::find_gid_index() const {
  for (int step = 0; step <= UINT8_MAX; ++step) {
    const uint8_t index = rail.gid_index + step;
    ibv_gid gid{};
    if (ibv().query_gid(context.get(), rail.port, index, &gid) == 0 &&
        std::memcmp(gid.raw, address.gid, sizeof address.gid) == 0 &&
        read_gid_kind(*context, rail.port, index) == gid_kind) {
      return index;
    }
  }
  throw NoPath(rail.device + " has lost its address, so no path leads from it");
}

Completions::Completions(std::shared_ptr<Device> device, const Config& config, Tally& tally)
    : device_(std::move(device)),
      vector_(config.rank % std::max(1, device_->context->num_comp_vectors)),
      tally_(tally),
      channel_(own(ibv().create_comp_channel(device_->context.get()), ibv().destroy_comp_channel,
                   "make a completion channel")),
      batch_(config.poll_batch) {
  set_nonblocking(channel_->fd);
  reserve(0);
}

ibv_cq* Completions::reserve(int entries) {
  if (queues_.empty() || queues_.back().room < entries) {
    const int wanted = queues_.empty() ? kFirstQueueEntries : 2 * queues_.back().cq->cqe + 1;
    const int size = std::max(entries, std::min(wanted, device_->limits.max_cqe));
    auto cq = own(ibv().create_cq(device_->context.get(), size, nullptr, channel_.get(), vector_),
                  ibv().destroy_cq, "make a completion queue", size * kCompletionBytes);
    const Arming others = queues_.empty() ? Arming::solicited : queues_.back().armed;
    queues_.push_back({std::move(cq), size, Arming::none});
    arm(std::max(others, Arming::solicited));
  }
  queues_.back().room -= entries;
  return queues_.back().cq.get();
}

size_t Completions::poll(const Queue& queue) {
  const int count = ibv_poll_cq(queue.cq.get(), static_cast<int>(batch_.size()), batch_.data());
  if (count < 0) throw TransportError("a completion queue of " + device_->rail.device + " failed");
  tally_.polls += count > 0;
  tally_.multi_completion_polls += count > 1;
  tally_.completions += count;
  return count;
}

void Completions::arm(Arming wanted) {
  for (Queue& queue : queues_) {
    if (queue.armed >= wanted) continue;
    if (const int error = ibv_req_notify_cq(queue.cq.get(), wanted == Arming::solicited)) {
      throw_failure("arm a completion queue of " + device_->rail.device, error);
    }
    queue.armed = wanted;
    ++tally_.arms;
  }
}

bool Completions::take_events() {
  const uint64_t before = tally_.events;
  ibv_cq* cq;
  void* unused;
  while (ibv().get_cq_event(channel_.get(), &cq, &unused) == 0) {
    ibv().ack_cq_events(cq, 1);
    ++tally_.events;
    for (Queue& queue : queues_) {
      if (queue.cq.get() == cq) queue.armed = Arming::none;
    }
  }
  return tally_.events != before;
}

}  // namespace rdma::verbs

#endif
