#include <spool/train/optim/parameters.h>

#include <unordered_map>
#include <unordered_set>

#include <spool/autograd/grad_mode.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>

namespace spool::detail {

void check_parameters(const char* op, TensorList parameters) {
  const NoGrad unrecorded;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    if (!parameter.defined()) fail("{}: parameter {} is an unset tensor", op, i);
    if (!is_differentiable(parameter.dtype())) {
      fail("{}: parameter {} is {}, but must be floating or complex", op, i, parameter.dtype());
    }
    if (!parameter.is_leaf()) {
      fail(
          "{}: parameter {} is the result of a recorded op, so it would never get a gradient; "
          "compute its values first and then call set_requires_grad(true)",
          op, i);
    }
    check_writable(op, parameter);
  }
}

void check_no_aliasing(const char* op, TensorList parameters) {
  std::unordered_map<const void*, std::size_t> first_at;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].numel() == 0) continue;
    const std::size_t first = first_at.try_emplace(parameters[i].raw_data(), i).first->second;
    if (!parameters[first].is(parameters[i])) {
      fail(
          "{}: parameters {} and {} are different leaves in the same memory; to tie them use one "
          "tensor for both, and to part them use clone",
          op, first, i);
    }
  }
}

std::vector<Tensor> distinct_parameters(const char* op, TensorList parameters) {
  check_parameters(op, parameters);
  std::unordered_set<const TensorBody*> seen;
  std::vector<Tensor> distinct;
  for (const Tensor& parameter : parameters) {
    if (seen.insert(&body_of(parameter)).second) distinct.push_back(parameter);
  }
  return distinct;
}

}  // namespace spool::detail
