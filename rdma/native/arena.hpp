// A rank's regions, carved from one sparse memfd: it has no name, so it ends with the job.
#pragma once

#include <mutex>
#include <unordered_map>

#include "rdma/native/descriptor.hpp"
#include "rdma/native/transport.hpp"

namespace rdma {

// Thread-safe, since a region can be dropped anywhere.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  Arena();

  // `registrar`, if any, is the transport that must know the memory. That backs all of it.
  std::shared_ptr<Region> allocate(size_t bytes, size_t committed, Transport* registrar = nullptr);
  // Null if the region has gone.
  std::shared_ptr<Region> find(uint64_t id);

  // For a region that lies elsewhere.
  uint64_t fresh_id() { return ++last_id_; }

  int fd() const { return file_.get(); }
  void add_counters(Counters&);
  // Regions keep their contents from here on, even once dropped: peers may still be reading.
  void close();

 private:
  class Block;

  // These need the mutex.
  uint64_t carve(uint64_t bytes);
  void give_back(uint64_t offset, uint64_t bytes);
  void back(std::byte* data, uint64_t offset, uint64_t bytes);
  void punch(uint64_t offset, uint64_t bytes);

  const Birthplace birthplace_;
  std::mutex mutex_;
  Descriptor file_;
  uint64_t file_bytes_ = 0;
  uint64_t committed_bytes_ = 0;
  uint64_t unchecked_bytes_ = 0;
  std::atomic<uint64_t> last_id_{0};
  std::map<uint64_t, uint64_t> free_;  // offset -> bytes; neighbours are merged
  std::unordered_map<uint64_t, std::weak_ptr<Region>> live_;
};

}  // namespace rdma
