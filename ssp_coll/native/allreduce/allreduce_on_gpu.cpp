// The part of an allreduce that only a GPU needs. The executors go on as if each kernel ran at
// once. What others could see of it, a notice or the end of a call, is held until it really has.
#include <utility>

#include "ssp_coll/native/allreduce/allreduce.hpp"
#include "ssp_coll/native/engine/engine.hpp"

namespace ssp {

void Allreduce::connect_gpu() {
  for (const auto [peer, in_place] : gpu_->connect(group_->control().handshake(identity().key))) {
    send(peer, ValueNotice{{0, NoticeKind::path}, 0, 0, 0, in_place, -1, 0, {}}, true);
  }
  settle_gpu_paths();
}

void Allreduce::on_early_notice(int peer, const ValueNotice& notice) {
  if (notice.header.kind != NoticeKind::path) return early_notices_.push_back({peer, notice});
  gpu_->hear(peer, notice.extent);
  if (running()) settle_gpu_paths();
}

void Allreduce::settle_gpu_paths() {
  if (!gpu_->settle_paths(region())) return;
  stats_.gpu_path = gpu_->describe();
  stats_.memory_bytes = gpu_->bytes();
  start_flowing();
  for (const auto& [peer, notice] : std::exchange(early_notices_, {})) on_value(peer, notice);
}

Allreduce::Mark Allreduce::mark_gpu_work() {
  const Mark mark = gpu_->queue()->mark();
  if (!gpu_has_reached(mark)) engine_.watch_gpu(*this);
  return mark;
}

void Allreduce::drain_gpu() {
  if (gpu_) gpu_->queue()->drain();
}

void Allreduce::send_after_gpu(int peer, const ValueNotice& notice, bool urgent,
                               const Payload& payload) {
  held_.push_back({mark_gpu_work(), peer, notice, urgent, payload});
  send_held();
}

void Allreduce::send_held() {
  for (; !held_.empty() && gpu_has_reached(held_.front().mark); held_.pop_front()) {
    Held& held = held_.front();
    send(held.peer, held.notice, held.urgent, held.payload);
  }
}

void Allreduce::finish_call_after_gpu() {
  call_.last_work = mark_gpu_work();
  act_on_gpu_work();
}

void Allreduce::act_on_gpu_work() {
  send_held();
  if (!call_.last_work || !gpu_has_reached(*call_.last_work)) return;
  call_.last_work.reset();
  complete_call();
}

bool Allreduce::poll_gpu() {
  if (state() >= State::stopping) return false;
  // A drain can leave nothing to poll, and yet something to act on.
  if (gpu_->queue()->poll() || gpu_->queue()->idle()) {
    act_on_gpu_work();
    engine_.schedule(*this);
  }
  return !gpu_->queue()->idle();
}

}  // namespace ssp
