#include "ssp_coll/native/table/pending.hpp"

namespace ssp::table {

Pending::Pending(const Shape& shape, size_t budget)
    : shape_(shape),
      delta_bytes_(shape.delta_bytes()),
      arithmetic_(shape),
      store_(RowStore::capacity_for(budget, delta_bytes_, shape.rows), delta_bytes_),
      queues_(shape.ranks) {}

bool Pending::add(uint64_t row, const std::byte* delta) {
  if (const Slot slot = store_.find(row)) {
    arithmetic_.add_deltas(store_.data(slot), store_.data(slot), delta);
    return true;
  }
  if (store_.full()) {
    for (Queue& queue : queues_) queue.due_until = queue.queued;
    return false;
  }
  const Slot slot = store_.insert(row);
  std::memcpy(store_.data(slot), delta, delta_bytes_);
  Queue& queue = queues_[shape_.home(row).owner];
  (queue.first == kNoSlot ? queue.first : store_.tag(queue.last)) = slot;
  queue.last = slot;
  ++queue.queued;
  return true;
}

void Pending::reach(Position position) {
  for (Queue& queue : queues_) {
    queue.due_until = queue.queued;
    queue.newest = {position, queue.queued};
    settle(queue);
  }
}

void Pending::settle(Queue& queue) {
  if (queue.taken < queue.oldest.queued) return;
  queue.covered = (queue.taken < queue.newest.queued ? queue.oldest : queue.newest).position;
  queue.oldest = queue.newest;
}

}  // namespace ssp::table
