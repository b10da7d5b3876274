// Rounds the values that a node sends, and keeps what that drops for the node's next value.
//
// Only edges are compressed: contributions and waiting sums stay exact, and a packed value lies at
// the start of an ordinary slot or mailbox. A value is packed if some rank behind it is still
// calling. Otherwise it is the node's last of the round, and goes exact, with the residual in it.
#pragma once

#include <deque>

#include "ssp_coll/native/allreduce/arithmetic.hpp"
#include "ssp_coll/native/kernels/blocks.hpp"

namespace ssp {

// At staleness 0, ranks get the same bits only if a node's own rank uses its value as the readers
// get it. So this marks the nodes that are packed, and has later nodes read them.
void mark_packing(Program&, int ranks);

class Compressor {
 public:
  struct Residual {
    std::vector<std::byte> values;
    bool owes = false;  // whether they can be other than zero
  };

  // No range of elements is longer than `piece`, and each starts at a multiple of kBlockElements.
  Compressor(const Spec&, size_t piece);

  size_t packed_bytes(size_t count) const { return codec_.bytes(count); }
  Residual* add_residual(size_t count);

  // Moves a range of the `packed` values, which point to their element 0, into `plain` as one sum.
  void unpack(Operands& plain, const Operands& packed, size_t begin, size_t count);
  // Writes the sum of `plain` and the residual into a range of `value`, which may be one of them.
  void write(std::byte* value, bool packed, Operands& plain, Residual&, size_t begin, size_t count);
  // Passes a packed value on as it is.
  void relay(std::byte* value, const void* packed, size_t begin, size_t count) const;

 private:
  const Dtype dtype_;
  const BlockCodec& codec_;
  std::vector<std::byte> sum_;
  std::deque<Residual> residuals_;
};

}  // namespace ssp
