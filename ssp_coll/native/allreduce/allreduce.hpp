// What the two executors of a plan share: the caller's side of a call, and turns for segments.
#pragma once

#include <atomic>
#include <deque>

#include "ssp_coll/native/allreduce/arithmetic.hpp"
#include "ssp_coll/native/allreduce/compressor.hpp"
#include "ssp_coll/native/allreduce/layout.hpp"
#include "ssp_coll/native/cuda/gpu_memory.hpp"
#include "ssp_coll/native/engine/bound.hpp"
#include "ssp_coll/native/engine/channel.hpp"

namespace ssp {

// What the ranks behind a value were doing, or-ed together. An ended rank sets none. One that
// calls may add kSetsThePace.
enum Activity : uint8_t { kCalling = 1, kFlushing = 2, kFlushingAll = 4 };

// Announces a node's value. As a credit, it has the arguments of `send_credit`. As a path, `extent`
// says whether the sender reads the receiver's GPU memory in place.
struct ValueNotice {
  NoticeHeader header;  // flags are Activity; `spare` is the executor's own
  uint32_t segment = 0;
  uint32_t contributors = 0;  // a value with none has no payload
  uint64_t clock = 0;
  uint64_t extent = 0;  // elements that can be read; in a credit, values released
  int32_t cause = -1;   // the rank that this value had to wait for
  uint32_t is_inline = 0;
  struct Whereabouts {
    uint64_t offset;   // of the payload, for Channel::payload
    uint64_t mailbox;  // where a reader that must copy the payload to its GPU puts it
  };
  union {
    Whereabouts at = {};
    // A payload this small rides in the cache line that announces it.
    std::byte inline_payload[sizeof(Whereabouts)];
  };
};

struct Blueprint {
  Program program;
  Spec spec;
  std::optional<cuda::GpuOptions> gpu;  // if the arrays are in GPU memory
};

class Allreduce : public Channel {
 public:
  static std::shared_ptr<Allreduce> create(Group&, Identity, const Blueprint&);

  // `x` must stay valid until `taken`, and from then on until `finished` or `let_go_of_input`.
  // It may be null, to take part without contributing.
  // In an exchange, `x` and `out` are one table, of addresses. A segment's source is at its index
  // there, and its result at its target.
  void begin_call(const void* x, void* out);
  void begin_flush(void* out, bool in_flush_all);
  // A flush without a result, which begins as soon as the call that is under way has finished.
  void flush_after_call();
  bool taken() const { return segments_to_take_ == 0; }
  bool finished() const final { return !call_.active || (ended() && !call_.out); }
  void let_go_of_input() { call_.x = nullptr; }
  // The call goes on, for the peers' sake, but its result is dropped.
  void let_go_of_output() { call_.out = nullptr; }

  // After letting go, and after `lend`, a GPU may still use that memory until it has reached a new
  // mark. The engine polls for that unless it has halted; then `drain_gpu` waits.
  using Mark = cuda::Queue::Mark;
  bool on_gpu() const { return gpu_ != nullptr; }
  [[gnu::cold]] Mark mark_gpu_work();
  bool gpu_has_reached(Mark mark) const { return !gpu_ || gpu_->queue()->reached(mark); }
  [[gnu::cold]] void drain_gpu();

  // The region that must be committed whole before `lend`, or null.
  std::shared_ptr<rdma::Region> region_to_commit() const;
  // Room for the next contribution, or null if none is free. The same until it has been passed.
  std::shared_ptr<std::byte> lend();
  bool is_lent(const void* x) const { return lent_ >= 0 && x == at(layout_.whole_slot(lent_)); }
  // Whether this is memory from `lend`. Needs no lock.
  bool owns(const void* address) const;

  void count_blocked(Nanos) final;
  // At staleness 0, how many ranks contributed to the last result.
  uint32_t contributors() const { return call_.contributors; }
  uint64_t clock() const { return clock_; }
  uint64_t bound() const { return bound_.value(); }
  // For a caller that waits or polls: see Bound::relent.
  void relent();
  // Between calls, to go on where an earlier channel stopped.
  void set_clock(uint64_t clock) { clock_ = clock; }
  // For each segment that has one source, that rank's clock in the last result, or 0 if it had
  // none.
  const std::vector<uint64_t>& source_clocks() const { return source_clocks_; }

  Position position() const override;
  std::optional<Position> need() const override;
  void let_go_of_peers() override;
  void close() override;

 protected:
  struct Call {
    bool active = false;
    bool flush = false;
    uint8_t activity = 0;  // this rank's
    const std::byte* x = nullptr;
    std::byte* out = nullptr;
    int passed_slot = -1;  // the whole slot that x is, if it came from `lend`
    // Gathered from the segments' results.
    uint8_t activities = 0;
    uint32_t contributors = 0;
    uint64_t least_clock = kForever;
    int cause = -1;
    Nanos blocked{0};
    Instant began{};
    std::optional<Mark> last_work;  // set while the call waits only for the GPU
  };

  Allreduce(Group&, Identity, const Blueprint&);

  // Sets the segments up for `call_`.
  virtual void start_segments() = 0;
  // Does one piece of a segment's work and returns its size in bytes, or 0 if there was none.
  virtual size_t step(size_t segment) = 0;
  virtual void on_value(int peer, const ValueNotice&) = 0;
  // Reserves a whole slot that no segment is using, or returns -1.
  virtual int reserve_whole_slot() = 0;
  // All segments have finished; by default, so has the call.
  virtual void on_segments_finished() { finish_call(); }

  void restart_segments();
  void wake_all_segments();
  void finish_call() { gpu_ ? finish_call_after_gpu() : complete_call(); }
  void wake_segment(size_t segment);
  void note_result(uint8_t activities, uint64_t clock, int cause);
  void segment_taken() { --segments_to_take_; }
  void segment_finished();
  // Sends elements [begin, notice.extent) of the value at `source`, the `turn`-th on its edge.
  // It fills in the notice's `is_inline` and whereabouts.
  void send_value(int reader, ValueNotice, size_t source, size_t begin, uint64_t turn, bool urgent);
  // `released` is a total where pieces are streamed, and else the values since the last credit.
  // With `wanted`, it wakes the peer to release that many of this rank's values.
  void send_credit(int sender, uint32_t segment, uint64_t released, uint64_t wanted = 0);
  // Takes in elements [begin, notice.extent) of a value, and returns its offset for `value_from`.
  size_t admit_value(int sender, const ValueNotice&, size_t begin);
  bool has_inline_payload(const ValueNotice&) const;
  // Its first lines then travel while the engine finds its way to them.
  void prefetch_value(int sender, const ValueNotice&, size_t offset) const;
  const std::byte* value_from(int sender, size_t offset, size_t bytes) const {
    return gpu_ ? gpu_->payload(sender, offset, bytes) : payload(sender, offset, bytes);
  }
  // Whether values can be sent and read. A GPU must first hear of their paths.
  bool flowing() const { return flowing_; }
  bool widens() const { return wire_size_ != user_size_; }
  uint32_t divisor(uint32_t contributors) const;
  // It can fall during a call, and all segments are then woken.
  uint64_t needed_clock() const { return needed_clock(bound_.value()); }
  // Whether a value that a node sends is packed.
  bool is_packed(uint8_t activities) const { return compressor_ && (activities & kCalling); }
  // The bytes that the first `count` elements of such a value take.
  size_t sent_bytes(uint8_t activities, size_t count) const {
    return is_packed(activities) ? compressor_->packed_bytes(count) : count * wire_size_;
  }
  std::byte* at(size_t offset) const { return slots_ + offset; }
  bool attentive() const override { return call_.active; }

  const Spec spec_;
  const Layout layout_;
  const size_t user_size_;
  const size_t wire_size_;
  std::unique_ptr<cuda::GpuMemory> gpu_;
  const std::unique_ptr<Arithmetic> arithmetic_;
  const size_t piece_;  // elements that one step works on
  std::unique_ptr<Compressor> compressor_;
  Operands operands_;
  Call call_;
  int lent_ = -1;
  std::vector<uint64_t> source_clocks_;

 private:
  // A notice that waits for the GPU.
  struct Held {
    Mark mark;
    int peer;
    ValueNotice notice;
    bool urgent;
    Payload payload;
  };

  // With `call_` filled in.
  void begin();
  void complete_call();
  uint64_t needed_clock(uint64_t bound) const;
  void start_flowing();
  void on_notice(int peer, std::string_view notice) final;
  void on_running() final;
  void on_end() final;
  bool advance() final;
  std::string memory_terms() const final { return gpu_ ? gpu_->terms() : std::string(); }

  [[gnu::cold]] void connect_gpu();
  [[gnu::cold]] void on_early_notice(int peer, const ValueNotice&);
  void settle_gpu_paths();
  [[gnu::cold]] void send_after_gpu(int peer, const ValueNotice&, bool urgent, const Payload& = {});
  void send_held();
  [[gnu::cold]] void finish_call_after_gpu();
  void act_on_gpu_work();
  bool poll_gpu() final;

  Bound bound_{spec_.staleness, spec_.patience};
  std::byte* slots_ = nullptr;
  bool flowing_ = false;
  bool flush_follows_ = false;
  uint64_t round_ = 0;
  uint64_t clock_ = 0;
  size_t segments_to_take_ = 0;
  size_t segments_to_finish_ = 0;
  std::atomic<bool> has_lent_ = false;
  // A ring of the segments that may have work, each at most once.
  std::vector<uint32_t> awake_;
  std::vector<uint8_t> is_awake_;
  size_t awake_first_ = 0;
  size_t awake_count_ = 0;
  std::vector<std::pair<int, ValueNotice>> early_notices_;  // until a GPU is flowing
  std::deque<Held> held_;
};

}  // namespace ssp
