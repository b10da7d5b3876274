// The link to one peer: its handshake, its two halves, and its failure.
#pragma once

#include "rdma/native/verbs/inbox.hpp"

#ifdef RDMA_HAS_VERBS

#include <optional>

#include "rdma/native/transport.hpp"
#include "rdma/native/verbs/outbox.hpp"

namespace rdma::verbs {

class VerbsLink final : public Link {
 public:
  // The link puts itself on `busy` whenever it gets work.
  VerbsLink(Adapter&, int peer, const SetupSender&, std::vector<VerbsLink*>& busy);

  void write(const std::shared_ptr<Region>& source, size_t source_offset, const RegionKey& target,
             size_t target_offset, size_t bytes) override;
  void notify(std::string_view notice, bool urgent) override;
  const char* transport() const override { return "verbs"; }
  size_t backlog() const override;

  // Makes the queue pairs and greets the peer, unless that has been done.
  void open();
  void on_setup(std::string_view message);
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
  enum class State { unopened, greeted, connected, ready, failed };

  void handshake(Setup, std::string_view body);
  void send_setup(Setup, std::string_view body = {});
  void take_completion(const WorkId&, const ibv_wc&);
  void stop(const std::string& reason);
  void mark_busy();

  Adapter& adapter_;
  const int peer_;
  const SetupSender& sender_;
  std::vector<VerbsLink*>& busy_;

  State state_ = State::unopened;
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
