#include "ssp_coll/native/allreduce/arithmetic.hpp"

#include <algorithm>

namespace ssp {
namespace {

// From here on, a call's arrays and slots together outgrow the last-level cache.
constexpr size_t kBypassCacheBytes = 8 << 20;
// Below this, the ways to copy cost the same.
constexpr size_t kTimedStoreBytes = 2 << 10;
// A piece and its operands stay in the second-level cache.
constexpr size_t kPieceBytes = 128 << 10;
// Each piece costs a system call and an acknowledgement, which outweighs that.
constexpr size_t kSocketPieceBytes = 512 << 10;

std::vector<Store> stores_worth_trying(size_t bytes, bool streams_to_socket) {
  if (bytes < kTimedStoreBytes) return {Store::vector};
  if (streams_to_socket) return {Store::vector, Store::string};
  if (bytes >= kBypassCacheBytes) return {Store::past_cache};
  return {Store::vector, Store::string, Store::past_cache};
}

}  // namespace

HostArithmetic::HostArithmetic(const Spec& spec, size_t count, bool streams_to_socket)
    : user_(spec.dtype),
      wire_(spec.wire_dtype()),
      op_(spec.op),
      piece_bytes_(streams_to_socket ? kSocketPieceBytes : kPieceBytes),
      bypass_cache_(count * size_of(wire_) >= kBypassCacheBytes),
      store_policy_(stores_worth_trying(count * size_of(wire_), streams_to_socket)) {}

void HostArithmetic::take(void* slot, const void* x, size_t count) {
  if (wire_ != user_) return convert(wire_, slot, user_, x, count);
  store_policy_.measure([&] { copy(store_policy_.store(), wire_, slot, x, count); });
}

void HostArithmetic::combine(void* slot, const Operands& operands, size_t count) {
  store_policy_.measure([&] {
    reduce({wire_, op_}, slot, operands.data(), operands.size(), count);
  });
}

void HostArithmetic::deliver(void* out, const Operands& operands, size_t count, uint32_t divisor) {
  if (operands.empty()) return fill_identity(user_, op_, out, count);
  if (wire_ != user_) return deliver_narrowed(out, operands, count, divisor);
  store_policy_.measure([&] {
    reduce({wire_, op_, divisor, bypass_cache_}, out, operands.data(), operands.size(), count);
  });
}

void HostArithmetic::deliver_narrowed(void* out, const Operands& operands, size_t count,
                                      uint32_t divisor) {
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
