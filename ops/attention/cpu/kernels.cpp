#include <spool/core/cpu/backend.h>
#include <spool/ops/attention/cpu/blocks.h>
#include <spool/ops/attention/detail/kernels.h>

namespace spool::detail::cpu {
namespace {

struct CpuAttention final : AttentionKernels {
  void attend(const attention::Solution& out, const attention::Problem& problem) const override {
    prefers_rows(problem) ? attend_by_rows(out, problem) : attend_by_blocks(out, problem);
  }
  void attend_backward(const attention::Gradients& out, const Tensor& output_grad,
                       const attention::Solution& solution,
                       const attention::Problem& problem) const override {
    cpu::attend_backward(out, output_grad, solution, problem);
  }
};

}  // namespace

const AttentionKernels& attention_kernels() { return immortal<CpuAttention>(); }

}  // namespace spool::detail::cpu
