// An increment is in one of four places: the caller's array, a pending sum, an outbox or a shard.
#include "ssp_coll/native/engine/engine.hpp"
#include "ssp_coll/native/table/table.hpp"

namespace ssp::table {

void Table::leave_over(const uint64_t* rows, size_t count, const std::byte* deltas) {
  for (size_t at = 0; at < count; ++at) {
    leftovers_->add(shape_, rows[at], deltas + at * shape_.delta_bytes());
  }
}

void Table::leave_rest_of_call_over() {
  if (call_.kind != Call::Kind::inc || call_.bulk) return;
  auto leave = [&](size_t place, size_t count) {
    leave_over(call_.rows + place, count, call_.data + place * shape_.delta_bytes());
  };
  for (const RowList* list : {&split_.own, &split_.others}) {
    for (size_t at = list->next; at < list->end; ++at) leave(list->places[at], 1);
  }
  leave(work_.split, call_.count - work_.split);
}

void Table::salvage() {
  if (!leftovers_ || !leftovers_->consumed.empty()) return;
  abandon();
  if (engine_.halted()) leftovers_->shard = owner_->shard();
  pending_->reach(position_);
  for (int rank = 0; rank < size_; ++rank) {
    leftovers_->consumed.push_back(peers_[rank].consumed);
    // Assignments are left out, since a load that is cut short is begun again.
    pending_->take(rank, assigning_ ? 0 : pending_->due(rank),
                   [&](uint64_t row, const std::byte* sum) { leftovers_->add(shape_, row, sum); });
    const Outbox& outbox = peers_[rank].outbox;
    uint64_t message = outbox.released();
    for (const Outbox::Entry& sent : outbox.unconsumed()) {
      if (sent.topic == Topic::increments) {
        const Batch batch = batch_at(outbox_at(rank, sent.offset), sent.topic, sent.count);
        for (size_t at = 0; at < batch.count; ++at) {
          leftovers_->add(shape_, batch.rows[at], batch.at(at), message);
        }
      }
      ++message;
    }
  }
}

}  // namespace ssp::table
