#include <cudnn.h>

#include <cstdint>
#include <vector>

#include <spool/core/raw.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/cudnn_handle.h>
#include <spool/cuda/ctc/kernels.h>
#include <spool/ops/create/create.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

constexpr int longest_for_cudnn = 255;
constexpr cudnnCTCLossAlgo_t algorithm = CUDNN_CTC_LOSS_ALGO_DETERMINISTIC;

using LossDescriptor = CudnnDescriptor<cudnnCTCLossDescriptor_t, cudnnCreateCTCLossDescriptor,
                                       cudnnDestroyCTCLossDescriptor>;

/// cuDNN documents no loss for a target that is empty or does not fit, so those are not risked.
bool is_within_limits(const CtcProblem& problem) {
  const Tensor& scores = problem.scores;
  if (scores.dtype() != DType::float32 || !problem.from_logits || scores.numel() > INT32_MAX ||
      problem.targets.longest > longest_for_cudnn) {
    return false;
  }
  for (int64_t b = 0; b < scores.size(1); ++b) {
    const CtcTarget target = problem.targets.rows()[b];
    if (target.blank() != 0 || target.length == 0 || !target.fits) return false;
  }
  return true;
}

/// int32 on the device: the frame counts, the label counts, and then all the labels.
Tensor upload_targets(const CtcProblem& problem) {
  const int64_t batch = problem.scores.size(1);
  std::vector<std::int32_t> values(2 * batch);
  for (int64_t b = 0; b < batch; ++b) {
    const CtcTarget target = problem.targets.rows()[b];
    values[b] = target.frames;
    values[batch + b] = target.length;
    for (int64_t i = 0; i < target.length; ++i) values.push_back(target.label(i));
  }
  return tensor(values, {values.size()}, {.device = problem.scores.device()});
}

bool is_supported(cudnnStatus_t status, const char* call) {
  // cuDNN 9 numbers the reasons for a refusal from their category's own status.
  if (status / 1000 == CUDNN_STATUS_NOT_SUPPORTED / 1000) return false;
  check(status, call);
  return true;
}

}  // namespace

Tensor CtcLossKernels::try_cudnn_loss(const Tensor& losses, const CtcProblem& problem) const {
  if (!is_within_limits(problem)) return {};
  const Tensor& given = problem.scores;
  const Tensor scores = is_aligned(given.raw_data()) ? packed(given) : copy_of(given);
  const int extents[] = {static_cast<int>(scores.size(0)), static_cast<int>(scores.size(1)),
                         static_cast<int>(scores.size(2))};
  const int strides[] = {extents[1] * extents[2], extents[2], 1};
  const CudnnTensorDescriptor layout;
  check(cudnnSetTensorNdDescriptor(layout, CUDNN_DATA_FLOAT, 3, extents, strides),
        "cudnnSetTensorNdDescriptor");
  const LossDescriptor loss;
  check(cudnnSetCTCLossDescriptor_v9(loss, CUDNN_DATA_FLOAT, CUDNN_LOSS_NORMALIZATION_SOFTMAX,
                                     CUDNN_CTC_ZERO_OOB_GRADIENTS, longest_for_cudnn),
        "cudnnSetCTCLossDescriptor_v9");

  const CudnnHandle handle(scores.device());
  std::size_t bytes = 0;
  if (!is_supported(
          cudnnGetCTCLossWorkspaceSize_v8(handle, algorithm, loss, layout, layout, &bytes),
          "cudnnGetCTCLossWorkspaceSize_v8")) {
    return {};
  }
  const Tensor workspace = allocate({bytes}, DType::uint8, scores.device());
  const Tensor targets = upload_targets(problem);
  const int* frames = targets.data<std::int32_t>();
  const int* lengths = frames + extents[1];
  const int* labels = lengths + extents[1];
  const Tensor gradient = allocate(scores.shape(), scores);
  const cudnnStatus_t status =
      cudnnCTCLoss_v8(handle, algorithm, loss, layout, scores.raw_data(), labels, lengths, frames,
                      losses.raw_data(), layout, gradient.raw_data(), bytes, workspace.raw_data());
  return is_supported(status, "cudnnCTCLoss_v8") ? gradient : Tensor();
}

}  // namespace spool::detail::cuda
