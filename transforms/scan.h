// A fold that keeps every step. It is made of recorded ops, so it has gradients of any order: for
// the elements, the initial values, and whatever the step captures.
#pragma once

#include <functional>
#include <vector>

#include <spool/core/options.h>
#include <spool/core/tensor.h>

namespace spool {

struct ScanOptions {
  ByName by_name = ByName();
  /// Starts from the last element. Each result still lies at its element's position.
  bool reverse = false;
  /// Adds the initial value as one more entry: the first, or the last if reversed.
  bool inclusive = false;
};

/// Runs accumulator = step(accumulator, element) along axis 0 of `elements`, from `initial`, and
/// stacks the accumulators along a new axis 0. They must keep their shape, dtype and device.
Tensor scan(const std::function<Tensor(const Tensor& accumulator, const Tensor& element)>& step,
            const Tensor& elements, const Tensor& initial, const ScanOptions& options = {});

/// The same for one or more accumulators, and one or more equally long tensors of elements.
std::vector<Tensor> scan(
    const std::function<std::vector<Tensor>(const std::vector<Tensor>& accumulators,
                                            const std::vector<Tensor>& elements)>& step,
    TensorList elements, TensorList initial, const ScanOptions& options = {});

}  // namespace spool
