#include <algorithm>

#include <spool/core/check.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/shape/shape.h>
#include <spool/transforms/scan.h>

namespace spool {
namespace {

using namespace detail;
using Tensors = std::vector<Tensor>;

void check_arguments(TensorList elements, TensorList initial) {
  if (elements.empty() || initial.empty()) {
    fail(
        "scan: there are {} tensors of elements and {} initial values, but each needs at least one",
        elements.size(), initial.size());
  }
  for (const Tensor& value : initial) check_defined("scan", "an initial value", value);
  for (std::size_t i = 0; i < elements.size(); ++i) {
    check_defined("scan", "a tensor of elements", elements[i]);
    if (elements[i].rank() == 0) fail("scan: tensor {} of the elements has no axis to scan", i);
    if (elements[i].size(0) != elements[0].size(0)) {
      fail("scan: tensor {} of the elements has shape {}, but tensor 0 has {}; axis 0 must agree",
           i, elements[i].shape(), elements[0].shape());
    }
  }
}

void check_step(const Tensors& results, TensorList initial, std::int64_t position) {
  if (results.size() != initial.size()) {
    fail("scan: the step returned {} accumulators at element {}, but there are {}", results.size(),
         position, initial.size());
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Tensor& now = results[i];
    const Tensor& first = initial[i];
    check_defined("scan", "an accumulator that the step returned", now);
    if (now.shape() != first.shape() || now.dtype() != first.dtype() ||
        now.device() != first.device()) {
      fail("scan: at element {} accumulator {} became {} {} on {}, but it started as {} {} on {}",
           position, i, now.dtype(), now.shape(), now.device(), first.dtype(), first.shape(),
           first.device());
    }
  }
}

}  // namespace

Tensors scan(const std::function<Tensors(const Tensors&, const Tensors&)>& step,
             TensorList elements, TensorList initial, const ScanOptions& options) {
  check_arguments(elements, initial);
  const std::int64_t count = elements[0].size(0);
  std::vector<Tensors> slices(count);
  for (const Tensor& tensor : elements) {
    const Tensors parts = unstack(tensor);
    for (std::int64_t i = 0; i < count; ++i) slices[i].push_back(parts[i]);
  }

  Tensors accumulators(initial.begin(), initial.end());
  std::vector<Tensors> histories(initial.size());
  const auto remember = [&] {
    for (std::size_t i = 0; i < histories.size(); ++i) histories[i].push_back(accumulators[i]);
  };
  if (options.inclusive) remember();
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t position = options.reverse ? count - 1 - i : i;
    accumulators = step(accumulators, slices[position]);
    check_step(accumulators, initial, position);
    remember();
  }

  Tensors results;
  for (std::size_t i = 0; i < histories.size(); ++i) {
    Tensors& history = histories[i];
    if (options.reverse) std::reverse(history.begin(), history.end());
    results.push_back(history.empty() ? slice(unsqueeze(initial[i], 0), 0, 0, 0) : stack(history));
  }
  return results;
}

Tensor scan(const std::function<Tensor(const Tensor&, const Tensor&)>& step, const Tensor& elements,
            const Tensor& initial, const ScanOptions& options) {
  const auto step_all = [&](const Tensors& accumulators, const Tensors& slices) {
    return Tensors{step(accumulators[0], slices[0])};
  };
  return scan(step_all, TensorList(&elements, 1), TensorList(&initial, 1), options)[0];
}

}  // namespace spool
