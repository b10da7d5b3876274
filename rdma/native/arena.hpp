// A rank's regions, carved from one sparse memfd: it has no name, so it ends with the job.
#pragma once

#include <mutex>
#include <unordered_map>

#include "rdma/native/descriptor.hpp"
#include "rdma/native/pool.hpp"
#include "rdma/native/transport.hpp"

namespace rdma {

// Thread-safe. Backing and freeing memory are slow, so neither happens under a mutex of the arena.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  Arena();

  // `registrar`, if any, is the transport that must know the memory. That backs all of it.
  std::shared_ptr<Region> allocate(size_t bytes, size_t committed, Transport* registrar = nullptr);
  // The same, but a small region shares a slab with others.
  std::shared_ptr<Region> allocate_pooled(size_t bytes, size_t committed, Transport* registrar);
  // Null if the region has gone.
  std::shared_ptr<Region> find(uint64_t id);

  // For a region that lies elsewhere.
  uint64_t fresh_id() { return ++last_id_; }

  // Not at the same time as `close`.
  int fd() const { return file_ ? file_->get() : -1; }
  void add_counters(Counters&);
  // Regions keep their contents from here on, even once dropped: peers may still be reading.
  void close();

 private:
  class Block;

  // Keeps the descriptor open for a call that is under way. Null once the arena is closed.
  std::shared_ptr<const Descriptor> hold_file();
  // The same, but throws TransportError in place of null. `action` follows "cannot".
  std::shared_ptr<const Descriptor> require_file(const char* action);
  void forget(uint64_t id);
  uint64_t carve(const Descriptor& file, uint64_t bytes);
  void give_back(uint64_t offset, uint64_t bytes);
  void add_gap(uint64_t offset, uint64_t bytes);
  void check_headroom(uint64_t step, uint64_t needed);

  const Birthplace birthplace_;
  std::atomic<uint64_t> file_bytes_{0};
  std::atomic<uint64_t> committed_bytes_{0};
  std::atomic<uint64_t> unchecked_bytes_{0};
  std::atomic<uint64_t> last_id_{0};

  // Growing the file can wait for another thread's commit, so `find` does not share this one.
  std::mutex gaps_mutex_;
  std::map<uint64_t, uint64_t> gaps_;  // offset -> bytes; neighbours are merged

  Pool plain_pool_, registered_pool_;

  std::mutex mutex_;
  std::shared_ptr<const Descriptor> file_;
  std::unordered_map<uint64_t, std::weak_ptr<Region>> live_;
};

}  // namespace rdma
