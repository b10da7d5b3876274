#include "rdma/native/arena.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "rdma/native/limits.hpp"
#include "rdma/native/mapping.hpp"

namespace rdma {
namespace {

// Reading the limits costs more than backing a few pages.
constexpr uint64_t kCheckEveryBytes = uint64_t{1} << 20;
// Ranks on one host commit at the same time, so each looks at what is left again after a step.
constexpr uint64_t kCommitStepBytes = uint64_t{16} << 20;
constexpr uint64_t kMaxRegionBytes = uint64_t{1} << 46;

}  // namespace

class Arena::Block final : public Region {
 public:
  Block(std::shared_ptr<Arena> arena, size_t bytes)
      : arena_(std::move(arena)), span_(round_up(std::max<size_t>(bytes, 1), page_size())) {
    std::lock_guard lock(arena_->mutex_);
    key_.id = arena_->fresh_id();
    key_.size = bytes;
    key_.arena_offset = arena_->carve(span_);
    try {
      mapping_ = map_shared(arena_->fd(), key_.arena_offset, span_);
    } catch (...) {
      arena_->give_back(key_.arena_offset, span_);
      throw;
    }
    data_ = mapping_.get();
  }

  ~Block() override {
    if (arena_->birthplace_.forked()) {
      // The pages and their registration are the parent's.
      new std::shared_ptr<void>(std::move(enrolment_));
      return;
    }
    enrolment_.reset();
    std::lock_guard lock(arena_->mutex_);
    arena_->live_.erase(key_.id);
    arena_->committed_bytes_ -= committed_;
    arena_->punch(key_.arena_offset, span_);
    arena_->give_back(key_.arena_offset, span_);
  }

  void commit(size_t bytes) override {
    if (bytes > size()) {
      throw TransportError("cannot commit " + std::to_string(bytes) + " bytes of a region of " +
                           std::to_string(size()));
    }
    if (bytes <= committed_) return;
    const size_t more = round_up(bytes, page_size()) - committed_;
    {
      std::lock_guard lock(arena_->mutex_);
      arena_->back(data_ + committed_, key_.arena_offset + committed_, more);
    }
    prefault_for_writing(data_ + committed_, more);
    committed_ += more;
  }

  int file() const override { return arena_->fd(); }

  void enroll(Transport& registrar) { enrolment_ = registrar.enroll(data_, key_); }

 private:
  const std::shared_ptr<Arena> arena_;
  const size_t span_;
  size_t committed_ = 0;
  std::shared_ptr<std::byte> mapping_;
  std::shared_ptr<void> enrolment_;
};

Arena::Arena()
    : file_(memfd_create("rdma-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory") {
  // Shrinking it would raise SIGBUS in whoever maps it.
  if (fcntl(fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) throw_errno("seal shared memory");
}

std::shared_ptr<Region> Arena::allocate(size_t bytes, size_t committed, Transport* registrar) {
  if (!file_) throw TransportError("cannot allocate a region: the fabric is closed");
  if (bytes > kMaxRegionBytes) throw_mapping_refused(bytes, ENOMEM);
  auto block = std::make_shared<Block>(shared_from_this(), bytes);
  block->commit(committed);
  if (registrar) {
    block->commit(bytes);
    block->enroll(*registrar);
  }
  std::lock_guard lock(mutex_);
  live_.emplace(block->key().id, block);
  return block;
}

std::shared_ptr<Region> Arena::find(uint64_t id) {
  std::lock_guard lock(mutex_);
  const auto found = live_.find(id);
  return found == live_.end() ? nullptr : found->second.lock();
}

void Arena::add_counters(Counters& counters) {
  if (birthplace_.forked()) return;
  std::lock_guard lock(mutex_);
  counters["arena.regions"] = live_.size();
  counters["arena.reserved_bytes"] = file_bytes_;
  counters["arena.committed_bytes"] = committed_bytes_;
}

void Arena::close() {
  if (birthplace_.forked()) return;
  std::lock_guard lock(mutex_);
  file_.close();
}

uint64_t Arena::carve(uint64_t bytes) {
  auto gap = std::find_if(free_.begin(), free_.end(),
                          [bytes](const auto& range) { return range.second >= bytes; });
  if (gap == free_.end()) {
    const bool free_tail =
        !free_.empty() && free_.rbegin()->first + free_.rbegin()->second == file_bytes_;
    const uint64_t end = (free_tail ? free_.rbegin()->first : file_bytes_) + bytes;
    require_file_size(end);
    if (ftruncate(fd(), static_cast<off_t>(end)) != 0) throw_memory_refused(bytes, errno);
    give_back(file_bytes_, end - file_bytes_);
    file_bytes_ = end;
    gap = std::prev(free_.end());
  }
  const auto [offset, room] = *gap;
  free_.erase(gap);
  if (room > bytes) free_.emplace(offset + bytes, room - bytes);
  punch(offset, bytes);  // a peer may have touched the range since it was released
  return offset;
}

void Arena::give_back(uint64_t offset, uint64_t bytes) {
  if (const auto next = free_.find(offset + bytes); next != free_.end()) {
    bytes += next->second;
    free_.erase(next);
  }
  if (auto previous = free_.lower_bound(offset); previous != free_.begin()) {
    --previous;
    if (previous->first + previous->second == offset) {
      previous->second += bytes;
      return;
    }
  }
  free_.emplace(offset, bytes);
}

void Arena::back(std::byte* data, uint64_t offset, uint64_t bytes) {
  if (!file_) throw TransportError("cannot commit memory: the fabric is closed");
  bool huge = true;
  for (uint64_t done = 0; done < bytes;) {
    const uint64_t step =
        std::min(bytes - done, kCommitStepBytes - (offset + done) % kCommitStepBytes);
    if (unchecked_bytes_ + step >= kCheckEveryBytes) {
      require_memory(bytes - done);
      unchecked_bytes_ = 0;
    } else {
      unchecked_bytes_ += step;
    }
    huge = huge && back_with_huge_pages(data + done, step);
    if (fallocate(fd(), 0, static_cast<off_t>(offset + done), static_cast<off_t>(step)) == 0) {
      done += step;
    } else if (errno != EINTR) {
      throw_memory_refused(bytes - done, errno);
    }
  }
  committed_bytes_ += bytes;
}

void Arena::punch(uint64_t offset, uint64_t bytes) {
  if (!file_) return;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

}  // namespace rdma
