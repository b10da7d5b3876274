#include "ssp_coll/native/allreduce/compressor.hpp"

#include <algorithm>
#include <cstring>

#include "rdma/native/fabric.hpp"

namespace ssp {

void mark_packing(Program& program, int ranks) {
  for (Segment& segment : program) {
    int own = kOwn;
    for (size_t index = 0; index < segment.nodes.size(); ++index) {
      Node& node = segment.nodes[index];
      const bool is_contribution = node.is_contribution();
      std::replace(node.inputs.begin(), node.inputs.end(), kOwn, own);
      // In a hypercube, another rank may work out the same result and send it to its guest.
      const int inputs = node.inputs.size();
      node.packs =
          !node.readers.empty() || (segment.is_result(node) && inputs > 1 && inputs < ranks);
      if (is_contribution && node.packs) own = -2 - static_cast<int>(index);
    }
  }
}

Compressor::Compressor(const Spec& spec, size_t piece)
    : dtype_(spec.wire_dtype()),
      codec_(block_codec(spec.compression, dtype_)),
      sum_(piece * size_of(dtype_)) {}

Compressor::Residual* Compressor::add_residual(size_t count) {
  const size_t bytes = count * size_of(dtype_);
  try {
    return &residuals_.emplace_back(Residual{std::vector<std::byte>(bytes)});
  } catch (const std::bad_alloc&) {
    throw rdma::ResourceError("cannot allocate " + std::to_string(bytes) +
                              " bytes for what compression holds back");
  }
}

void Compressor::unpack(Operands& plain, const Operands& packed, size_t begin, size_t count) {
  auto kernel = codec_.unpack;
  for (const void* value : packed) {
    kernel(sum_.data(), static_cast<const std::byte*>(value) + packed_bytes(begin), count);
    kernel = codec_.add_unpacked;
  }
  if (!packed.empty()) plain.push_back(sum_.data());
}

void Compressor::write(std::byte* value, bool packed, Operands& plain, Residual& residual,
                       size_t begin, size_t count) {
  const size_t size = size_of(dtype_);
  std::byte* rest = residual.values.data() + begin * size;
  if (packed) {
    const void* sum = plain.front();
    if (plain.size() > 1) {
      reduce({dtype_, Op::sum}, sum_.data(), plain.data(), plain.size(), count);
      sum = sum_.data();
    }
    codec_.pack(value + packed_bytes(begin), rest, sum, count);
    residual.owes = true;
    return;
  }
  plain.push_back(rest);
  reduce({dtype_, Op::sum}, value + begin * size, plain.data(), plain.size(), count);
  std::fill_n(rest, count * size, std::byte{0});
  residual.owes = false;
}

void Compressor::relay(std::byte* value, const void* packed, size_t begin, size_t count) const {
  const size_t offset = packed_bytes(begin);
  std::memcpy(value + offset, static_cast<const std::byte*>(packed) + offset, packed_bytes(count));
}

}  // namespace ssp
