// Why L-BFGS stops, and how it backs away from where the loss is not defined.
#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using optim::LbfgsStop;
using optim::LineSearch;
using Loss = std::function<Tensor(const Tensor&)>;

LbfgsStop minimize(const Loss& loss_of, const Tensor& x, const optim::LbfgsOptions& options,
                   int calls = 1) {
  optim::Lbfgs lbfgs({x}, options);
  CHECK(lbfgs.stop_reason() == LbfgsStop::not_started);
  for (int call = 0; call < calls; ++call) {
    lbfgs.step([&] {
      const Tensor loss = loss_of(x);
      backward(loss);
      return loss;
    });
  }
  return lbfgs.stop_reason();
}

TEST_CASE("L-BFGS says why it stopped") {
  const Loss bowl = [](const Tensor& x) { return sum(cosh(x * values({1, 3}))); };
  const auto stop = [&](const Loss& loss, optim::LbfgsOptions options) {
    options.line_search = LineSearch::strong_wolfe;
    return minimize(loss, leaf({1, 1}), options);
  };
  CHECK(stop(bowl, {.gradient_tolerance = 1e-2}) == LbfgsStop::gradient_tolerance);
  CHECK(stop(bowl, {.gradient_tolerance = 0, .change_tolerance = 1e-4}) ==
        LbfgsStop::change_tolerance);
  CHECK(stop(bowl, {.max_iterations = 2, .max_evaluations = 50}) == LbfgsStop::max_iterations);
  CHECK(stop(bowl, {.max_evaluations = 3}) == LbfgsStop::max_evaluations);
  CHECK(stop([](const Tensor& x) { return sum(log(-x)); }, {}) == LbfgsStop::not_finite);
  const Loss walled = [](const Tensor& x) { return sum(square(x - values({-1, 5})) + 0 * log(x)); };
  CHECK(minimize(walled, leaf({1, 1}), {.max_iterations = 1000, .max_evaluations = 10000}) ==
        LbfgsStop::not_finite);
  const Loss misleading = [&](const Tensor& x) { return 2 * detach(bowl(x)) - bowl(x); };
  CHECK(stop(misleading, {.max_iterations = 100}) == LbfgsStop::line_search_failed);
  CHECK(minimize(bowl, leaf({1, 1}), {.max_iterations = 1}) == LbfgsStop::max_iterations);
  CHECK(to_string(LbfgsStop::max_iterations) == "it reached max_iterations");
}

TEST_CASE("L-BFGS backs away from NaN, NotPositiveDefinite and NotConverged") {
  // Each is 20 x - log(x), whose first step from 0.5 goes below 0.
  const Laplace marginal([](const Tensor& x, const Tensor& u) { return sum(x * square(u)); },
                         values({1}));
  const Loss losses[] = {
      [](const Tensor& x) { return sum(20 * x - log(x)); },
      [](const Tensor& x) { return sum(20 * x) - logdet(cholesky(csr_from_diagonal(x))); },
      [&](const Tensor& x) { return sum(20 * x) - 2 * marginal(x); },
  };
  const auto line_search = GENERATE(LineSearch::none, LineSearch::strong_wolfe);
  for (const Loss& loss : losses) {
    // With one iteration to a call, no step is evaluated before the next call.
    for (const std::int64_t iterations : {1, 30}) {
      INFO("loss " << &loss - losses << " with " << iterations << " iterations to a call");
      const Tensor x = leaf({0.5});
      minimize(loss, x,
               {.max_iterations = iterations, .max_evaluations = 100, .line_search = line_search},
               30 / iterations);
      CHECK_THAT(x, close_to(values({0.05}), 1e-5));
    }
  }
  CHECK_THROWS_AS(minimize(losses[1], leaf({-1}), {.line_search = line_search}),
                  NotPositiveDefinite);
}

}  // namespace
}  // namespace spool::test
