// Floats packed into fewer bytes, in blocks that each have a power of two as their scale.
#pragma once

#include "ssp_coll/native/kernels/kernels.hpp"

namespace ssp {

enum class Compression : uint8_t { none, bfloat16, int8 };

// An array's last block may be shorter.
inline constexpr size_t kBlockElements = 64;

// The loops for float32 or float64 under one compression. The packed bytes are the same on every
// processor, and never outnumber the plain ones.
struct BlockCodec {
  size_t header_bytes;
  size_t code_bytes;
  // Packs `residual + values`, and leaves in `residual` what rounding dropped. A NaN or an infinity
  // is packed as itself, and leaves nothing. `packed` may start at or before `values`.
  void (*pack)(void* packed, void* residual, const void* values, size_t count);
  void (*unpack)(void* out, const void* packed, size_t count);
  void (*add_unpacked)(void* sum, const void* packed, size_t count);

  constexpr size_t bytes(size_t count) const {
    return (count + kBlockElements - 1) / kBlockElements * header_bytes + count * code_bytes;
  }
};

const BlockCodec& block_codec(Compression, Dtype);

}  // namespace ssp
