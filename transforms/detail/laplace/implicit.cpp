// At the mode the gradient r(theta, u) is 0, so du = -inverse(H) (dr / dtheta) dtheta. The rule is
// therefore a solve, and a backward pass through r that ends at the tensors which the joint read.
#include <spool/transforms/detail/laplace/implicit.h>

#include <algorithm>
#include <cmath>

#include <spool/autograd/leaf.h>
#include <spool/autograd/pass.h>
#include <spool/autograd/rule.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/arithmetic.h>

namespace spool::detail {
namespace {

using Exit = BackwardPass::Exit;

/// Whether it is a leaf that was made during the call, as u is.
bool is_local(const Exit& exit, std::uint64_t floor) {
  return exit.node->is_leaf() && static_cast<const Leaf*>(exit.node)->birth >= floor;
}

class ModeNode final : public Node {
 public:
  ModeNode(std::shared_ptr<const LatentModel> model, std::shared_ptr<const AtMode> found,
           std::uint64_t floor)
      : Node("the mode of Laplace"),
        model_(std::move(model)),
        found_(std::move(found)),
        floor_(floor) {}

  /// The saved tensors, in order.
  enum Kept : std::uint8_t { theta, mode, gradient };

  void vjp(Backward& tape) override {
    const ExposedOps one_by_one;
    if (!grad_enabled()) {
      return pull_back(tape, tape.saved(gradient), floor_, -solve(found_->factor, tape.grad()));
    }
    // For higher derivatives, r and H must be recorded as functions of this node's own output.
    const KeepTape kept;
    const std::uint64_t floor = mark_tape();
    const Linearization at = model_->linearize(tape.saved(theta), tape.saved(mode), true);
    const SparseCholesky factor = model_->factor(model_->hessian(at));
    if (!factor.defined() || has_changed(at.value)) fail_as_changed();
    pull_back(tape, at.y, floor, -solve(factor, tape.grad()));
  }

 private:
  void pull_back(Backward& tape, const Tensor& r, std::uint64_t floor, const Tensor& seed) const {
    BackwardPass pass({r}, {seed}, /*retain_graph=*/true, floor);
    std::vector<std::size_t> input_of;
    for (const Exit& exit : pass.exits()) {
      const auto is_same = [&](const Edge& edge) {
        return edge.node() == exit.node && edge.output == exit.output;
      };
      input_of.push_back(std::find_if(inputs.begin(), inputs.end(), is_same) - inputs.begin());
      if (input_of.back() == inputs.size() && exit.node != this && !is_local(exit, floor))
        fail_as_changed();
    }
    const auto is_wanted = [&](std::size_t i) {
      return input_of[i] < inputs.size() && tape.needs(input_of[i]);
    };
    std::vector<GradientSum> gradients = pass.gradients_of_exits(is_wanted);
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (is_wanted(i)) tape.set(input_of[i], std::move(gradients[i]));
    }
  }

  /// Only another thread count rounds it differently.
  bool has_changed(const Tensor& joint) const {
    if (!found_->joint.defined()) return false;  // A tangent is found as the node is made.
    const double before = found_->joint.item<double>();
    const double tolerance = joint.dtype() == DType::float32 ? 1e-5 : 1e-11;
    return std::abs(joint.item<double>() - before) > tolerance * (1 + std::abs(before));
  }

  [[noreturn]] static void fail_as_changed() {
    fail<Error>(
        "Laplace: the joint was another function when a higher derivative called it again; change "
        "what it captures only after the backward pass");
  }

  std::shared_ptr<const LatentModel> model_;
  std::shared_ptr<const AtMode> found_;
  std::uint64_t floor_;
};

}  // namespace

Tensor recorded_mode(std::shared_ptr<const LatentModel> model, const Tensor& theta,
                     const ModeSearch& search, std::shared_ptr<const AtMode> found) {
  const Iterate& last = search.last();
  Tensor mode = alias(search.mode());
  if (!grad_enabled() || !last.graph.y.requires_grad()) return mode;

  auto node = std::make_unique<ModeNode>(std::move(model), std::move(found), last.floor);
  const BackwardPass graph({last.graph.y}, {}, true, last.floor);
  for (const Exit& exit : graph.exits()) {
    if (!is_local(exit, last.floor))
      node->inputs.emplace_back(Ref<TapeLink>::share(exit.node), exit.output);
  }
  if (node->inputs.empty()) return mode;
  node.release()->add_outputs({&mode, 1});
  node_of(mode)->save(theta, mode, last.graph.y);
  if (forward_mode.is_on()) push_tangents(*node_of(mode));
  return mode;
}

}  // namespace spool::detail
