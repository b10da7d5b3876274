// What a table sends and receives. Whatever arrives is consumed without waiting for room to answer,
// so two full mailboxes cannot block each other.
#include <algorithm>

#include "ssp_coll/native/engine/engine.hpp"
#include "ssp_coll/native/table/table.hpp"

namespace ssp::table {
namespace {

constexpr size_t kAllOutboxesBytes = 2 << 20;
constexpr size_t kMostPayloadBytes = 256 << 10;
constexpr size_t kIdBytes = sizeof(uint64_t);

size_t data_offset(size_t count) { return aligned(count * kIdBytes); }

}  // namespace

void Table::allocate_mailboxes() {
  // The same on every rank, since a payload has one offset in the outbox and in the inbox.
  const size_t row = shape_.delta_bytes() + kIdBytes;
  const size_t share = kAllOutboxesBytes / size_ / Outbox::kLargestPerRing;
  const size_t shard = (shape_.rows / size_ + 1) * row + kAlignment;
  largest_payload_ = aligned(
      std::max({std::min({share, shard, kMostPayloadBytes}), kMostRemarkBytes, row + kAlignment}));
  const size_t ring = Outbox::kLargestPerRing * largest_payload_;

  peers_.assign(size_, Peer(largest_payload_));
  std::set<int> neighbours;
  std::map<int, size_t> inboxes;
  size_t bytes = 0;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    neighbours.insert(peer);
    peers_[peer].outbox_start = bytes;
    bytes += ring;
    if (is_on(*group_, peer, "shm")) continue;
    inboxes[peer] = bytes;
    bytes += ring;
  }
  bytes = std::max(bytes, kAlignment);
  allocate(bytes, bytes, neighbours, inboxes);
  stats_.memory_bytes = bytes;
}

size_t Table::stride(Topic topic) const {
  if (topic == Topic::increments || topic == Topic::assignments) return shape_.delta_bytes();
  return topic == Topic::replies || topic == Topic::pushes ? shape_.row_bytes() : 0;
}

size_t Table::payload_bytes(Topic topic, size_t count) const {
  return topic == Topic::remark ? count : data_offset(count) + count * stride(topic);
}

size_t Table::most_rows(Topic topic) const {
  return (largest_payload_ - kAlignment) / (kIdBytes + stride(topic));
}

Batch Table::batch_at(const std::byte* payload, Topic topic, size_t count) const {
  return {reinterpret_cast<const uint64_t*>(payload), payload + data_offset(count), count,
          stride(topic)};
}

std::byte* Table::outbox_at(int peer, size_t offset) const {
  return region()->data() + peers_[peer].outbox_start + offset;
}

std::byte* Table::next_payload(int peer) const {
  return outbox_at(peer, peers_[peer].outbox.next_offset());
}

bool Table::attentive() const {
  return !finished() || std::any_of(peers_.begin(), peers_.end(),
                                    [](const Peer& peer) { return !peer.outbox.has_room(); });
}

// A notice can come before the handshake has ended here, when its payload cannot be read yet.
void Table::on_notice(int peer, std::string_view notice) {
  peers_[peer].inbox.push_back(Decoder(notice).get<Message>());
}

bool Table::exchange() {
  bool moved = apply_own_increments();
  if (!running()) return moved;
  for (int peer = 0; peer < size_; ++peer) {
    auto& inbox = peers_[peer].inbox;
    for (; !inbox.empty(); inbox.pop_front()) consume(peer, inbox.front());
  }
  peers_[rank_].complete = owner_->floor();
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) moved |= send_all(peer);
  }
  return moved;
}

bool Table::apply_own_increments() {
  const size_t count = std::min(pending_->due(rank_), rows_per_turn_);
  pending_->take(rank_, count, [&](uint64_t row, const std::byte* delta) {
    owner_->add(shape_.home(row).index, delta, rank_);
  });
  owner_->note_position(rank_, pending_->covered(rank_));
  return count > 0;
}

void Table::consume(int rank, const Message& message) {
  Peer& peer = peers_[rank];
  peer.outbox.release(message.consumed);
  if (message.topic == Topic::credit) return;
  if (message.topic > Topic::pushes || message.offset % kAlignment != 0) {
    throw rdma::TransportError("a table's message is malformed");
  }
  const size_t bytes = payload_bytes(message.topic, message.count);
  const std::byte* data = payload(rank, message.offset, bytes);
  if (message.topic == Topic::remark) {
    peer.remarks[peer.flushes++ % 2].assign(reinterpret_cast<const char*>(data), bytes);
  } else {
    apply(rank, message.topic, batch_at(data, message.topic, message.count));
  }
  owner_->note_position(rank, message.covered);
  peer.complete = message.pushed;
  peer.flags = message.header.flags;
  ++peer.consumed;
  peer.uncredited_bytes += Outbox::room_for(bytes);
  stats_.bytes_received += bytes;
}

void Table::apply(int peer, Topic topic, const Batch& batch) {
  if (topic == Topic::replies || topic == Topic::pushes) {
    // What the owner had not consumed when it sent these rows is still in the outbox.
    unseen_.clear();
    for (const Outbox::Entry& sent : peers_[peer].outbox.unconsumed()) {
      if (sent.topic != Topic::increments) continue;
      unseen_.push_back(batch_at(outbox_at(peer, sent.offset), sent.topic, sent.count));
    }
    return cache_->update(batch, topic == Topic::replies, unseen_);
  }
  indices_.resize(batch.count);
  for (size_t at = 0; at < batch.count; ++at)
    indices_[at] = own_index(batch.rows[at] & ~kForgetBit);
  for (size_t at = 0; at < batch.count; ++at) {
    if (at + kLookAhead < batch.count) {
      owner_->prefetch(indices_[at + kLookAhead]);
      prefetch_row(batch.at(at + kLookAhead), batch.stride);
    }
    const uint64_t index = indices_[at];
    if (topic == Topic::increments) {
      owner_->add(index, batch.at(at), peer);
    } else if (topic == Topic::assignments) {
      owner_->assign(index, batch.at(at));
    } else if (batch.rows[at] & kForgetBit) {
      owner_->forget(peer, index);
    } else {
      owner_->fetch(peer, index);
    }
  }
}

uint64_t Table::own_index(uint64_t row) const {
  const RowHome home = shape_.home(row);
  if (row >= shape_.rows || home.owner != rank_) {
    throw rdma::TransportError("a message names a row that this rank does not own");
  }
  return home.index;
}

bool Table::send_all(int rank) {
  Peer& peer = peers_[rank];
  auto room = [&] { return peer.outbox.has_room(); };
  // The remark goes first, so that it has arrived when the flush's position has.
  bool any = room() && send_remark(rank);
  // The topics take turns, so that a flood of one cannot hold up another.
  for (bool sent = true; sent; any |= sent) {
    sent = room() && send_requests(rank);
    sent |= room() && send_rows(rank, Topic::replies);
    sent |= room() && send_increments(rank);
    sent |= room() && send_rows(rank, Topic::pushes);
  }
  any |= room() && send_positions(rank);
  // Until the peer could be waiting for it, a credit rides along with the next message.
  if (peer.uncredited_bytes >= largest_payload_ ||
      peer.consumed - peer.credited >= Outbox::kMostMessages / 2) {
    post(rank, Topic::credit, 0);
  }
  return any;
}

bool Table::send_remark(int peer) {
  if (!peers_[peer].owed_remark) return false;
  peers_[peer].owed_remark = false;
  std::memcpy(next_payload(peer), remark_.data(), remark_.size());
  post(peer, Topic::remark, remark_.size());
  return true;
}

bool Table::send_requests(int peer) {
  std::deque<uint64_t>& requests = cache_->requests(peer);
  if (requests.empty()) return false;
  const size_t count = std::min(requests.size(), most_rows(Topic::requests));
  std::copy_n(requests.begin(), count, reinterpret_cast<uint64_t*>(next_payload(peer)));
  requests.erase(requests.begin(), requests.begin() + count);
  post(peer, Topic::requests, count);
  return true;
}

bool Table::send_increments(int peer) {
  if (pending_->due(peer) == 0) return false;
  const Topic topic = assigning_ ? Topic::assignments : Topic::increments;
  const size_t count = std::min(pending_->due(peer), most_rows(topic));
  const size_t bytes = stride(topic);
  auto* rows = reinterpret_cast<uint64_t*>(next_payload(peer));
  std::byte* data = next_payload(peer) + data_offset(count);
  pending_->take(peer, count, [&](uint64_t row, const std::byte* delta) {
    *rows++ = row;
    std::memcpy(data, delta, bytes);
    data += bytes;
  });
  if (!assigning_) cache_->add_sent(batch_at(next_payload(peer), topic, count));
  post(peer, topic, count);
  return true;
}

bool Table::send_rows(int peer, Topic topic) {
  indices_.clear();
  if (topic == Topic::replies) {
    owner_->take_replies(peer, most_rows(topic), indices_);
  } else {
    owner_->take_pushes(peer, most_rows(topic), indices_);
  }
  if (indices_.empty()) return false;
  const size_t bytes = stride(topic);
  auto* rows = reinterpret_cast<uint64_t*>(next_payload(peer));
  std::byte* data = next_payload(peer) + data_offset(indices_.size());
  for (size_t at = 0; at < indices_.size(); ++at) {
    if (at + kLookAhead < indices_.size()) owner_->prefetch(indices_[at + kLookAhead]);
    const uint64_t index = indices_[at];
    *rows++ = shape_.row_at({rank_, index});
    std::memcpy(data, owner_->row(index), bytes);
    data += bytes;
  }
  post(peer, topic, indices_.size());
  return true;
}

bool Table::send_positions(int rank) {
  const Peer& peer = peers_[rank];
  const bool news = before(peer.told_covered, pending_->covered(rank)) ||
                    before(peer.told_pushed, owner_->pushed(rank));
  if (news) post(rank, Topic::positions, 0);
  return news;
}

// Sends what has been written at `next_payload`.
void Table::post(int rank, Topic topic, size_t count) {
  Peer& peer = peers_[rank];
  Message message{{}, topic, {}, static_cast<uint32_t>(count), 0, peer.consumed, {}, {}};
  peer.credited = peer.consumed;
  peer.uncredited_bytes = 0;
  if (topic == Topic::credit) return send(rank, message, false);

  const size_t offset = peer.outbox.next_offset();
  const Payload sent{peer.outbox_start + offset, address(rank).inbox + offset,
                     payload_bytes(topic, count)};
  peer.outbox.add(topic, count, sent.bytes);
  message.offset = arrival_offset(rank, sent);
  // A rank that flushes or has ended sets no pace.
  if (position_.clock != kForever) message.header.flags = bound_.flags();
  message.covered = pending_->covered(rank);
  message.pushed = owner_->pushed(rank);
  // A reader can take in its pushes when it next reads. An owner has to act at once.
  const bool for_owner = (topic != Topic::pushes && topic != Topic::positions) ||
                         before(peer.told_covered, message.covered);
  peer.told_covered = message.covered;
  peer.told_pushed = message.pushed;
  send(rank, message, for_owner || !peer.outbox.has_room(), sent);
}

}  // namespace ssp::table
