#include "ssp_coll/native/cuda/gpu_memory.hpp"

#include <algorithm>

namespace ssp::cuda {
namespace {

constexpr char kStaged[] = "staged through host memory, because ";
constexpr char kTurnedOff[] = "SSP_GPUDIRECT is off";

}  // namespace

GpuMemory::GpuMemory(const GpuOptions& options, rdma::Fabric& fabric, const Layout& layout,
                     const Layout& annex)
    : fabric_(fabric),
      gpu_(Gpu::at(options.index)),
      queue_(std::make_shared<Queue>(gpu_)),
      direct_(options.direct),
      annex_inboxes_(annex.inboxes),
      slot_bytes_(layout.bytes),
      annex_bytes_(annex.inbox_bytes),
      bytes_(Gpu::allocation_bytes(layout.bytes)),
      slots_(gpu_.allocate(layout.bytes)) {
  std::string registration;
  for (int peer : layout.neighbours) {
    const std::string transport = fabric.transport(peer);
    Route route{Path::staged, transport == "shm", "", slots_, slot_bytes_};
    if (transport == "verbs" && registration.empty()) registration = register_slots(fabric, bytes_);
    if (transport == "verbs" && registered_) {
      route.path = Path::rdma;
      route.description = "GPUDirect RDMA through " + registration;
    } else if (!route.same_host) {
      const std::string reason = transport == "tcp" ? "the transport is tcp" : registration;
      if (direct_ == GpuDirect::required) {
        throw rdma::TransportError("SSP_GPUDIRECT=require cannot be met: " + reason);
      }
      route.description = kStaged + reason;
    }
    routes_.emplace(peer, std::move(route));
  }
  Gpu::Scope scope(gpu_);
  IpcHandle handle;
  if (direct_ != GpuDirect::off && api().cuIpcGetMemHandle(&handle, pointer(slots_.get())) == 0) {
    handle_ = handle;
  }
}

std::string GpuMemory::register_slots(rdma::Fabric& fabric, size_t bytes) {
  if (direct_ == GpuDirect::off) return kTurnedOff;
  if (gpu_.facts().flush == Flush::unavailable) return "the GPU cannot flush a NIC's writes";
  Gpu::Scope scope(gpu_);
  const Pointer address = pointer(slots_.get());
  const unsigned on = 1;
  check(api().cuPointerSetAttribute(&on, kPointerSyncMemops, address), "prepare memory for RDMA");

  std::string dmabuf_problem = "the GPU's driver does not offer it";
  int fd = -1;
  if (gpu_.facts().dmabuf &&
      api().cuMemGetHandleForAddressRange(&fd, address, bytes, kHandleDmaBuf, 0) == 0) {
    const Descriptor exported(fd);
    try {
      registered_ = fabric.enroll_device(slots_, bytes, fd);
      return "dma-buf";
    } catch (const rdma::TransportError& error) {
      dmabuf_problem = error.what();
    }
  }
  try {
    registered_ = fabric.enroll_device(slots_, bytes, -1);
    return "nvidia-peermem";
  } catch (const rdma::TransportError& error) {
    return "the NIC takes GPU memory neither by dma-buf (" + dmabuf_problem +
           ") nor by nvidia-peermem (" + error.what() + ")";
  }
}

std::string GpuMemory::terms() const {
  Encoder terms;
  terms.put(uint8_t{handle_.has_value()}).put(handle_.value_or(IpcHandle{}));
  terms.put(uint64_t{slot_bytes_}).put(gpu_.facts().uuid);
  for (const std::string& uuid : gpu_.facts().reachable) terms.put(uuid);
  return std::string(terms.bytes());
}

// Both ends decide from the same two offers, and so decide alike.
std::string GpuMemory::open_in_place(Route& route, const std::string& peer_terms, bool reads) {
  if (direct_ == GpuDirect::off) return kTurnedOff;
  if (peer_terms.empty()) return "a peer's array is in host memory";
  Decoder terms(peer_terms);
  const bool exported = terms.get<uint8_t>();
  const auto handle = terms.get<IpcHandle>();
  const auto bytes = terms.get<uint64_t>();
  if (!exported || !handle_) return "CUDA IPC is not available to both ranks";

  const GpuFacts& own = gpu_.facts();
  const bool reachable = std::count(own.reachable.begin(), own.reachable.end(), terms.text());
  bool reached = false;
  while (!terms.empty()) reached |= terms.text() == own.uuid;
  if (!reachable || !reached)
    return "the ranks' GPUs have no peer access, or cannot see each other";
  route = {Path::ipc, true, "CUDA IPC", reads ? gpu_.open(handle) : nullptr, reads ? bytes : 0};
  return "";
}

void GpuMemory::connect(const Handshake& handshake, const std::shared_ptr<rdma::Region>& host) {
  std::shared_ptr<std::byte> annex;
  for (auto& [peer, route] : routes_) {
    if (route.same_host) {
      const bool reads = annex_inboxes_.count(peer);
      const std::string problem = open_in_place(route, handshake.offers.at(peer).memory, reads);
      if (problem.empty()) continue;
      if (reads && !annex) {
        annex = gpu_.allocate(annex_bytes_);
        bytes_ += Gpu::allocation_bytes(annex_bytes_);
      }
      route = {Path::staged, true, kStaged + problem, annex, reads ? annex_bytes_ : 0};
      const rdma::RegionKey& key = handshake.offers.at(peer).address.region;
      route.unpinned = fabric_.link(peer).map(key);
      route.host_bytes = key.size;
    }
    if (route.path == Path::staged && !host_) {
      host->commit(host->size());
      bytes_ += host->size();
      pinned_ = gpu_.pin({host, host->data()}, host->size());
      host_ = host;
    }
  }
}

void GpuMemory::let_go_of_peers() {
  queue_->try_finish();
  for (auto& [peer, route] : routes_) {
    route.arrivals.reset();
    route.arrival_bytes = 0;
    // The peer may next put other pages at this address, and copies would still read the old ones.
    route.pinned.reset();
  }
}

void GpuMemory::keep_slots_if_mapped(const ControlPlane& control) const {
  const bool mapped = std::any_of(routes_.begin(), routes_.end(), [&](const auto& entry) {
    const auto& [peer, route] = entry;
    // A peer may have connected before this rank has.
    const bool in_place = route.path == Path::ipc || route.description.empty();
    return handle_ && in_place && !control.said_goodbye(peer);
  });
  if (mapped) new std::shared_ptr<std::byte>(slots_);
}

void GpuMemory::publish(int reader, size_t offset, size_t bytes) {
  // One copy serves all the readers of a value, who may already be reading it.
  const std::tuple staging{offset, bytes, queue_->launches()};
  if (bytes > 0 && routes_.at(reader).path == Path::staged && staging != last_staged_) {
    queue_->copy_to_host(host_->data() + offset, slots_.get() + offset, bytes);
    last_staged_ = staging;
  }
  queue_->finish();
}

std::byte* GpuMemory::payload(int sender, size_t offset, size_t bytes) const {
  const Route& route = routes_.at(sender);
  if (offset > route.arrival_bytes || bytes > route.arrival_bytes - offset) {
    throw rdma::TransportError("a notice points outside its GPU memory");
  }
  return route.arrivals.get() + offset;
}

std::string GpuMemory::describe() const {
  std::set<std::string> paths;
  for (const auto& [peer, route] : routes_) {
    paths.insert(route.description.empty() ? "not connected yet" : route.description);
  }
  std::string text;
  for (const std::string& path : paths) text += (text.empty() ? "" : "; ") + path;
  return text.empty() ? "on one GPU, with no peers" : text;
}

}  // namespace ssp::cuda
