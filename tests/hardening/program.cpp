#include "hardening/program.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include <spool/autograd/backward.h>
#include <spool/autograd/convert.h>
#include <spool/core/check.h>
#include <spool/ops/create/create.h>
#include <spool/ops/create/random.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/shape/shape.h>

namespace spool::test {
namespace {

Tensor scaled(const Tensor& x, double scale) { return scale == 1 ? x : x * scale; }

const Step& next_step(Draw& draw, const ProgramOptions& options) {
  return options.steps[draw.below(std::ssize(options.steps))];
}

}  // namespace

Program::Program(std::uint64_t seed, const ProgramOptions& options)
    : seed_(seed), options_(options), listing_(fmt::format("program {}", seed)) {
  Draw draw(seed, options.budget, {}, inputs_);
  while (std::ssize(scales_) < options.length) {
    const Step& step = next_step(draw, options);
    listing_ += fmt::format("\n{}: {} of", scales_.size(), step.name);
    order_ = std::min(order_, step.order);
    try {
      const Tensor result = step.run(draw);
      listing_ += fmt::format("{} gives {}", draw.take_trace(), result.shape());
      const double magnitude = largest(result);
      if (!std::isfinite(magnitude)) throw std::runtime_error("the result is not finite");
      scales_.push_back(magnitude > 6 ? 2 / magnitude : 1);
      draw.keep(scaled(result, scales_.back()));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(fmt::format("{}{}\n{}", listing_, draw.take_trace(), error.what()));
    }
  }
}

std::vector<Tensor> Program::inputs(const Setting& setting) const {
  std::vector<Tensor> leaves;
  leaves.reserve(inputs_.size());
  for (const Tensor& input : inputs_) {
    leaves.push_back(detach(to(astype(input, setting.dtype), setting.device)));
    leaves.back().set_requires_grad(is_differentiable(setting.dtype));
  }
  return leaves;
}

std::vector<Tensor> Program::run(const Setting& setting, std::vector<Tensor> inputs) const {
  Draw draw(seed_, options_.budget, setting, inputs);
  std::vector<Tensor> results;
  for (const double scale : scales_) {
    results.push_back(scaled(next_step(draw, options_).run(draw), scale));
    draw.keep(results.back());
  }
  return results;
}

double largest(const Tensor& x) {
  double found = 0;
  for (const double value : x.to_vector<double>()) {
    if (std::isnan(value)) return value;
    found = std::max(found, std::abs(value));
  }
  return found;
}

std::vector<Tensor> weighted_gradients(const std::vector<Tensor>& outputs,
                                       const std::vector<Tensor>& inputs, bool create_graph) {
  std::vector<Tensor> roots;
  std::vector<Tensor> seeds;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    if (!output.requires_grad()) continue;
    const RandomScope scope({.seed = i});
    // Every other seed has a gap after each element.
    const Tensor drawn = randn({output.numel(), 1 + i % 2}, {.dtype = DType::float64});
    const Tensor weights = to(astype(drawn, output.dtype()), output.device());
    roots.push_back(output);
    seeds.push_back(reshape(select(weights, 1, -1), output.shape()));
  }
  std::vector<Tensor> gradients(inputs.size());
  if (!roots.empty()) {
    gradients = grad(roots, seeds, inputs,
                     {.retain_graph = true, .create_graph = create_graph, .allow_unused = true});
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = zeros_like(inputs[i]);
  }
  return gradients;
}

}  // namespace spool::test
