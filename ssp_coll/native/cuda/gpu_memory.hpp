// A collective's slots and mailboxes in GPU memory, and the path to each neighbour.
//
// The channel's host region has the same layout, and is only backed if some path is staged. So a
// neighbour need not know whether this rank's values are on a GPU. Notices stay in host memory.
#pragma once

#include <map>

#include "ssp_coll/native/allreduce/layout.hpp"
#include "ssp_coll/native/cuda/gpu_arithmetic.hpp"
#include "ssp_coll/native/engine/channel.hpp"

namespace ssp::cuda {

enum class GpuDirect { automatic, required, off };

struct GpuOptions {
  int index;
  Kernels kernels;
  GpuDirect direct;
};

class GpuMemory {
 public:
  // `annex` lays out the mailboxes that same-host senders need if they turn out to be staged.
  GpuMemory(const GpuOptions&, rdma::Fabric&, const Layout&, const Layout& annex);
  ~GpuMemory() { queue_->try_finish(); }

  const std::shared_ptr<Queue>& gpu() const { return queue_; }
  const std::shared_ptr<std::byte>& slots() const { return slots_; }
  // What the NIC reads and writes, or null if it has to use the host region.
  const std::shared_ptr<rdma::Region>& registered() const { return registered_; }
  const std::map<int, size_t>& annex_inboxes() const { return annex_inboxes_; }
  size_t bytes() const { return bytes_; }
  // The paths in use, and why any is staged.
  std::string describe() const;

  // Offer::memory.
  std::string terms() const;
  void connect(const Handshake&, const std::shared_ptr<rdma::Region>& host);
  void let_go_of_peers();
  // For a job that closes: CUDA leaves it undefined to free memory that another process maps, so
  // the slots stay until this one exits unless each peer that could map them has said goodbye.
  void keep_slots_if_mapped(const ControlPlane&) const;

  // The caller may have written to a slot from buffer().
  void forget_staged() { last_staged_ = {}; }
  // Makes what the kernels have written there readable by `reader`.
  [[gnu::cold]] void publish(int reader, size_t offset, size_t bytes);
  // Takes in bytes [begin, end) of a value, and returns the offset that `payload` needs for it.
  // `on_host` gives the value's place in host memory, and is called only if it is there.
  template <class OnHost>
  [[gnu::cold]] size_t admit(int sender, size_t offset, size_t mailbox, size_t begin, size_t end,
                             const OnHost& on_host) {
    Route& route = routes_.at(sender);
    if (route.path == Path::rdma) queue_->note_remote_write();
    if (route.path != Path::staged) return offset;
    if (end > begin) {
      // Only now, since pinning would back the pages before their owner has asked for room.
      if (route.unpinned) route.pinned = gpu_.pin(std::move(route.unpinned), route.host_bytes);
      queue_->copy_to_device(payload(sender, mailbox, end) + begin, on_host() + begin, end - begin);
    }
    return mailbox;
  }
  [[gnu::cold]] std::byte* payload(int sender, size_t offset, size_t bytes) const;

 private:
  enum class Path { ipc, rdma, staged };
  struct Route {
    Path path;
    bool same_host;
    std::string description;
    std::shared_ptr<std::byte> arrivals;  // where this peer's values are read
    size_t arrival_bytes;
    // The host region of a peer on this host that is staged.
    std::shared_ptr<const std::byte> unpinned = nullptr;
    std::shared_ptr<void> pinned = nullptr;
    size_t host_bytes = 0;
  };

  // Returns why it failed, or else how it was done.
  std::string register_slots(rdma::Fabric&, size_t bytes);
  // Returns why it cannot be done, or nothing.
  std::string open_in_place(Route&, const std::string& peer_terms, bool reads);

  rdma::Fabric& fabric_;
  const Gpu& gpu_;
  const std::shared_ptr<Queue> queue_;
  const GpuDirect direct_;
  const std::map<int, size_t> annex_inboxes_;
  const size_t slot_bytes_;
  const size_t annex_bytes_;
  size_t bytes_;
  std::shared_ptr<std::byte> slots_;
  std::shared_ptr<rdma::Region> registered_;
  std::optional<IpcHandle> handle_;
  std::map<int, Route> routes_;
  std::shared_ptr<rdma::Region> host_;
  std::shared_ptr<void> pinned_;
  std::tuple<size_t, size_t, uint64_t> last_staged_;
};

}  // namespace ssp::cuda
