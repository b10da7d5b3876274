// The transport between ranks on one host.
#pragma once

#include "rdma/native/arena.hpp"
#include "rdma/native/notice_ring.hpp"

namespace rdma {

class ShmTransport final : public Transport {
 public:
  // `members` are the ranks on this host, in the same order on each. The arena must be new: peers
  // look for their rings at its start.
  ShmTransport(Arena& arena, int rank, std::vector<int> members);
  ~ShmTransport() override;

  int doorbell() const { return doorbell_.get(); }
  void add_peer(int peer, Descriptor arena, Descriptor doorbell);

  std::shared_ptr<void> enroll(std::byte*, RegionKey&) override { return nullptr; }
  Link& link(int peer) override;
  void abandon(int peer) override;
  void flush() override;
  bool poll(Receiver&) override;
  bool poll_events(Receiver&) override;
  bool arm(Wake) override;
  std::vector<int> fds() const override { return {doorbell()}; }
  void add_counters(Counters&) const override;
  void close() override;

 private:
  class PeerLink;
  struct Inbox {
    RingReader ring;
    int peer;
  };

  size_t position(int rank) const;
  size_t board_bytes() const;
  bool move_backlogs();
  void wake_peers();

  const int rank_;
  const std::vector<int> members_;
  std::shared_ptr<Region> board_;  // this rank's wake word, then a ring for each member
  WakeWord* wake_;
  Descriptor doorbell_;
  bool may_hold_urgent_ = false;
  std::vector<std::unique_ptr<PeerLink>> links_;  // by rank
  std::vector<Inbox> inboxes_;
  std::vector<PeerLink*> notified_;    // since the last flush
  std::vector<PeerLink*> backlogged_;  // their rings were full
  uint64_t notices_ = 0, doorbells_ = 0, deferred_notices_ = 0, bytes_written_ = 0;
};

}  // namespace rdma
