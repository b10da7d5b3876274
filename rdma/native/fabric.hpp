// One-sided memory between the ranks of a job. This header is all that a user of the layer sees.
//
// The caller holds one lock around a fabric and its links, and nothing under it waits for a peer.
// The calls marked "needs no lock" can take seconds. Any thread may make them at any time, also
// during `close` and each other, and they hold nothing for long that the locked calls need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace rdma {

inline constexpr size_t kMaxNoticeBytes = 120;
inline constexpr size_t kMaxControlBytes = size_t{16} << 20;
inline constexpr size_t kMaxRails = 4;

// A limit of this host. The message gives the need, the limit and the fix.
struct ResourceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A fault of the fabric, or a request outside a region.
struct TransportError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a peer needs to reach a region. It travels as plain bytes.
struct RegionKey {
  uint64_t id = 0;  // never reused within a rank
  uint64_t size = 0;
  uint64_t arena_offset = 0;       // shm
  uint64_t address = 0;            // verbs
  uint32_t rkeys[kMaxRails] = {};  // verbs, one for each device in use
};

// Page-aligned, zeroed memory that peers can reach. It may outlive its fabric, and its last
// reference may be dropped on any thread without the lock.
class Region {
 public:
  virtual ~Region() = default;
  // Backs the first `bytes` with memory, so that touching them cannot fail. Throws ResourceError,
  // or TransportError if the fabric closes first. Needs no lock.
  virtual void commit(size_t bytes) = 0;
  // True for GPU memory (see Fabric::enroll_device), which host code must never dereference.
  virtual bool on_device() const { return false; }
  // The file that has this memory at the key's arena_offset, or -1.
  virtual int file() const { return -1; }
  std::byte* data() const { return data_; }
  size_t size() const { return key_.size; }
  const RegionKey& key() const { return key_; }

 protected:
  std::byte* data_ = nullptr;
  RegionKey key_;
};

// The data path to one peer. Writes and notices are queued, and leave in order at Fabric::flush.
class Link {
 public:
  virtual ~Link() = default;

  // "shm", "verbs" or "tcp".
  virtual const char* transport() const = 0;
  // True if the peer's regions can be read in place, with `map`.
  virtual bool shares_memory() const { return false; }
  // A read-only view of a peer's region. Like a Region, it may outlive the fabric.
  virtual std::shared_ptr<const std::byte> map(const RegionKey&) {
    throw TransportError("this link cannot map a peer's memory");
  }

  // Copies into a peer's region, after checking both ranges. The source must stay unchanged,
  // and the caller must keep it, until the peer has seen a later notice or will read no more.
  // Two writes to the same bytes are ordered only once the peer has seen a notice between them.
  virtual void write(const std::shared_ptr<Region>& source, size_t source_offset,
                     const RegionKey& target, size_t target_offset, size_t bytes) = 0;

  // The flag: 1 to kMaxNoticeBytes that the peer sees once all earlier writes on this link, and
  // all earlier stores to a region that it maps, are visible. Never refused: a notice that the
  // peer has no room for waits here, and the link wakes the peer to make room.
  virtual void notify(std::string_view notice, bool urgent) = 0;

  // A hint that a notice will follow within a microsecond.
  virtual void prepare_to_notify() {}

  // Bytes of writes that have not left this host yet.
  virtual size_t backlog() const = 0;
};

// Handlers may queue writes, notices and control messages. They do not poll, flush or throw.
// The bytes have no alignment and are valid only during the call.
class Receiver {
 public:
  virtual void on_notice(int peer, std::string_view notice) = 0;
  virtual void on_control(int peer, std::string_view message) = 0;
  // Nothing more can come from the peer: its connection ended, or that of a rank on the way to it,
  // which is reported first. Comes once, after every control message that arrived.
  virtual void on_disconnect(int peer, const std::string& reason) = 0;
  // The data path to a peer failed (-1: to all peers). What is queued for it later is dropped.
  virtual void on_fault(int peer, const std::string& reason) = 0;

 protected:
  ~Receiver() = default;
};

// Which notices must make Fabric::fd readable. It may also become readable for less.
enum class Wake : uint32_t { never, urgent, always };

using Counters = std::map<std::string, uint64_t>;

class Fabric {
 public:
  virtual ~Fabric() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // A region for exchanges with `peers`, of which the first `committed` bytes are backed at once.
  // Throws as Region::commit does. Needs no lock.
  virtual std::shared_ptr<Region> allocate(size_t bytes, size_t committed,
                                           const std::vector<int>& peers) = 0;
  // The same, but a small region shares its mapping and registration with others. So the NIC may
  // still take a write to it once it is gone: the caller must know that none is under way.
  virtual std::shared_ptr<Region> allocate_pooled(size_t bytes, size_t committed,
                                                  const std::vector<int>& peers) = 0;

  // A region over the caller's GPU memory, which it keeps alive. Only verbs links can write from
  // or to it. `dmabuf_fd` stays the caller's; -1 registers the address instead (nvidia-peermem).
  // A refusal, or a fabric without verbs, throws TransportError and harms nothing. Needs no lock.
  virtual std::shared_ptr<Region> enroll_device(std::shared_ptr<std::byte> memory, size_t bytes,
                                                int dmabuf_fd) = 0;

  // What `link(peer).transport()` would give, without connecting. Needs no lock.
  virtual const char* transport(int peer) const = 0;

  // Connects on first use, by either side, and queues until it has.
  virtual Link& link(int peer) = 0;

  // Queues a message on the pair's socket if it has one or has a link, and else along the overlay.
  // Control messages from one rank to another keep their order, also with those to all. They
  // always wake the peer, and have no order relative to notices.
  virtual void send_control(int peer, std::string_view message) = 0;
  // The same to every peer, at the cost of one message for each neighbour in the overlay.
  virtual void send_control_to_all(std::string_view message) = 0;

  // Sends what was queued, with one doorbell for each peer. Nearly free when nothing was.
  virtual void flush() = 0;

  // Delivers a bounded batch of notices and moves backlogs on. Makes no system call on shm or
  // verbs, so it can be spun on. Returns whether anything happened.
  virtual bool poll(Receiver&) = 0;

  // Serves whatever made `fd` readable: doorbells, completion events and sockets.
  virtual bool poll_events(Receiver&) = 0;

  // Says what must wake this rank from now on. Control messages, disconnects, faults and room for
  // a backlog always do. Returns false if something that should wake it is already waiting: poll,
  // then arm again. One wake-up may use the arming up. On shm it costs no system call.
  virtual bool arm(Wake) = 0;

  // Readable, level-triggered, while poll_events has work. Any thread may wait on it.
  virtual int fd() const = 0;

  // True once every control message has been handed to the kernel, or its peer is gone.
  virtual bool control_drained() const = 0;

  // Replaces the job's timeout, half of which a peer's host or port may stay silent.
  virtual void set_timeout(double seconds) = 0;

  // Running totals, named like "verbs.inline_posts".
  virtual Counters counters() const = 0;

  // Closes every connection and descriptor. A second call is harmless.
  virtual void close() = 0;
};

}  // namespace rdma
