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

Table::Table(Group& group, Identity identity, std::shared_ptr<Shard> shard, const Bound& bound,
             size_t cache_bytes)
    : Channel(group, std::move(identity)),
      shape_(shard->shape),
      bound_(bound),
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
  salvage();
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
  if (call.kind == Kind::clock) {
    move_to({position_.round, position_.clock + 1});
    bound_.enter(position_.clock, engine_.trace(), id());
  }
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

void Table::split_next_rows() {
  const size_t end = std::min(call_.count, work_.split + rows_per_turn_);
  split_.fill(shape_, rank_, call_.rows, std::exchange(work_.split, end), end);
}

bool Table::step_inc() {
  if (split_.done()) split_next_rows();
  RowList& own = split_.own;
  for (const size_t bytes = shape_.delta_bytes(); own.left() > 0; ++own.next) {
    if (own.left() > kLookAhead) owner_->prefetch(own.rows[own.next + kLookAhead]);
    prefetch_callers_row(own, bytes);
    const uint64_t index = own.rows[own.next];
    const std::byte* delta = call_.data + own.places[own.next] * bytes;
    if (assigning_) {
      owner_->assign(index, delta);
    } else if (!shape_.widens()) {
      owner_->add(index, delta, rank_);
    } else if (!pending_->add(shape_.row_at({rank_, index}), delta)) {
      return false;
    }
  }
  RowList& others = split_.others;
  for (const size_t bytes = shape_.delta_bytes(); others.left() > 0; ++others.next) {
    prefetch_callers_row(others, bytes);
    const uint64_t row = others.rows[others.next];
    const std::byte* delta = call_.data + others.places[others.next] * bytes;
    if (!pending_->add(row, delta)) return false;
  }
  if (work_.split == call_.count) finish();
  return !finished();
}

bool Table::step_get() {
  if (!work_.reading) {
    work_.reading = is_complete_enough();
    work_.held_up |= !work_.reading;
    if (!work_.reading) return false;
    uint8_t flags = 0;
    for (const Peer& peer : peers_) {
      flags |= peer.flags;
      const uint64_t clock = std::min(clock_in_this_round(peer.complete), position_.clock);
      work_.staleness = std::max(work_.staleness, position_.clock - clock);
    }
    bound_.note_result(work_.staleness, flags);
  }
  if (!cache_->fetching()) {
    for (const auto [row, place, slot] : misses_) {
      deliver(place, row, cache_->value(slot));
      cache_->unpin(slot);
    }
    misses_.clear();
  }
  // Reading goes on while rows are fetched. Own rows come second, so that requests leave early.
  if (split_.done() && misses_.size() < rows_per_turn_) split_next_rows();
  if (split_.others.left() > 0) return read_other_rows();
  read_own_rows();
  if (work_.split < call_.count) return misses_.size() < rows_per_turn_;
  if (misses_.empty()) finish();
  return false;
}

// Returns false if the cache has no room until the rows that are being fetched have come.
bool Table::read_other_rows() {
  for (RowList& others = split_.others; others.left() > 0; ++others.next) {
    cache_->prefetch_ahead(&others.rows[others.next], others.left());
    prefetch_callers_row(others, row_bytes_);
    const uint64_t row = others.rows[others.next];
    const Slot slot = cache_->open(row, call_.bulk);
    if (slot == kNoSlot) return false;
    if (cache_->pinned(slot)) {
      misses_.push_back({row, others.places[others.next], slot});
    } else {
      deliver(others.places[others.next], row, cache_->value(slot));
    }
  }
  return true;
}

void Table::read_own_rows() {
  for (RowList& own = split_.own; own.left() > 0; ++own.next) {
    if (own.left() > kLookAhead) owner_->prefetch(own.rows[own.next + kLookAhead]);
    prefetch_callers_row(own, row_bytes_);
    const uint64_t index = own.rows[own.next];
    // Only a 16-bit table keeps increments to its own rows pending.
    if (shape_.widens()) {
      deliver(own.places[own.next], shape_.row_at({rank_, index}), owner_->row(index));
    } else {
      std::memcpy(call_.data + own.places[own.next] * row_bytes_, owner_->row(index), row_bytes_);
    }
  }
}

void Table::deliver(size_t place, uint64_t row, const std::byte* value) {
  std::byte* out = call_.data + place * row_bytes_;
  if (const std::byte* delta = pending_->find(row)) return arithmetic_.add(out, value, delta);
  std::memcpy(out, value, row_bytes_);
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
  const Position needed = needed_position(bound_.value());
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
    trace->add({kNames[static_cast<int>(call.kind)], id(), group_->job_rank(work_.cause),
                work_.began, now(), call.kind == Kind::flush ? 0 : position_.clock,
                work_.staleness});
  }
}

void Table::count_blocked(Nanos time) {
  stats_.blocked += time;
  work_.blocked += time;
  if (work_.held_up) bound_.count_wait(time);
  if (call_.kind == Kind::get && !work_.reading && running() &&
      bound_.relent(engine_.trace(), id()))
    engine_.schedule(*this);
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
  // A lower bound gives way by itself, so it is no part of a deadlock.
  return needed_position(bound_.ceiling());
}

Position Table::needed_position(uint64_t bound) const {
  if (call_.kind == Kind::flush) return position_;
  if (call_.kind != Kind::get || position_.clock <= bound) return Position{};
  return Position{position_.round, position_.clock - bound};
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
    if (cache_->fetching(miss.slot)) silent.insert(shape_.home(miss.row).owner);
  }
  return late.empty() ? silent : late;
}

uint64_t Table::least_clock_heard() const {
  return owner_ ? clock_in_this_round(owner_->floor()) : kForever;
}

}  // namespace ssp::table
