#include "rdma/native/pool.hpp"

#include <algorithm>
#include <bitset>
#include <cstring>
#include <optional>

#include "rdma/native/mapping.hpp"

namespace rdma {
namespace {

constexpr size_t kSlabPages = 128;
using Pages = std::bitset<kSlabPages>;

Pages run_of(size_t first, size_t pages) { return ~Pages() >> (kSlabPages - pages) << first; }

}  // namespace

struct Pool::Slab {
  // The first of the pages, if it has that many in a row.
  std::optional<size_t> take(size_t pages) {
    const std::lock_guard lock(mutex);
    for (size_t first = 0; first + pages <= kSlabPages; ++first) {
      if ((used & run_of(first, pages)).any()) continue;
      used |= run_of(first, pages);
      return first;
    }
    return std::nullopt;
  }

  void give_back(size_t first, size_t pages) {
    if (birthplace.forked()) return;  // a forked child may have inherited the mutex locked
    const std::lock_guard lock(mutex);
    used &= ~run_of(first, pages);
  }

  const Birthplace birthplace;
  std::shared_ptr<Region> region;
  std::mutex mutex;
  Pages used;
};

class Pool::Slice final : public Region {
 public:
  Slice(std::shared_ptr<Slab> slab, size_t first, size_t pages, size_t bytes, uint64_t id)
      : slab_(std::move(slab)), first_(first), pages_(pages) {
    const size_t offset = first * page_size();
    data_ = slab_->region->data() + offset;
    key_ = slab_->region->key();
    key_.id = id;
    key_.size = bytes;
    key_.arena_offset += offset;
    if (key_.address != 0) key_.address += offset;
    std::memset(data_, 0, bytes);
  }
  ~Slice() override { slab_->give_back(first_, pages_); }

  void commit(size_t) override {}
  int file() const override { return slab_->region->file(); }

 private:
  const std::shared_ptr<Slab> slab_;
  const size_t first_;
  const size_t pages_;
};

size_t Pool::slab_bytes() { return kSlabPages * page_size(); }

std::shared_ptr<Region> Pool::allocate(size_t bytes, uint64_t id,
                                       const std::function<std::shared_ptr<Region>()>& make_slab) {
  const size_t pages = round_up(std::max<size_t>(bytes, 1), page_size()) / page_size();
  const std::lock_guard lock(mutex_);
  slabs_.erase(std::remove_if(slabs_.begin(), slabs_.end(),
                              [](const std::weak_ptr<Slab>& slab) { return slab.expired(); }),
               slabs_.end());
  // The newest is the likeliest to have room.
  for (auto next = slabs_.rbegin(); next != slabs_.rend(); ++next) {
    const auto slab = next->lock();
    if (const auto first = slab ? slab->take(pages) : std::nullopt) {
      return std::make_shared<Slice>(slab, *first, pages, bytes, id);
    }
  }
  const auto slab = std::make_shared<Slab>();
  slab->region = make_slab();
  slabs_.push_back(slab);
  return std::make_shared<Slice>(slab, *slab->take(pages), pages, bytes, id);
}

}  // namespace rdma
