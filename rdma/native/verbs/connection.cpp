#include "rdma/native/verbs/connection.hpp"

#ifdef RDMA_HAS_VERBS

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace rdma::verbs {
namespace {

constexpr uint32_t kPacketNumberMask = 0xffffff;
constexpr size_t kBothRingsBytes = 2 * kRingBytes;

uint32_t random_packet_number() { return std::random_device()() & kPacketNumberMask; }

std::byte* map_rings(int numa_node) {
  void* pages =
      mmap(nullptr, kBothRingsBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw_failure("allocate a notice ring", errno, kBothRingsBytes);
  prefer_node(static_cast<std::byte*>(pages), kBothRingsBytes, numa_node);
  return static_cast<std::byte*>(pages);
}

std::string network_of(const PortAddress& port) {
  constexpr uint8_t kMappedIpv4[12] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  if (!port.is_roce) return "InfiniBand";
  return std::memcmp(port.gid, kMappedIpv4, 12) == 0 ? "RoCE over IPv4" : "RoCE over IPv6";
}

void check_compatible(const Device& device, const PortAddress& remote) {
  if (remote.mtu < IBV_MTU_256 || remote.max_message_bytes < kSlotBytes) {
    throw TransportError("the peer's port details are malformed");
  }
  if (network_of(device.address) != network_of(remote)) {
    throw TransportError(device.rail.device + " is on " + network_of(device.address) +
                         " and its peer on " + network_of(remote) +
                         "; choose with SSP_IB_DEVICE and SSP_IB_GID_INDEX");
  }
}

}  // namespace

void Connection::Unmap::operator()(std::byte* pages) const { munmap(pages, kBothRingsBytes); }

Connection::Connection(Adapter& adapter, uint32_t peer)
    : adapter_(adapter),
      first_packet_(random_packet_number()),
      rings_(map_rings(adapter.config.numa_node)),
      registration_(
          Registration::of_host(adapter.devices, rings_.get(), kBothRingsBytes, Ordering::strict)) {
  while (made_.size() < adapter.devices.size() * adapter.config.queue_pairs) {
    made_.push_back(std::make_unique<Lane>(adapter, peer, made_.size()));
  }
  ++adapter.tally.peers;
}

Hello Connection::hello() const {
  Hello hello{};
  hello.version = kWireVersion;
  hello.rails = adapter_.devices.size();
  hello.queue_pairs = adapter_.config.queue_pairs;
  hello.first_packet = first_packet_;
  hello.ring_address = reinterpret_cast<uintptr_t>(rings_.get());
  for (size_t rail = 0; rail < hello.rails; ++rail) {
    hello.ring_keys[rail] = registration_.remote_keys[rail];
    hello.ports[rail] = adapter_.devices[rail]->address;
  }
  for (size_t i = 0; i < made_.size(); ++i) hello.queue_pair_numbers[i] = made_[i]->number();
  return hello;
}

void Connection::connect(const Hello& remote) {
  const uint32_t remote_lanes = remote.rails * remote.queue_pairs;
  if (remote.version != kWireVersion || remote.rails > kMaxRails || remote_lanes == 0 ||
      remote_lanes > kMaxLanes) {
    throw TransportError("the peer's queue pair details are malformed or of another version");
  }
  remote_ = remote;
  std::vector<Lane*> connected;
  for (uint32_t index = 0; index < made_.size(); ++index) {
    Lane& lane = *made_[index];
    const uint32_t turn = index / adapter_.devices.size();
    if (lane.rail() >= remote.rails || turn >= remote.queue_pairs) continue;
    const Device& device = *adapter_.devices[lane.rail()];
    const PortAddress& port = remote.ports[lane.rail()];
    check_compatible(device, port);
    lane.connect(port, remote.queue_pair_numbers[turn * remote.rails + lane.rail()], first_packet_,
                 remote.first_packet & kPacketNumberMask);
    max_message_bytes_ =
        std::min({max_message_bytes_, device.address.max_message_bytes, port.max_message_bytes});
    positions_[index] = connected.size();
    connected.push_back(&lane);
  }
  connected_ = std::move(connected);
}

Resume Connection::renew() {
  Resume resume{};
  for (size_t position = 0; position < connected_.size(); ++position) {
    connected_[position]->renew();
    resume.immediates[position] = connected_[position]->immediates_received();
  }
  first_packet_ = random_packet_number();
  resume.hello = hello();
  return resume;
}

Transfer Connection::slot_transfer(const Lane& lane, uint32_t slot, uint32_t bytes) {
  return {outgoing_slot(slot), bytes, registration_.local_keys[lane.rail()],
          remote_.ring_address + offset(slot), remote_.ring_keys[lane.rail()]};
}

}  // namespace rdma::verbs

#endif
