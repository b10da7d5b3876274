// One rank of a table: the caller's operations (table.cpp) and the messages (exchange.cpp).
//
// Increments go to each owner in order, followed by the clock that they complete. When the least
// clock at an owner rises, it pushes the changed rows to those that cache them, followed by that
// clock. A read waits for that from every owner, and is then a copy plus what is still pending.
#pragma once

#include "ssp_coll/native/engine/bound.hpp"
#include "ssp_coll/native/table/cache.hpp"
#include "ssp_coll/native/table/leftovers.hpp"
#include "ssp_coll/native/table/mail.hpp"
#include "ssp_coll/native/table/owner.hpp"
#include "ssp_coll/native/table/pending.hpp"
#include "ssp_coll/native/table/split.hpp"

namespace ssp::table {

// The most text that a flush can carry.
inline constexpr size_t kMostRemarkBytes = 8 << 10;

struct Call {
  enum class Kind { none, get, inc, clock, flush };
  Kind kind = Kind::none;
  // For checkpoints: a get that leaves the statistics alone, or an inc that replaces the rows.
  // Those must be the only incs between two flushes.
  bool bulk = false;
  const uint64_t* rows = nullptr;
  size_t count = 0;
  std::byte* data = nullptr;  // the result, or the deltas
};

class Table final : public Channel {
 public:
  Table(Group&, Identity, std::shared_ptr<Shard>, const Bound&, size_t cache_bytes);

  // The call's arrays must stay valid until it has finished or been abandoned.
  void begin(const Call&);
  void begin_flush(std::string remark);
  void abandon() {
    if (leftovers_) leave_rest_of_call_over();
    call_ = {};
    split_.clear();
  }
  // What the ranks that were in the last flush said there.
  const std::map<int, std::string>& remarks() const { return remarks_; }

  // From now on, increments that would be dropped go there. `salvage` completes it.
  void keep_leftovers(std::shared_ptr<Leftovers> leftovers) { leftovers_ = std::move(leftovers); }
  void leave_over(const uint64_t* rows, size_t count, const std::byte* deltas);
  // Only once nothing moves any more: the engine has halted, or the table is being closed.
  void salvage();

  uint64_t bound() const { return bound_.value(); }

  void close() override;
  bool finished() const override { return call_.kind == Call::Kind::none; }
  void count_blocked(Nanos) override;
  Position position() const override { return position_; }
  std::optional<Position> need() const override;
  std::set<int> awaited_neighbours() const override;
  uint64_t least_clock_heard() const override;

 private:
  struct Peer {
    explicit Peer(size_t largest) : outbox(largest) {}

    Outbox outbox;
    size_t outbox_start = 0;  // in this rank's region
    Position told_covered, told_pushed;
    bool owed_remark = false;

    std::deque<Message> inbox;
    uint64_t consumed = 0;
    uint64_t credited = 0;
    size_t uncredited_bytes = 0;
    Position complete;  // how far this rank's view of the peer's rows is
    uint8_t flags = 0;  // of its last message
    uint64_t flushes = 0;
    std::string remarks[2];  // it can be one flush ahead
  };
  struct Miss {
    uint64_t row;
    size_t place;
    Slot slot;
  };
  // How the call is getting on.
  struct Work {
    size_t split = 0;      // rows that have gone into `split_`
    bool held_up = false;  // by the bound, which a wait for rows is not
    bool reading = false;
    uint64_t staleness = 0;
    int cause = -1;
    Nanos blocked{0};
    Instant began{};
  };

  void on_notice(int peer, std::string_view notice) override;
  void on_running() override { work_.cause = last_to_open_; }
  void on_end() override;
  bool advance() override;
  bool attentive() const override;

  // Each returns whether it stopped only because its turn was over.
  bool step();
  bool step_get();
  bool step_inc();
  void step_flush();
  void finish();
  void move_to(Position);
  Position needed_position(uint64_t bound) const;
  bool is_complete_enough();
  uint64_t clock_in_this_round(Position) const;
  void split_next_rows();
  [[gnu::always_inline]] void prefetch_callers_row(const RowList& list, size_t bytes) const {
    if (list.left() <= kLookAhead) return;
    prefetch_row(call_.data + list.places[list.next + kLookAhead] * bytes, bytes);
  }
  void read_own_rows();
  bool read_other_rows();
  void deliver(size_t place, uint64_t row, const std::byte* value);

  void leave_rest_of_call_over();

  void allocate_mailboxes();
  void consume(int peer, const Message&);
  void apply(int peer, Topic, const Batch&);
  uint64_t own_index(uint64_t row) const;
  // Each returns whether it did anything.
  bool exchange();
  bool apply_own_increments();
  bool send_all(int peer);
  bool send_remark(int peer);
  bool send_requests(int peer);
  bool send_increments(int peer);
  bool send_rows(int peer, Topic);
  bool send_positions(int peer);
  void post(int peer, Topic, size_t count);
  size_t stride(Topic) const;
  size_t payload_bytes(Topic, size_t count) const;
  size_t most_rows(Topic) const;
  Batch batch_at(const std::byte* payload, Topic, size_t count) const;
  std::byte* outbox_at(int peer, size_t offset) const;
  std::byte* next_payload(int peer) const;

  const Shape shape_;
  const size_t row_bytes_ = shape_.row_bytes();
  Bound bound_;
  const size_t rows_per_turn_;
  size_t largest_payload_ = 0;
  RowArithmetic arithmetic_;
  std::optional<Owner> owner_;
  std::optional<Cache> cache_;
  std::optional<Pending> pending_;
  std::vector<Peer> peers_;  // by rank; of this rank's own, only `complete` is used

  Position position_;
  Call call_;
  Work work_;
  Split split_;
  std::vector<Miss> misses_;
  bool assigning_ = false;
  std::string remark_;
  std::map<int, std::string> remarks_;
  std::shared_ptr<Leftovers> leftovers_;

  std::vector<uint64_t> indices_;  // scratch
  std::vector<Batch> unseen_;      // scratch
};

}  // namespace ssp::table
