#include <spool/autograd/backward.h>
#include <spool/ops/create/create.h>
#include <spool/transforms/detail/lenient_grad.h>

namespace spool::detail {

std::vector<Tensor> lenient_grad(TensorList outputs, TensorList seeds, TensorList variables,
                                 bool create_graph) {
  std::vector<Tensor> roots;
  std::vector<Tensor> root_seeds;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad() || !seeds[i].defined()) continue;
    roots.push_back(outputs[i]);
    root_seeds.push_back(seeds[i]);
  }
  std::vector<Tensor> leaves;
  for (const Tensor& variable : variables) {
    if (variable.requires_grad()) leaves.push_back(variable);
  }
  const std::vector<Tensor> found =
      grad(roots, root_seeds, leaves,
           {.retain_graph = true, .create_graph = create_graph, .allow_unused = true});
  std::vector<Tensor> results;
  auto next = found.begin();
  for (const Tensor& variable : variables) {
    results.push_back(variable.requires_grad() ? *next++ : Tensor());
  }
  return results;
}

std::vector<Tensor> grad_or_zeros(TensorList outputs, TensorList seeds, TensorList variables,
                                  bool create_graph) {
  std::vector<Tensor> results = lenient_grad(outputs, seeds, variables, create_graph);
  for (std::size_t i = 0; i < variables.size(); ++i) {
    if (variables[i].requires_grad() && !results[i].defined())
      results[i] = zeros_like(variables[i]);
  }
  return results;
}

}  // namespace spool::detail
