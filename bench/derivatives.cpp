#include "derivatives.h"

#include <fmt/format.h>
#include <spool/spool.h>

#include "../examples/gaussian_field/laplacian.h"
#include "sides.h"

namespace bench {
namespace {

using namespace spool;

/// The time of `second`, and that as a multiple of the time of a gradient of `function`.
Result beside_gradient(const std::string& name, const VectorFunction& function, const Tensor& x,
                       const std::function<void()>& second, double limit, int repeats) {
  const Tensor leaf = detach(x).set_requires_grad(true);
  Timing of_second;
  Timing of_gradient;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    sample_once(of_second, x.device(), second);
    sample_once(of_gradient, x.device(), [&] { grad(function(leaf), {leaf}); });
  }
  return {.name = name,
          .spool = {of_second},
          .cost = {of_second.median() / of_gradient.median(), "gradients", limit}};
}

Result measure_ctc(const std::string& name, std::int64_t frames, std::int64_t classes,
                   std::int64_t length, Device device, int repeats) {
  constexpr std::int64_t batch = 32;
  manual_seed(0);
  const Tensor logits = randn({frames, batch, classes}, {.device = device});
  const Tensor direction = randn_like(logits);
  const Tensor labels = randint(1, classes, {batch, length});
  const Tensor each = ones({batch}, {.dtype = DType::int64});
  const auto loss = [&](const Tensor& x) {
    return sum(ctc_loss(x, labels, each * frames, each * length));
  };
  const auto product = [&] {
    hvp([&](const auto& in) { return loss(in[0]); }, {logits}, {direction});
  };
  return beside_gradient(name, loss, logits, product, 5, repeats);
}

/// A Matérn field seen through Poisson counts, whose Hessian has 13 entries in a row.
Result measure_hessian(const std::string& name, std::int64_t side, bool has_plan, Device device,
                       int repeats) {
  const CsrMatrix k = add_diagonal(grid_laplacian({side, side}, device), 0.1);
  manual_seed(0);
  const Tensor x = randn({side * side}, {.dtype = DType::float64, .device = device});
  const auto field = [&](const Tensor& u) { return sum(square(matmul(k, u))) / 2 + sum(exp(u)); };
  const HessianPlan plan = analyze_hessian(field, x);
  const double error =
      max(abs((sparse_hessian(field, x, plan) - add_diagonal(matmul(k, k), exp(x))).values()))
          .item<double>();
  if (!(error < 1e-12)) throw std::runtime_error(fmt::format("the Hessian is off by {}", error));
  const auto step = [&] { has_plan ? sparse_hessian(field, x, plan) : sparse_hessian(field, x); };
  return beside_gradient(name, field, x, step, 0, std::min(repeats, side > 100 ? 3 : repeats));
}

}  // namespace

std::vector<Job> derivative_rows(Device device, int repeats) {
  std::vector<Job> rows;
  const auto add = [&](const std::string& name, const auto& measure, auto... arguments) {
    rows.push_back({name, std::bind_front(measure, name, arguments..., device, repeats)});
  };
  add("hvp_ctc_chars", measure_ctc, 500, 32, 100);
  add("hvp_ctc_wordpieces", measure_ctc, 200, 1024, 50);
  add("sparse_hessian", measure_hessian, 100, false);
  add("sparse_hessian_million", measure_hessian, 1000, false);
  add("sparse_hessian_million_planned", measure_hessian, 1000, true);
  return rows;
}

}  // namespace bench
