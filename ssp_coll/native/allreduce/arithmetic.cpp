#include "ssp_coll/native/allreduce/arithmetic.hpp"

#include <algorithm>

namespace ssp {
namespace {

// From here on, a call's arrays and slots together outgrow the last-level cache.
constexpr size_t kBypassCacheBytes = 8 << 20;

}  // namespace

HostArithmetic::HostArithmetic(const Spec& spec, size_t count)
    : user_(spec.dtype),
      wire_(spec.wire_dtype()),
      op_(spec.op),
      bypass_cache_(count * size_of(wire_) >= kBypassCacheBytes) {}

void HostArithmetic::take(void* slot, const void* x, size_t count) {
  if (wire_ != user_) return convert(wire_, slot, user_, x, count);
  auto copy = [&](bool bypass) { reduce({wire_, op_, 1, bypass}, slot, &x, 1, count); };
  bypass_cache_ ? copy(true) : store_policy_.run(count * size_of(wire_), copy);
}

void HostArithmetic::combine(void* slot, const Operands& operands, size_t count) {
  reduce({wire_, op_}, slot, operands.data(), operands.size(), count);
}

void HostArithmetic::deliver(void* out, const Operands& operands, size_t count, uint32_t divisor) {
  if (operands.empty()) return fill_identity(user_, op_, out, count);
  if (wire_ == user_) {
    return reduce({wire_, op_, divisor, bypass_cache_}, out, operands.data(), operands.size(),
                  count);
  }
  float tile[2048];
  for (size_t done = 0; done < count; done += std::size(tile)) {
    const size_t length = std::min(count - done, std::size(tile));
    tile_operands_.clear();
    for (const void* operand : operands) {
      tile_operands_.push_back(static_cast<const float*>(operand) + done);
    }
    reduce({wire_, op_, divisor}, tile, tile_operands_.data(), tile_operands_.size(), length);
    convert(user_, static_cast<uint16_t*>(out) + done, wire_, tile, length);
  }
}

}  // namespace ssp
