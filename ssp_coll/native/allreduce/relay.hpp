// A few cells through which a large contribution also reaches readers on this host. Its slot is
// written past the cache, so a reader that takes each piece from a cell instead saves a trip to
// memory. A cell is only a second copy: any piece can go without one, and be read from the slot.
//
// Cells are filled and released in order, and one is refilled only after every reader's credit.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "rdma/native/fabric.hpp"
#include "ssp_coll/native/allreduce/layout.hpp"

namespace ssp {

class RelayWriter {
 public:
  RelayWriter(size_t offset, const std::vector<int>& readers) : offset_(offset) {
    for (int reader : readers) released_[reader] = 0;
  }

  bool has_free_cell() const {
    return std::all_of(released_.begin(), released_.end(),
                       [&](const auto& reader) { return filled_ - reader.second < kRelayCells; });
  }
  // Returns the cell's offset in the region.
  size_t fill() { return offset_ + filled_++ % kRelayCells * kPieceBytes; }

  void on_credit(int reader, uint64_t released) {
    const auto found = released_.find(reader);
    if (found == released_.end() || released > filled_) {
      throw rdma::TransportError("a credit arrived for a piece that was not relayed");
    }
    found->second = released;
  }

 private:
  size_t offset_;
  uint64_t filled_ = 0;
  std::map<int, uint64_t> released_;  // by reader
};

class RelayReader {
 public:
  // Elements [begin, end) of a step's value, at an offset in the writer's region.
  struct Piece {
    uint64_t step;
    size_t begin;
    size_t end;
    size_t offset;
  };

  void hold(const Piece& piece) {
    if (held_ - released_ == kRelayCells) {
      throw rdma::TransportError("a piece was relayed without a credit");
    }
    pieces_[held_++ % kRelayCells] = piece;
  }

  // The offset of the cell that has just these elements.
  std::optional<size_t> find(uint64_t step, size_t begin, size_t end) const {
    const Piece* piece = oldest(step);
    if (!piece || piece->begin != begin || piece->end != end) return std::nullopt;
    return piece->offset;
  }

  // The step's elements up to `end` have been read. Returns whether that freed a cell.
  bool release(uint64_t step, size_t end) {
    const uint64_t before = released_;
    while (oldest(step) && oldest(step)->end <= end) ++released_;
    return released_ > before;
  }
  uint64_t released() const { return released_; }

 private:
  const Piece* oldest(uint64_t step) const {
    const Piece& piece = pieces_[released_ % kRelayCells];
    return released_ < held_ && piece.step == step ? &piece : nullptr;
  }

  Piece pieces_[kRelayCells] = {};
  uint64_t held_ = 0;
  uint64_t released_ = 0;
};

}  // namespace ssp
