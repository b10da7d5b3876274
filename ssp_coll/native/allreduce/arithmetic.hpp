// Everything that a collective does to elements. The executors only pass addresses around.
#pragma once

#include <vector>

#include "ssp_coll/native/allreduce/program.hpp"

namespace ssp {

using Operands = std::vector<const void*>;

class Arithmetic {
 public:
  // `count` is the length of the whole array.
  Arithmetic(const Spec&, size_t count);

  bool widens() const { return wire_ != user_; }

  // A contribution, from the caller's type to the wire's.
  void take(void* slot, const void* x, size_t count) const;
  // One or more wire values into another.
  void combine(void* slot, const Operands&, size_t count) const;
  // Any number of wire values into the caller's type.
  void deliver(void* out, const Operands&, size_t count, uint32_t divisor);

 private:
  const Dtype user_;
  const Dtype wire_;
  const Op op_;
  const bool bypass_cache_;
  Operands tile_operands_;
};

}  // namespace ssp
