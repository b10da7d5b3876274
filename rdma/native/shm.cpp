#include "rdma/native/shm.hpp"

#include <sys/eventfd.h>

#include "rdma/native/fifo.hpp"
#include "rdma/native/mapping.hpp"
#include "rdma/native/notice.hpp"
#include "rdma/native/peer_arena.hpp"

namespace rdma {
namespace {

WakeWord* wake_word(std::byte* board) { return reinterpret_cast<WakeWord*>(board); }

NoticeRing* ring_from(std::byte* board, size_t position) {
  return reinterpret_cast<NoticeRing*>(board + sizeof(WakeWord)) + position;
}

}  // namespace

class ShmTransport::PeerLink final : public Link {
 public:
  PeerLink(ShmTransport& owner, Descriptor arena, Descriptor doorbell)
      : owner_(owner),
        arena_(std::move(arena)),
        doorbell_(std::move(doorbell)),
        board_(arena_.map_start(owner.board_bytes())),
        ring_(own_ring()) {
    prefault_for_writing(reinterpret_cast<std::byte*>(own_ring()), sizeof(NoticeRing));
  }

  const char* transport() const override { return "shm"; }
  bool shares_memory() const override { return true; }
  std::shared_ptr<const std::byte> map(const RegionKey& key) override { return arena_.view(key); }
  size_t backlog() const override { return 0; }

  void write(const std::shared_ptr<Region>& source, size_t source_offset, const RegionKey& target,
             size_t target_offset, size_t bytes) override {
    check_host_write(*source, source_offset, target, target_offset, bytes);
    if (!doorbell_) return;
    std::memcpy(arena_.writable(target) + target_offset, source->data() + source_offset, bytes);
    owner_.bytes_written_ += bytes;
  }

  // The notice is published at once; only the doorbell waits for the flush.
  void notify(std::string_view notice, bool urgent) override {
    check_notice(notice);
    if (!doorbell_) return;
    ++owner_.notices_;
    if (waiting_.empty()) {
      if (publish(notice, urgent)) return;
      owner_.backlogged_.push_back(this);
    }
    ++owner_.deferred_notices_;
    Waiting& entry = waiting_.push();
    entry.length = notice.copy(entry.bytes, sizeof entry.bytes);
    entry.urgent = urgent;
  }

  void prepare_to_notify() override { ring_.prepare(); }

  bool has_backlog() const { return !waiting_.empty(); }

  bool move_backlog() {
    bool moved = publish_waiting();
    if (has_backlog() && ring_.request_credit()) {
      moved |= publish_waiting();
      has_backlog() ? ring_doorbell() : ring_.withdraw_request();
    }
    return moved;
  }

  void urge_if_urgent() {
    if (doorbell_ && urgent_) wake_word(board_.get())->urge();
  }

  // After a full fence.
  void wake_if_asked() {
    if (doorbell_ && wake_word(board_.get())->claim(urgent_)) ring_doorbell();
    notified_ = urgent_ = false;
  }

  void ring_doorbell() {
    if (doorbell_ && eventfd_write(doorbell_.get(), 1) == 0) ++owner_.doorbells_;
  }

  // The peer's memory stays readable, for the notices that it sent before it went.
  void abandon() {
    doorbell_.close();
    waiting_.clear();
  }

  void close() {
    abandon();
    arena_.close();
    board_.reset();
  }

 private:
  struct Waiting {
    char bytes[kMaxNoticeBytes];
    size_t length;
    bool urgent;
  };

  NoticeRing* own_ring() const { return ring_from(board_.get(), owner_.position(owner_.rank_)); }

  bool publish(std::string_view notice, bool urgent) {
    if (!ring_.push(notice, urgent)) return false;
    if (!notified_) owner_.notified_.push_back(this);
    notified_ = true;
    urgent_ |= urgent;
    return true;
  }

  bool publish_waiting() {
    const size_t before = waiting_.size();
    while (has_backlog() && publish({waiting_[0].bytes, waiting_[0].length}, waiting_[0].urgent)) {
      waiting_.pop();
    }
    return waiting_.size() < before;
  }

  ShmTransport& owner_;
  PeerArena arena_;
  Descriptor doorbell_;  // closed once the peer has gone
  std::shared_ptr<std::byte> board_;
  RingWriter ring_;
  Fifo<Waiting> waiting_;
  bool notified_ = false, urgent_ = false;
};

ShmTransport::ShmTransport(Arena& arena, int rank, std::vector<int> members)
    : rank_(rank),
      members_(std::move(members)),
      board_(arena.allocate(board_bytes(), board_bytes())),
      wake_(wake_word(board_->data())),
      doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create a doorbell") {
  if (board_->key().arena_offset != 0) throw TransportError("shm must be opened first");
  notified_.reserve(members_.size());
}

ShmTransport::~ShmTransport() = default;

size_t ShmTransport::position(int rank) const {
  const auto found = std::find(members_.begin(), members_.end(), rank);
  if (found == members_.end()) {
    throw TransportError("rank " + std::to_string(rank) + " is not on this host");
  }
  return found - members_.begin();
}

size_t ShmTransport::board_bytes() const {
  return sizeof(WakeWord) + members_.size() * sizeof(NoticeRing);
}

void ShmTransport::add_peer(int peer, Descriptor arena, Descriptor doorbell) {
  const RingReader ring(ring_from(board_->data(), position(peer)));
  if (links_.size() <= static_cast<size_t>(peer)) links_.resize(peer + 1);
  links_[peer] = std::make_unique<PeerLink>(*this, std::move(arena), std::move(doorbell));
  inboxes_.push_back({ring, peer});
}

void ShmTransport::abandon(int peer) {
  links_[peer]->abandon();
  backlogged_.erase(std::remove(backlogged_.begin(), backlogged_.end(), links_[peer].get()),
                    backlogged_.end());
}

Link& ShmTransport::link(int peer) { return *links_[peer]; }

void ShmTransport::flush() {
  if (!backlogged_.empty()) move_backlogs();
  if (!notified_.empty()) wake_peers();
}

bool ShmTransport::move_backlogs() {
  bool moved = false;
  for (PeerLink* link : backlogged_) moved |= link->move_backlog();
  backlogged_.erase(std::remove_if(backlogged_.begin(), backlogged_.end(),
                                   [](PeerLink* link) { return !link->has_backlog(); }),
                    backlogged_.end());
  return moved;
}

void ShmTransport::wake_peers() {
  for (PeerLink* link : notified_) link->urge_if_urgent();
  full_fence();
  for (PeerLink* link : notified_) link->wake_if_asked();
  notified_.clear();
}

bool ShmTransport::poll(Receiver& receiver) {
  bool progress = false;
  for (Inbox& inbox : inboxes_) {
    // A batch is a whole ring, so one poll serves everything that a doorbell was rung for.
    for (uint32_t count = 0; count < NoticeRing::kSlots; ++count) {
      const auto* slot = inbox.ring.peek();
      if (!slot) break;
      receiver.on_notice(inbox.peer, RingReader::notice(*slot));
      if (inbox.ring.pop()) links_[inbox.peer]->ring_doorbell();
      progress = true;
    }
  }
  if (!backlogged_.empty() && move_backlogs()) {
    wake_peers();
    progress = true;
  }
  return progress;
}

bool ShmTransport::poll_events(Receiver& receiver) {
  eventfd_t rings;
  const bool rung = eventfd_read(doorbell(), &rings) == 0;
  return poll(receiver) || rung;
}

bool ShmTransport::arm(Wake level) {
  wake_->arm(level);
  if (level == Wake::never) return true;
  may_hold_urgent_ |= wake_->take_urging();
  if (level == Wake::urgent && !may_hold_urgent_) {
    // What has come meanwhile then travels while the program runs, and not during its next call.
    for (const Inbox& inbox : inboxes_) inbox.ring.prefetch();
    return true;
  }
  const bool holds = std::any_of(inboxes_.begin(), inboxes_.end(),
                                 [level](const Inbox& inbox) { return inbox.ring.holds(level); });
  may_hold_urgent_ &= holds;
  return !holds;
}

void ShmTransport::add_counters(Counters& counters) const {
  counters["shm.notices"] = notices_;
  counters["shm.deferred_notices"] = deferred_notices_;
  counters["shm.doorbells"] = doorbells_;
  counters["shm.bytes_written"] = bytes_written_;
}

void ShmTransport::close() {
  for (const Inbox& inbox : inboxes_) links_[inbox.peer]->close();
  inboxes_.clear();
  notified_.clear();
  backlogged_.clear();
  doorbell_.close();
  board_.reset();
}

}  // namespace rdma
