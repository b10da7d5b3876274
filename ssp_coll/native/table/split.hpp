// A stretch of a call's rows, as those that this rank owns and the others. One loop over both kinds
// would mispredict a branch at every other row.
#pragma once

#include <stdexcept>
#include <vector>

#include "ssp_coll/native/table/shape.hpp"

namespace ssp::table {

struct RowList {
  std::vector<uint64_t> rows;
  std::vector<size_t> places;  // in the call
  size_t next = 0;
  size_t end = 0;

  size_t left() const { return end - next; }
  void restart(size_t room) {
    next = end = 0;
    if (rows.size() >= room) return;
    rows.resize(room);
    places.resize(room);
  }
};

struct Split {
  RowList own, others;

  bool done() const { return own.left() + others.left() == 0; }
  void clear() {
    own.restart(0);
    others.restart(0);
  }

  // Takes `rows[begin, end)`. Own rows are listed by their index in the shard.
  void fill(const Shape shape, int rank, const uint64_t* rows, size_t begin, size_t end) {
    own.restart(end - begin);
    others.restart(end - begin);
    size_t owned = 0, rest = 0;
    for (size_t place = begin; place < end; ++place) {
      const uint64_t row = rows[place];
      // Checked again here, because another thread could write to the caller's array.
      if (row >= shape.rows) throw std::out_of_range("row ids were changed during a call");
      const RowHome home = shape.home(row);
      own.rows[owned] = home.index;
      others.rows[rest] = row;
      own.places[owned] = others.places[rest] = place;
      owned += home.owner == rank;
      rest += home.owner != rank;
    }
    own.end = owned;
    others.end = rest;
  }
};

}  // namespace ssp::table
