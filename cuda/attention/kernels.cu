#include <spool/cuda/attention/kernels.h>
#include <spool/cuda/backend.h>
#include <spool/ops/attention/detail/kernels.h>

namespace spool::detail::cuda {
namespace {

struct CudaAttention final : AttentionKernels {
  void attend(const attention::Solution& out, const attention::Problem& problem) const override {
    flash::forward(out, problem);
  }

  void attend_backward(const attention::Gradients& out, const Tensor& output_grad,
                       const attention::Solution& solution,
                       const attention::Problem& problem) const override {
    flash::backward(out, output_grad, solution, problem);
  }
};

}  // namespace

const AttentionKernels& attention_kernels() { return immortal<CudaAttention>(); }

}  // namespace spool::detail::cuda
