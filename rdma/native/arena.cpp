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
// Steps also bound how long the kernel holds the locks of the file and of the address space.
constexpr uint64_t kCommitStepBytes = uint64_t{16} << 20;
constexpr uint64_t kMaxRegionBytes = uint64_t{1} << 46;

void punch(const Descriptor& file, uint64_t offset, uint64_t bytes) {
  fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

}  // namespace

class Arena::Block final : public Region {
 public:
  Block(std::shared_ptr<Arena> arena, size_t bytes)
      : arena_(std::move(arena)), span_(round_up(std::max<size_t>(bytes, 1), page_size())) {
    const auto file = arena_->require_file("allocate a region");
    key_.id = arena_->fresh_id();
    key_.size = bytes;
    key_.arena_offset = arena_->carve(*file, span_);
    punch(*file, key_.arena_offset, span_);  // a peer may have touched it since it was released
    try {
      mapping_ = map_shared(file->get(), key_.arena_offset, span_);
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
    arena_->forget(key_.id);
    arena_->committed_bytes_ -= committed_;
    if (const auto file = arena_->hold_file()) punch(*file, key_.arena_offset, span_);
    arena_->give_back(key_.arena_offset, span_);
  }

  void commit(size_t bytes) override {
    if (bytes > size()) {
      throw TransportError("cannot commit " + std::to_string(bytes) + " bytes of a region of " +
                           std::to_string(size()));
    }
    if (bytes <= committed_) return;
    arena_->require_file("commit memory");  // a forked child may have inherited the mutex locked
    std::lock_guard lock(commit_mutex_);
    for (const size_t end = round_up(bytes, page_size()); committed_ < end;) commit_step(end);
  }

  int file() const override { return arena_->fd(); }

  void enroll(Transport& registrar) { enrolment_ = registrar.enroll(data_, key_); }

 private:
  void commit_step(size_t end) {
    const auto file = arena_->require_file("commit memory");
    const uint64_t offset = key_.arena_offset + committed_, needed = end - committed_;
    const uint64_t step = std::min(needed, kCommitStepBytes - offset % kCommitStepBytes);
    arena_->check_headroom(step, needed);
    gets_huge_pages_ = gets_huge_pages_ && back_with_huge_pages(data_ + committed_, step);
    while (fallocate(file->get(), 0, static_cast<off_t>(offset), static_cast<off_t>(step)) != 0) {
      if (errno != EINTR) throw_memory_refused(needed, errno);
    }
    prefault_for_writing(data_ + committed_, step);
    arena_->committed_bytes_ += step;
    committed_ += step;
  }

  const std::shared_ptr<Arena> arena_;
  const size_t span_;
  std::mutex commit_mutex_;
  std::atomic<size_t> committed_{0};
  bool gets_huge_pages_ = true;
  std::shared_ptr<std::byte> mapping_;
  std::shared_ptr<void> enrolment_;
};

Arena::Arena()
    : file_(std::make_shared<Descriptor>(
          memfd_create("rdma-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory")) {
  // Shrinking it would raise SIGBUS in whoever maps it.
  if (fcntl(fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) throw_errno("seal shared memory");
}

std::shared_ptr<Region> Arena::allocate(size_t bytes, size_t committed, Transport* registrar) {
  if (bytes > kMaxRegionBytes) throw_mapping_refused(bytes, ENOMEM);
  auto block = std::make_shared<Block>(shared_from_this(), bytes);
  if (registrar) registrar->place(block->data(), bytes);
  block->commit(committed);
  if (registrar) {
    block->commit(bytes);
    block->enroll(*registrar);
  }
  std::lock_guard lock(mutex_);
  live_.emplace(block->key().id, block);
  return block;
}

std::shared_ptr<Region> Arena::allocate_pooled(size_t bytes, size_t committed,
                                               Transport* registrar) {
  // A slab is backed whole, which a region that may never be used does not want.
  if (bytes > Pool::largest_region_bytes() || committed == 0)
    return allocate(bytes, committed, registrar);
  require_file("allocate a region");
  const uint64_t id = fresh_id();
  const auto slice = (registrar ? registered_pool_ : plain_pool_).allocate(bytes, id, [&] {
    return allocate(Pool::slab_bytes(), Pool::slab_bytes(), registrar);
  });
  const std::shared_ptr<Region> region(
      slice.get(), [self = shared_from_this(), id, kept = slice](Region*) mutable {
        self->forget(id);
        kept.reset();
      });
  std::lock_guard lock(mutex_);
  live_.emplace(id, region);
  return region;
}

void Arena::forget(uint64_t id) {
  if (birthplace_.forked()) return;
  std::lock_guard lock(mutex_);
  live_.erase(id);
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
  file_.reset();
}

std::shared_ptr<const Descriptor> Arena::hold_file() {
  if (birthplace_.forked()) return nullptr;
  std::lock_guard lock(mutex_);
  return file_;
}

std::shared_ptr<const Descriptor> Arena::require_file(const char* action) {
  if (auto file = hold_file()) return file;
  throw TransportError(std::string("cannot ") + action + ": the fabric is closed");
}

uint64_t Arena::carve(const Descriptor& file, uint64_t bytes) {
  std::lock_guard lock(gaps_mutex_);
  auto gap = std::find_if(gaps_.begin(), gaps_.end(),
                          [bytes](const auto& range) { return range.second >= bytes; });
  if (gap == gaps_.end()) {
    const uint64_t old_end = file_bytes_;
    const bool free_tail =
        !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == old_end;
    const uint64_t end = (free_tail ? gaps_.rbegin()->first : old_end) + bytes;
    require_file_size(end);
    if (ftruncate(file.get(), static_cast<off_t>(end)) != 0) throw_memory_refused(bytes, errno);
    add_gap(old_end, end - old_end);
    file_bytes_ = end;
    gap = std::prev(gaps_.end());
  }
  const auto [offset, room] = *gap;
  gaps_.erase(gap);
  if (room > bytes) gaps_.emplace(offset + bytes, room - bytes);
  return offset;
}

void Arena::give_back(uint64_t offset, uint64_t bytes) {
  std::lock_guard lock(gaps_mutex_);
  add_gap(offset, bytes);
}

void Arena::add_gap(uint64_t offset, uint64_t bytes) {
  if (const auto next = gaps_.find(offset + bytes); next != gaps_.end()) {
    bytes += next->second;
    gaps_.erase(next);
  }
  if (auto previous = gaps_.lower_bound(offset); previous != gaps_.begin()) {
    --previous;
    if (previous->first + previous->second == offset) {
      previous->second += bytes;
      return;
    }
  }
  gaps_.emplace(offset, bytes);
}

void Arena::check_headroom(uint64_t step, uint64_t needed) {
  if ((unchecked_bytes_ += step) < kCheckEveryBytes) return;
  require_memory(needed);
  unchecked_bytes_ = 0;
}

}  // namespace rdma
