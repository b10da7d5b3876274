// The link to one peer: its handshake, its two halves, its way through a flap, and its failure.
#pragma once

#include "rdma/native/verbs/inbox.hpp"

#ifdef RDMA_HAS_VERBS

#include <chrono>
#include <optional>

#include "rdma/native/transport.hpp"
#include "rdma/native/verbs/outbox.hpp"
#include "rdma/native/verbs/retries.hpp"

namespace rdma::verbs {

class VerbsLink final : public Link {
 public:
  // The link puts itself on `busy` whenever it gets work.
  VerbsLink(Adapter&, int peer, const SetupSender&, std::vector<VerbsLink*>& busy, Retries&);

  void write(const std::shared_ptr<Region>& source, size_t source_offset, const RegionKey& target,
             size_t target_offset, size_t bytes) override;
  void notify(std::string_view notice, bool urgent) override;
  const char* transport() const override { return "verbs"; }
  size_t backlog() const override;

  // Makes the queue pairs and greets the peer, unless that has been done.
  void open();
  void on_setup(std::string_view message);
  // For a link that `Retries` has made due. Returns false if there is still no path.
  bool retry();
  void on_completion(const WorkId&, const ibv_wc&);
  bool uses(const ibv_qp*) const;
  // Closes the link and tells the peer why. `poll` reports the first reason.
  void fail(const std::string& reason);
  // Destroys the queue pairs, and drops what is queued now or later.
  void close();

  void flush();
  bool poll(Receiver&);
  // Whether unsolicited completions, such as credits or late stripes, are awaited.
  bool needs_every_completion() const;
  // Whether `poll` has work that a rank which is armed with `wake` must not sleep on.
  bool must_wake(Wake wake) const;
  // Returns whether the caller is to take the link off the busy list.
  bool retire_if_idle();

 private:
  // An interruption leads from `ready` through `draining` back to `greeted`.
  enum class State { unopened, greeted, connected, ready, draining, failed };
  using Clock = std::chrono::steady_clock;

  // Fails the link for what `step` throws.
  template <class Step>
  void guard(Step&& step);
  void handshake(Setup, std::string_view body);
  void send_setup(Setup, std::string_view body = {});
  bool connect();
  void start_if_both_ready();
  void take_completion(const WorkId&, const ibv_wc&);
  void take_failure(Lane&, const WorkId&, const ibv_wc&);
  // Notes that the peer's port has been out of reach for `seconds`. Throws once that is too long.
  void endure(const std::string& reason, double seconds);
  void interrupt();
  void resume_if_drained();
  void end_outage_if_replayed();
  void stop(const std::string& reason);
  void mark_busy();

  Adapter& adapter_;
  const int peer_;
  const SetupSender& sender_;
  std::vector<VerbsLink*>& busy_;
  Retries& retries_;

  State state_ = State::unopened;
  std::optional<Resume> greeting_;  // the peer's, until the handshake is over
  bool peer_is_ready_ = false;
  bool was_interrupted_ = false;
  std::optional<Clock::time_point> outage_began_;
  bool is_busy_ = false;
  bool stalled_ = false;    // a flush has left something behind
  bool made_room_ = false;  // a stall or a backlog has eased since the last poll
  std::optional<std::string> unreported_fault_;
  Inbox inbox_;
  Outbox outbox_;
  std::optional<Connection> connection_;
};

}  // namespace rdma::verbs

#endif
