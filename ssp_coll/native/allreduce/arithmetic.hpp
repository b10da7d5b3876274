// Everything that a collective does to elements. The executors only pass addresses around.
#pragma once

#include <vector>

#include "ssp_coll/native/allreduce/layout.hpp"
#include "ssp_coll/native/allreduce/store_policy.hpp"

namespace ssp {

using Operands = std::vector<const void*>;

class Arithmetic {
 public:
  virtual ~Arithmetic() = default;
  // How much to work on at a time. It also bounds a collective's turn.
  virtual size_t piece_bytes() const = 0;
  // Calls that ranks make together have the same number, counted from 0.
  virtual void begin_call(uint64_t /*number*/) {}
  // A contribution, from the caller's type to the wire's.
  virtual void take(void* slot, const void* x, size_t count) = 0;
  // One or more wire values into another.
  virtual void combine(void* slot, const Operands&, size_t count) = 0;
  // As the kernel of that name, where it applies. Returns how many elements it has done.
  virtual size_t sum_all_but_each(void* const* /*slots*/, const Operands&, size_t /*count*/) {
    return 0;
  }
  // Any number of wire values into the caller's type.
  virtual void deliver(void* out, const Operands&, size_t count, uint32_t divisor) = 0;
  // Both, where the two types are the same.
  virtual void take_and_deliver(void* slot, const void* x, void* out, const Operands& operands,
                                size_t count, uint32_t divisor) {
    take(slot, x, count);
    deliver(out, operands, count, divisor);
  }
};

class HostArithmetic final : public Arithmetic {
 public:
  // With `streams_to_socket`, the kernel copies each piece of a slot as soon as it is written.
  HostArithmetic(const Spec&, const Layout&, bool streams_to_socket);

  size_t piece_bytes() const override { return piece_bytes_; }
  void begin_call(uint64_t number) override { store_policy_.enter(number); }
  void take(void* slot, const void* x, size_t count) override;
  void combine(void* slot, const Operands&, size_t count) override;
  size_t sum_all_but_each(void* const* slots, const Operands&, size_t count) override;
  void deliver(void* out, const Operands&, size_t count, uint32_t divisor) override;
  void take_and_deliver(void* slot, const void* x, void* out, const Operands&, size_t count,
                        uint32_t divisor) override;

 private:
  void deliver_narrowed(void* out, const Operands&, size_t count, uint32_t divisor);

  const Dtype user_;
  const Dtype wire_;
  const Op op_;
  const size_t piece_bytes_;
  const bool is_tiny_;
  StorePolicy store_policy_;
  Operands tile_operands_;
};

}  // namespace ssp
