#pragma once

#include <algorithm>
#include <array>

#include "ssp_coll/native/allreduce/arithmetic.hpp"
#include "ssp_coll/native/cuda/queue.hpp"

namespace ssp::cuda {

// As in ssp_coll/_allreduce/kernels.cu. They fill most of the 4 KiB that a kernel's arguments may
// take.
inline constexpr size_t kMaxOperands = 480;

// take, combine and deliver, compiled for one collective's types and op.
using Kernels = std::array<uintptr_t, 3>;

// Only queues kernels.
class GpuArithmetic final : public Arithmetic {
 public:
  GpuArithmetic(std::shared_ptr<Queue> queue, const Kernels& kernels)
      : queue_(std::move(queue)), kernels_(kernels) {}

  // Large, since each piece that is sent costs a launch and an event.
  size_t piece_bytes() const override { return 8 << 20; }

  void take(void* slot, const void* x, size_t count) override { fold(0, slot, &x, 1, count, 1); }
  void combine(void* slot, const Operands& operands, size_t count) override {
    fold(1, slot, operands.data(), operands.size(), count, 1);
  }
  void deliver(void* out, const Operands& operands, size_t count, uint32_t divisor) override {
    fold(2, out, operands.data(), operands.size(), count, divisor);
  }

 private:
  void fold(size_t kernel, void* out, const void* const* operands, uint32_t operand_count,
            uint64_t count, uint32_t divisor) {
    if (operand_count > kMaxOperands) {
      throw rdma::ResourceError("a GPU kernel takes at most " + std::to_string(kMaxOperands) +
                                " operands; use algorithm='halving_doubling' or 'hypercube'");
    }
    std::copy_n(operands, operand_count, operands_);
    void* arguments[] = {&out, operands_, &operand_count, &count, &divisor};
    queue_->launch(reinterpret_cast<Function>(kernels_[kernel]), count, arguments);
  }

  const std::shared_ptr<Queue> queue_;
  const Kernels kernels_;
  const void* operands_[kMaxOperands] = {};
};

}  // namespace ssp::cuda
