#include "ssp_coll/native/table/table.hpp"

#include <algorithm>
#include <utility>

#include "ssp_coll/native/engine/engine.hpp"

namespace ssp::table {
namespace {

using Kind = Call::Kind;

constexpr size_t kTurnBytes = 1 << 20;
// What finding a row costs, as bytes copied.
constexpr size_t kRowOverheadBytes = 64;
// With less, a large get would spend its time on round trips.
constexpr size_t kLeastCacheBytes = 64 << 10;

}  // namespace

Table::Table(Engine& engine, Identity identity, std::shared_ptr<Shard> shard, uint64_t staleness,
             size_t cache_bytes)
    : Channel(engine, std::move(identity)),
      shape_(shard->shape),
      staleness_(staleness),
      rows_per_turn_(kTurnBytes / (shape_.delta_bytes() + kRowOverheadBytes) + 1),
      arithmetic_(shape_),
      owner_(std::move(shard)) {
  const size_t quarter = std::max(cache_bytes, kLeastCacheBytes) / 4;
  cache_.emplace(shape_, rank_, 3 * quarter);
  pending_.emplace(shape_, quarter);
  allocate_mailboxes();
}

// The rows go now, even if Python keeps the closed table.
void Table::close() {
  Channel::close();
  abandon();
  owner_.reset();
  cache_.reset();
  pending_.reset();
}

void Table::begin(const Call& call) {
  call_ = call;
  work_ = {};
  if (engine_.trace()) work_.began = now();
  // A result should hold whatever has arrived, and not just enough.
  if (call.kind == Kind::get) engine_.catch_up();
  if (call.kind == Kind::inc) assigning_ = call.bulk;
  if (call.kind == Kind::clock) move_to({position_.round, position_.clock + 1});
  engine_.schedule(*this);
}

void Table::begin_flush(std::string remark) {
  remark_ = std::move(remark);
  for (Peer& peer : peers_) peer.owed_remark = true;
  move_to({position_.round, kForever});
  begin({Kind::flush});
}

void Table::on_end() {
  abandon();
  move_to(kEnded);
}

void Table::move_to(Position position) {
  position_ = position;
  pending_->reach(position);
}

bool Table::advance() {
  exchange();
  if (finished()) return pending_->due(rank_) > 0;
  const bool more = step();
  return exchange() || more;
}

bool Table::step() {
  if (call_.kind == Kind::get) return step_get();
  if (call_.kind == Kind::inc) return step_inc();
  call_.kind == Kind::flush ? step_flush() : finish();
  return false;
}

// Checked again here, because another thread could write to the caller's array.
uint64_t Table::row_of_call(size_t index) const {
  const uint64_t row = call_.rows[index];
  if (row >= shape_.rows) throw std::out_of_range("row ids were changed during a call");
  return row;
}

void Table::prefetch_if_own(uint64_t row) const {
  const RowHome home = shape_.home(row);
  if (home.owner == rank_ && row < shape_.rows) owner_->prefetch(home.index);
}

bool Table::step_inc() {
  const size_t end = std::min(call_.count, work_.done + rows_per_turn_);
  for (; work_.done < end; ++work_.done) {
    if (work_.done + Shard::kLookAhead < end)
      prefetch_if_own(call_.rows[work_.done + Shard::kLookAhead]);
    const uint64_t row = row_of_call(work_.done);
    const std::byte* delta = call_.data + work_.done * shape_.delta_bytes();
    const auto [owner, index] = shape_.home(row);
    if (owner == rank_ && assigning_) {
      owner_->assign(index, delta);
    } else if (owner == rank_ && !shape_.widens()) {
      owner_->add(index, delta, rank_);
    } else if (!pending_->add(row, owner, delta)) {
      return false;
    }
  }
  if (end == call_.count) finish();
  return !finished();
}

bool Table::step_get() {
  if (!work_.reading) {
    if (!is_complete_enough()) return false;
    work_.reading = true;
    for (const Peer& peer : peers_) {
      const uint64_t clock = std::min(clock_in_this_round(peer.complete), position_.clock);
      work_.staleness = std::max(work_.staleness, position_.clock - clock);
    }
  }
  if (cache_->fetching()) return false;
  for (const auto [index, slot] : misses_) {
    deliver(index, row_of_call(index), cache_->value(slot));
    cache_->unpin(slot);
  }
  misses_.clear();

  const size_t end = std::min(call_.count, work_.done + rows_per_turn_);
  for (; work_.done < end; ++work_.done) {
    if (work_.done + Shard::kLookAhead < end)
      prefetch_if_own(call_.rows[work_.done + Shard::kLookAhead]);
    const uint64_t row = row_of_call(work_.done);
    const auto [owner, index] = shape_.home(row);
    if (owner == rank_) {
      deliver(work_.done, row, owner_->row(index));
      continue;
    }
    const Slot slot = cache_->open(row, owner, call_.bulk);
    if (slot == kNoSlot) break;
    if (cache_->pinned(slot)) {
      misses_.push_back({work_.done, slot});
    } else {
      deliver(work_.done, row, cache_->value(slot));
    }
  }
  if (!misses_.empty()) return false;
  if (work_.done == call_.count) finish();
  return !finished();
}

void Table::deliver(size_t index, uint64_t row, const std::byte* value) {
  std::byte* out = call_.data + index * shape_.row_bytes();
  if (const std::byte* delta = pending_->find(row)) return arithmetic_.add(out, value, delta);
  std::memcpy(out, value, shape_.row_bytes());
}

void Table::step_flush() {
  if (!is_complete_enough()) return;
  remarks_ = {{rank_, remark_}};
  for (int rank = 0; rank < size_; ++rank) {
    const Peer& peer = peers_[rank];
    if (peer.flushes > position_.round) remarks_[rank] = peer.remarks[position_.round % 2];
  }
  finish();
  position_ = {position_.round + 1, 0};
}

bool Table::is_complete_enough() {
  if (!running()) return false;
  const Position needed = *need();
  if (before(owner_->floor(), needed)) work_.cause = owner_->slowest();
  return std::none_of(peers_.begin(), peers_.end(),
                      [&](const Peer& peer) { return before(peer.complete, needed); });
}

void Table::finish() {
  const Call call = std::exchange(call_, {});
  if (!call.bulk && (call.kind == Kind::get || call.kind == Kind::inc)) ++stats_.calls;
  if (!call.bulk && call.kind == Kind::get) stats_.count_result(work_.staleness);
  if (work_.cause == rank_) work_.cause = -1;
  count_blocked({});  // The caller may be between two waits, and count no more.
  if (Trace* trace = engine_.trace()) {
    constexpr const char* kNames[] = {"", "get", "inc", "clock", "flush"};
    trace->add({kNames[static_cast<int>(call.kind)], id(), work_.cause, work_.began, now(),
                call.kind == Kind::flush ? 0 : position_.clock, work_.staleness});
  }
}

void Table::count_blocked(Nanos time) {
  stats_.blocked += time;
  work_.blocked += time;
  if (finished() && work_.cause >= 0 && work_.blocked.count() > 0) {
    stats_.blocked_on[work_.cause] += std::exchange(work_.blocked, Nanos{0});
  }
}

uint64_t Table::clock_in_this_round(Position position) const {
  if (position.round == position_.round) return position.clock;
  return position.round < position_.round ? 0 : kForever;
}

std::optional<Position> Table::need() const {
  if (finished()) return std::nullopt;
  if (call_.kind == Kind::flush) return position_;
  if (call_.kind != Kind::get || position_.clock <= staleness_) return Position{};
  return Position{position_.round, position_.clock - staleness_};
}

std::set<int> Table::awaited_neighbours() const {
  std::set<int> late, silent;
  if (finished()) return late;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    if (before(owner_->position_of(rank), *need())) late.insert(rank);
    const Peer& peer = peers_[rank];
    if (before(peer.complete, *need()) || !peer.outbox.has_room()) silent.insert(rank);
  }
  for (const Miss& miss : misses_) {
    if (cache_->fetching(miss.slot)) silent.insert(shape_.home(call_.rows[miss.index]).owner);
  }
  return late.empty() ? silent : late;
}

uint64_t Table::least_clock_heard() const {
  return owner_ ? clock_in_this_round(owner_->floor()) : kForever;
}

}  // namespace ssp::table
