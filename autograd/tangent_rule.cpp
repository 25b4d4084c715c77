// The forward half of rule.h.
#include <spool/autograd/basic_ops.h>
#include <spool/autograd/convert.h>
#include <spool/autograd/forward_mode.h>
#include <spool/autograd/pass.h>
#include <spool/autograd/rule.h>
#include <spool/core/check.h>

namespace spool::detail {
namespace {

using Tensors = std::vector<Tensor>;

/// The recorded gradients, as functions of `seeds`, of the inputs that have a tangent.
Tensors record_vjp(const Forward& rule, TensorList seeds) {
  const GradMode recorded(true);
  std::vector<GradientSum> received(seeds.size());
  for (std::size_t i = 0; i < seeds.size(); ++i) received[i].add(seeds[i]);
  std::vector<GradientSum> sums(rule.input_count());
  std::vector<GradientSum*> targets(sums.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (rule.has_tangent(i)) targets[i] = &sums[i];
  }
  Backward(rule.node(), received.data(), targets.data()).run();
  Tensors gradients(sums.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (!sums[i].empty()) gradients[i] = sums[i].take_dense();
  }
  return gradients;
}

}  // namespace

Forward::Forward(Node& node, Tensors tangents)
    : Rule(node), tangents_(std::move(tangents)), sums_(node.outputs.size()) {}

void Forward::add(Tensor term, std::size_t output) {
  const TensorType& type = this->output(output);
  if (term.shape() != type.shape || term.dtype() != type.dtype || term.device() != type.device) {
    fail<Error>("jvp: {} gave output {} a tangent of {} {} on {}, but it is {} {} on {}",
                node().name, output, term.dtype(), term.shape(), term.device(), type.dtype,
                type.shape, type.device);
  }
  sums_[output].add(std::move(term));
}

Tensor Forward::times_slope(std::size_t input, Tensor gradient) const {
  const TensorType type{gradient.shape(), gradient.dtype(), gradient.device()};
  GradientSum received;
  received.add(std::move(gradient));
  GradientSum product;
  std::vector<GradientSum*> targets(input_count());
  targets[input] = &product;
  Backward tape(node(), &received, targets.data());
  tape.broadcast_type_ = &type;
  node().vjp(tape);
  return product.empty() ? constant("zeros", type, 0) : product.take_dense();
}

Tensors Forward::take_results() {
  Tensors results(sums_.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!sums_[i].empty()) results[i] = sums_[i].take_dense();
  }
  return results;
}

void transpose_vjp(std::span<Forward> directions) try {
  const std::uint64_t floor = Node::next_order();
  Tensors seeds;
  for (const TensorType& type : directions[0].node().outputs) {
    seeds.push_back(constant("zeros", type, 0).set_requires_grad(true));
  }
  const Tensors gradients = keeping_tape([&] { return record_vjp(directions[0], seeds); });

  for (Forward& direction : directions) {
    Tensors roots;
    Tensors tangents;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].requires_grad()) continue;
      roots.push_back(gradients[i]);
      tangents.push_back(direction.tangent(i));
    }
    const Tensors found = keeping_tape(
        [&] { return BackwardPass(roots, tangents, true, floor).gradients_of(seeds); });
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (!found[i].defined()) continue;
      // Where no tape is kept, the copy's node is cut, which frees the graphs of both passes.
      direction.add(forward_mode.cuts_tape && grad_enabled() ? clone(found[i]) : found[i], i);
    }
  }
} catch (const NoDerivative& error) {
  fail<NoDerivative>("jvp: {} has no tangent rule, and none follows from its backward ({})",
                     directions[0].node().name, error.what());
}

void Node::jvp(std::span<Forward> directions) { transpose_vjp(directions); }

}  // namespace spool::detail
