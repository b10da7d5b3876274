#include "ssp_coll/native/cuda/gpu_memory.hpp"

#include <algorithm>
#include <utility>

namespace ssp::cuda {
namespace {

constexpr char kTurnedOff[] = "SSP_GPUDIRECT is off";
constexpr char kUnmapped[] = "one rank's GPU cannot reach the other's";

}  // namespace

GpuMemory::GpuMemory(const GpuOptions& options, Group& group, const Layout& layout,
                     const Layout& annex)
    : group_(group),
      gpu_(Gpu::at(options.index)),
      queue_(std::make_shared<Queue>(gpu_)),
      direct_(options.direct),
      annex_inboxes_(annex.inboxes),
      slot_bytes_(layout.bytes),
      annex_bytes_(annex.inbox_bytes),
      bytes_(Gpu::allocation_bytes(layout.bytes)),
      slots_(gpu_.allocate(layout.bytes)) {
  for (int peer : layout.neighbours) {
    const std::string transport = group.transport(peer);
    Route& route = routes_[peer];
    route.same_host = transport == "shm";
    if (route.same_host) continue;
    const bool on_verbs = transport == "verbs";
    if (on_verbs && registration_.empty()) registration_ = register_slots(options.nic_is_far);
    route.arrivals = {slots_, slot_bytes_};
    route.in = route.out = on_verbs && registered_ ? Path::rdma : Path::staged;
    if (route.in == Path::rdma) continue;
    route.reason = on_verbs ? registration_ : "the transport is " + transport;
    if (direct_ == GpuDirect::required) {
      throw rdma::TransportError("SSP_GPUDIRECT=require cannot be met: " + route.reason);
    }
  }
  Gpu::Scope scope(gpu_);
  IpcHandle handle;
  if (direct_ != GpuDirect::off && api().cuIpcGetMemHandle(&handle, pointer(slots_.get())) == 0) {
    handle_ = handle;
  }
}

std::string GpuMemory::register_slots(bool nic_is_far) {
  if (direct_ == GpuDirect::off) return kTurnedOff;
  // Many CPUs pass traffic between PCI devices slowly, or not at all.
  if (nic_is_far && direct_ == GpuDirect::automatic) {
    return "the GPU and the NIC share no PCI switch (SSP_GPUDIRECT=require overrides that)";
  }
  if (gpu_.facts().flush == Flush::unavailable) return "the GPU cannot flush a NIC's writes";
  Gpu::Scope scope(gpu_);
  const Pointer address = pointer(slots_.get());
  const unsigned on = 1;
  check(api().cuPointerSetAttribute(&on, kPointerSyncMemops, address), "prepare memory for RDMA");

  std::string dmabuf_problem = "the GPU's driver does not offer it";
  int fd = -1;
  if (gpu_.facts().dmabuf &&
      api().cuMemGetHandleForAddressRange(&fd, address, bytes_, kHandleDmaBuf, 0) == 0) {
    const Descriptor exported(fd);
    try {
      registered_ = group_.enroll_device(slots_, bytes_, fd);
      return "dma-buf";
    } catch (const rdma::TransportError& error) {
      dmabuf_problem = error.what();
    }
  }
  try {
    registered_ = group_.enroll_device(slots_, bytes_, -1);
    return "nvidia-peermem";
  } catch (const rdma::TransportError& error) {
    return "the NIC takes GPU memory neither by dma-buf (" + dmabuf_problem +
           ") nor by nvidia-peermem (" + error.what() + ")";
  }
}

std::string GpuMemory::terms() const {
  Encoder terms;
  terms.put(uint8_t{handle_.has_value()}).put(handle_.value_or(IpcHandle{}));
  return std::string(terms.put(uint64_t{slot_bytes_}).bytes());
}

// Both ends decide from the same two offers, and so decide alike.
std::string GpuMemory::obstacle_to_ipc(const std::string& peer_terms) const {
  if (direct_ == GpuDirect::off) return kTurnedOff;
  if (peer_terms.empty()) return "a peer's array is in host memory";
  const bool exported = Decoder(peer_terms).get<uint8_t>();
  return exported && handle_ ? "" : "CUDA IPC is not available to both ranks";
}

void GpuMemory::open_in_place(Route& route, const std::string& peer_terms) {
  Decoder terms(peer_terms);
  terms.get<uint8_t>();
  const auto handle = terms.get<IpcHandle>();
  try {
    route.arrivals = {gpu_.open(handle), terms.get<uint64_t>()};
  } catch (const Error& error) {
    route.in = Path::staged;
    route.reason = std::string(kUnmapped) + ": " + error.what();
  }
}

std::map<int, bool> GpuMemory::connect(const Handshake& handshake) {
  std::map<int, bool> in_place;
  std::shared_ptr<std::byte> annex;
  for (auto& [peer, route] : routes_) {
    if (!route.same_host) continue;
    const Offer& offer = handshake.offers.at(peer);
    const bool reads = annex_inboxes_.count(peer);
    route.reason = obstacle_to_ipc(offer.memory);
    if (route.reason.empty()) {
      route.in = Path::ipc;
      if (reads) open_in_place(route, offer.memory);
      in_place[peer] = route.in == Path::ipc;
    } else {
      route.in = route.out = Path::staged;
    }
    if (!reads || route.in == Path::ipc) continue;
    if (!annex) {
      annex = gpu_.allocate(annex_bytes_);
      bytes_ += Gpu::allocation_bytes(annex_bytes_);
    }
    const rdma::RegionKey& region = offer.address.region;
    route.arrivals = {annex, annex_bytes_};
    route.staging = {std::const_pointer_cast<std::byte>(group_.link(peer).map(region)),
                     region.size};
    route.needs_pinning = true;
  }
  return in_place;
}

void GpuMemory::hear(int peer, bool reads_in_place) {
  routes_.at(peer).out = reads_in_place ? Path::ipc : Path::staged;
}

bool GpuMemory::settle_paths(const std::shared_ptr<rdma::Region>& host) {
  auto undecided = [](const auto& entry) { return entry.second.out == Path::undecided; };
  if (std::any_of(routes_.begin(), routes_.end(), undecided)) return false;
  const Span whole{{host, host->data()}, host->size()};
  for (auto& [peer, route] : routes_) {
    if (route.out != Path::staged) continue;
    if (route.reason.empty()) route.reason = kUnmapped;
    if (!route.same_host) route.staging = whole;
    if (host_) continue;
    host->commit(whole.bytes);
    bytes_ += whole.bytes;
    pinned_ = gpu_.pin(whole.start, whole.bytes);
    host_ = host;
  }
  return true;
}

void GpuMemory::let_go_of_peers() {
  queue_->drain();
  for (auto& [peer, route] : routes_) {
    route.arrivals = route.staging = {};
    // The peer may next put other pages at this address, and copies would still read the old ones.
    route.pinned.reset();
  }
}

void GpuMemory::keep_slots_if_mapped(const ControlPlane& control) const {
  const bool mapped = std::any_of(routes_.begin(), routes_.end(), [&](const auto& entry) {
    const auto& [peer, route] = entry;
    const bool in_place = route.out == Path::ipc || route.out == Path::undecided;
    return handle_ && in_place && !control.said_goodbye(group_.job_rank(peer));
  });
  if (mapped) new std::shared_ptr<std::byte>(slots_);
}

void GpuMemory::publish(int reader, size_t offset, size_t bytes) {
  // One copy serves all the readers of a value, who may already be reading it.
  const std::tuple staging{offset, bytes, queue_->launches()};
  if (bytes > 0 && routes_.at(reader).out == Path::staged && staging != last_staged_) {
    queue_->copy_to_host(host_->data() + offset, slots_.get() + offset, bytes);
    last_staged_ = staging;
  }
}

size_t GpuMemory::admit(int sender, size_t offset, size_t mailbox, size_t begin, size_t end) {
  Route& route = routes_.at(sender);
  if (route.in == Path::rdma) queue_->note_remote_write();
  if (route.in != Path::staged) return offset;
  // Only now, since pinning would back the peer's pages before it has asked for room.
  if (std::exchange(route.needs_pinning, false)) {
    route.pinned = gpu_.pin(route.staging.start, route.staging.bytes);
  }
  if (end > begin) {
    queue_->copy_to_device(route.arrivals.at(mailbox, end) + begin,
                           route.staging.at(offset, end) + begin, end - begin);
  }
  return mailbox;
}

std::byte* GpuMemory::payload(int sender, size_t offset, size_t bytes) const {
  return routes_.at(sender).arrivals.at(offset, bytes);
}

std::byte* GpuMemory::Span::at(size_t offset, size_t length) const {
  if (offset > bytes || length > bytes - offset) {
    throw rdma::TransportError("a notice points outside its memory");
  }
  return start.get() + offset;
}

std::string GpuMemory::describe() const {
  std::set<std::string> paths;
  for (const auto& [peer, route] : routes_) {
    paths.insert(route.out == Path::undecided ? "not connected yet"
                 : !route.reason.empty() ? "staged through host memory, because " + route.reason
                 : route.same_host       ? "CUDA IPC"
                                         : "GPUDirect RDMA through " + registration_);
  }
  std::string text;
  for (const std::string& path : paths) text += (text.empty() ? "" : "; ") + path;
  return text.empty() ? "on one GPU, with no peers" : text;
}

}  // namespace ssp::cuda
