// A collective's slots and mailboxes in GPU memory, and the path to each neighbour.
//
// The channel's host region has the same layout, and is only backed if some path is staged. So a
// neighbour need not know whether this rank's values are on a GPU. Notices stay in host memory.
//
// Whether CUDA IPC works shows only when it is tried: a peer's GPU may be hidden and yet reachable.
// So on one host each rank tries to map the other's slots, and tells it whether it must stage.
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
  bool nic_is_far;  // the way there leads through a CPU
};

class GpuMemory {
 public:
  // `annex` lays out the mailboxes that same-host senders need if they turn out to be staged.
  // Needs no lock.
  GpuMemory(const GpuOptions&, Group&, const Layout&, const Layout& annex);
  ~GpuMemory() { queue_->drain(); }

  const std::shared_ptr<Queue>& queue() const { return queue_; }
  const std::shared_ptr<std::byte>& slots() const { return slots_; }
  // What the NIC reads and writes, or null if it has to use the host region.
  const std::shared_ptr<rdma::Region>& registered() const { return registered_; }
  const std::map<int, size_t>& annex_inboxes() const { return annex_inboxes_; }
  size_t bytes() const { return bytes_; }
  // The paths in use, and why any is staged.
  std::string describe() const;

  // Offer::memory.
  std::string terms() const;
  // Returns what to tell each peer that waits to hear it: whether its slots are read in place.
  std::map<int, bool> connect(const Handshake&);
  void hear(int peer, bool reads_in_place);
  // After `connect`. False, and nothing is done, until every such peer has been heard.
  bool settle_paths(const std::shared_ptr<rdma::Region>& host);
  void let_go_of_peers();
  // For a job that closes: CUDA leaves it undefined to free memory that another process maps, so
  // the slots stay until this one exits unless each peer that could map them has said goodbye.
  void keep_slots_if_mapped(const ControlPlane&) const;

  // The caller may have written to a slot from buffer().
  void forget_staged() { last_staged_ = {}; }
  // Queues what it takes for `reader` to see what the kernels write there.
  void publish(int reader, size_t offset, size_t bytes);
  // Takes in bytes [begin, end) of a value, and returns the offset that `payload` needs for it.
  size_t admit(int sender, size_t offset, size_t mailbox, size_t begin, size_t end);
  [[gnu::cold]] std::byte* payload(int sender, size_t offset, size_t bytes) const;

 private:
  enum class Path { undecided, ipc, rdma, staged };
  struct Span {
    std::shared_ptr<std::byte> start;
    size_t bytes = 0;

    // Throws if a peer has named bytes outside it.
    std::byte* at(size_t offset, size_t length) const;
  };
  struct Route {
    bool same_host = false;
    Path in = Path::undecided;
    Path out = Path::undecided;
    std::string reason;  // for any staging
    Span arrivals;       // where kernels read this peer's values
    Span staging;        // where they are first, if they come through the host
    bool needs_pinning = false;
    std::shared_ptr<void> pinned;
  };

  // Returns how it was done, or else why it was not.
  std::string register_slots(bool nic_is_far);
  // Returns why CUDA IPC is not even tried, or nothing.
  std::string obstacle_to_ipc(const std::string& peer_terms) const;
  void open_in_place(Route&, const std::string& peer_terms);

  Group& group_;
  const Gpu& gpu_;
  const std::shared_ptr<Queue> queue_;
  const GpuDirect direct_;
  const std::map<int, size_t> annex_inboxes_;
  const size_t slot_bytes_;
  const size_t annex_bytes_;
  size_t bytes_;
  std::shared_ptr<std::byte> slots_;
  std::shared_ptr<rdma::Region> registered_;
  std::string registration_;
  std::optional<IpcHandle> handle_;
  std::map<int, Route> routes_;
  std::shared_ptr<rdma::Region> host_;
  std::shared_ptr<void> pinned_;
  std::tuple<size_t, size_t, uint64_t> last_staged_;
};

}  // namespace ssp::cuda
