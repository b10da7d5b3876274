#include "ssp_coll/native/allreduce/arithmetic.hpp"

#include <algorithm>
#include <cstring>

namespace ssp {
namespace {

// Below this, choosing a kernel costs more than the copy.
constexpr size_t kTinyBytes = 1 << 10;
// Below this, the ways to copy cost the same.
constexpr size_t kTimedStoreBytes = 2 << 10;
constexpr size_t kLongPieceBytes = 512 << 10;

// On a socket each piece costs a system call and an acknowledgement. On one host, a reader gets a
// piece sooner from the cache that it shares with the writer than from the writer's own.
size_t choose_piece_bytes(const Layout& layout, bool streams_to_socket) {
  const bool stays_cached = layout.inboxes.empty() && !layout.outgrows_cache;
  return streams_to_socket || stays_cached ? kLongPieceBytes : kPieceBytes;
}

std::vector<StorePolicy::Way> stores_to_try(const Spec& spec, const Layout& layout,
                                            bool streams_to_socket) {
  if (layout.whole_stride < kTimedStoreBytes || spec.wire_dtype() != spec.dtype)
    return {{Store::vector}};
  // A result that bypasses the cache spares memory a read, but some Xeons write it more slowly.
  if (layout.outgrows_cache) return {{Store::past_cache, true}, {Store::past_cache, false}};
  if (streams_to_socket) return {{Store::vector}, {Store::string}};
  return {{Store::vector}, {Store::string}, {Store::past_cache}};
}

}  // namespace

HostArithmetic::HostArithmetic(const Spec& spec, const Layout& layout, bool streams_to_socket)
    : user_(spec.dtype),
      wire_(spec.wire_dtype()),
      op_(spec.op),
      piece_bytes_(choose_piece_bytes(layout, streams_to_socket)),
      is_tiny_(layout.whole_stride < kTinyBytes),
      store_policy_(stores_to_try(spec, layout, streams_to_socket)) {}

void HostArithmetic::take(void* slot, const void* x, size_t count) {
  if (wire_ != user_) return convert(wire_, slot, user_, x, count);
  if (is_tiny_) return static_cast<void>(std::memcpy(slot, x, count * size_of(wire_)));
  store_policy_.time_writing(count, [&] { copy(store_policy_.way().slot, wire_, slot, x, count); });
}

void HostArithmetic::combine(void* slot, const Operands& operands, size_t count) {
  store_policy_.time_reading(
      count, [&] { reduce({wire_, op_}, slot, operands.data(), operands.size(), count); });
}

size_t HostArithmetic::sum_all_but_each(void* const* slots, const Operands& operands,
                                        size_t count) {
  const Reduction how{wire_, op_, 1, store_policy_.way().slot == Store::past_cache};
  size_t done = 0;
  store_policy_.time_reading(count, [&] {
    done = ssp::sum_all_but_each(how, slots, operands.data(), operands.size(), count);
  });
  return done;
}

void HostArithmetic::deliver(void* out, const Operands& operands, size_t count, uint32_t divisor) {
  if (operands.empty()) return fill_identity(user_, op_, out, count);
  if (wire_ != user_) return deliver_narrowed(out, operands, count, divisor);
  store_policy_.time_reading(count, [&] {
    reduce({wire_, op_, divisor, store_policy_.way().result_past_cache}, out, operands.data(),
           operands.size(), count);
  });
}

void HostArithmetic::take_and_deliver(void* slot, const void* x, void* out,
                                      const Operands& operands, size_t count, uint32_t divisor) {
  if (is_tiny_) return Arithmetic::take_and_deliver(slot, x, out, operands, count, divisor);
  store_policy_.time_both(count, [&] {
    keep_and_reduce(store_policy_.way().slot,
                    {wire_, op_, divisor, store_policy_.way().result_past_cache}, slot, x, out,
                    operands.data(), operands.size(), count);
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
