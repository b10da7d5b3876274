#include "rdma/native/verbs/outbox.hpp"

#ifdef RDMA_HAS_VERBS

#include <algorithm>
#include <cstring>
#include <utility>

namespace rdma::verbs {
namespace {

constexpr size_t kMinStripeBytes = 32 << 10;
constexpr size_t kStripeAlignment = 128;

bool has_room(const Lane& lane, Tally& tally) {
  tally.send_queue_stalls += !lane.has_room();
  return lane.has_room();
}

}  // namespace

void Outbox::push_write(Write write) {
  queued_bytes_ += write.bytes;
  writes_.push() = std::move(write);
}

void Outbox::push_notice(std::string_view notice, bool urgent, size_t slot_limit) {
  const uint64_t writes = writes_sent_ + writes_.size();
  Slot* last = slots_.empty() ? nullptr : &slots_[slots_.size() - 1];
  const bool fits = last && last->writes_before == writes &&
                    sizeof(LaneMask) + last->bytes + 1 + notice.size() <= slot_limit;
  Slot& slot = fits ? *last : slots_.push();
  slot.writes_before = writes;
  slot.notices[slot.bytes] = static_cast<char>(notice.size());
  std::memcpy(slot.notices + slot.bytes + 1, notice.data(), notice.size());
  slot.bytes += 1 + notice.size();
  slot.urgent |= urgent;
}

void Outbox::add_credits(uint32_t credits) {
  credits_ += credits;
  if (credits_ > kRingSlots) throw TransportError("the peer returned credits that it never had");
}

bool Outbox::send(Connection& connection, Tally& tally) {
  while (!empty()) {
    const bool slot_is_next = !slots_.empty() && slots_[0].writes_before == writes_sent_;
    if (!(slot_is_next ? send_slot(connection, tally) : send_write(connection, tally))) break;
  }
  // Credits overtake the queue, or two full rings would wait for each other.
  if (Lane& lane = *connection.lanes()[0]; credits_are_due() && has_room(lane, tally)) {
    lane.add(connection.slot_transfer(lane, 0, 0), nullptr);
    lane.flag_last(Immediate{0, std::exchange(owed_, 0)}.pack(), false);
    ++tally.credit_messages;
  }
  for (Lane* lane : connection.lanes()) lane->post();
  return empty() && !credits_are_due();
}

bool Outbox::send_write(Connection& connection, Tally& tally) {
  const Write& write = writes_[0];
  const std::vector<Lane*>& lanes = connection.lanes();
  const size_t stripes = std::clamp<size_t>(write.bytes / kMinStripeBytes, 1, lanes.size());
  const size_t share = ((write.bytes - 1) / (stripes * kStripeAlignment) + 1) * kStripeAlignment;
  const size_t piece = std::min<size_t>(share, connection.max_message_bytes());

  while (sent_of_write_ < write.bytes) {
    const uint32_t position = stripes > 1 ? next_lane_ : 0;
    Lane& lane = *lanes[position];
    if (!has_room(lane, tally)) return false;
    const uint32_t bytes = std::min(piece, write.bytes - sent_of_write_);
    lane.add({write.source + sent_of_write_, bytes, write.local_keys[lane.rail()],
              write.target + sent_of_write_, write.remote_keys[lane.rail()]},
             write.owner);
    sent_of_write_ += bytes;
    queued_bytes_ -= bytes;
    if (stripes > 1) {
      next_lane_ = (position + 1) % lanes.size();
      ++tally.stripes;
    }
    if (position > 0) unflagged_ = striped_ |= LaneMask{1} << position;
  }
  sent_of_write_ = 0;
  ++writes_sent_;
  writes_.pop();
  return true;
}

bool Outbox::flag_stripes(Connection& connection, Tally& tally) {
  for (; unflagged_; unflagged_ &= unflagged_ - 1) {
    Lane& lane = *connection.lanes()[__builtin_ctz(unflagged_)];
    if (!has_room(lane, tally)) return false;
    // The flag travels alone, because adaptive routing leaves a write with immediate on one path.
    lane.add(connection.slot_transfer(lane, 0, 0), nullptr);
    // Not solicited: a peer that holds a slot without its flags asks for every completion.
    lane.flag_last(0, false);
  }
  return true;
}

bool Outbox::send_slot(Connection& connection, Tally& tally) {
  if (credits_ == 0) {
    ++tally.credit_stalls;
    return false;
  }
  Lane& lane = *connection.lanes()[0];
  if (!flag_stripes(connection, tally) || !has_room(lane, tally)) return false;

  const Slot& slot = slots_[0];
  std::byte* staged = connection.outgoing_slot(slots_sent_);
  std::memcpy(staged, &striped_, sizeof striped_);
  std::memcpy(staged + sizeof striped_, slot.notices, slot.bytes);
  striped_ = 0;

  Immediate immediate{uint32_t{sizeof striped_} + slot.bytes, std::exchange(owed_, 0)};
  if (slot.urgent) immediate.wakes = Wake::urgent;
  if (--credits_ == 0) immediate.wakes = Wake::never;  // the peer has to make room
  lane.add(connection.slot_transfer(lane, slots_sent_++, immediate.slot_bytes), nullptr);
  lane.flag_last(immediate.pack(), immediate.wakes != Wake::always);
  slots_.pop();
  return true;
}

}  // namespace rdma::verbs

#endif
