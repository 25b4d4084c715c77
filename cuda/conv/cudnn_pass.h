#pragma once

#include <spool/ops/conv/detail/kernels.h>

namespace spool::detail::cuda {

/// Queues the pass with a direct, deterministic algorithm, or returns false if cuDNN has none for
/// it. The padding is even, the tensors are aligned to 16 bytes and have under 2^31 elements. If
/// there is a bias, the result holds it already and is added to. With channels_last, the weight's
/// channels are last in memory too.
bool try_cudnn(ConvPass pass, const Convolution& conv, const ConvTensors& tensors);

}  // namespace spool::detail::cuda
