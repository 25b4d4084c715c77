// Convolutions of the sizes for which Winograd's method is chosen, on data that it would harm.
#include <spool/ops/conv/conv.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using namespace detail;

Shape images() { return {1, 16, 14, 14}; }
Shape kernels() { return {16, 16, 3, 3}; }

Tensor uniform(const Shape& shape) { return rand(shape, {.device = device()}); }
Tensor gaussian(const Shape& shape) { return normal(shape, DType::float32); }
Tensor thinned(const Tensor& x, double share) { return x * (uniform(x.shape()) < share); }

/// The result, and the gradients of x and the weight.
Tensors passes(const Tensor& x, const Tensor& weight, const Tensor& seed) {
  const Tensors leaves{detach(x).set_requires_grad(true), detach(weight).set_requires_grad(true)};
  const Tensor y = conv(leaves[0], leaves[1], {}, {.padding = 1});
  const Tensors gradients = grad(y, leaves, {.seed = seed});
  return {detach(y), gradients[0], gradients[1]};
}

/// Each result errs by a small share of the magnitudes of its own terms, as a direct sum does. So
/// it is 0 if they all are, and not negative if none is.
void check_like_direct_sums(const Tensor& x, const Tensor& weight, const Tensor& seed) {
  const auto wide = [](const Tensor& t) { return astype(to(t, Device::cpu()), DType::float64); };
  const Tensors found = passes(x, weight, seed);
  const Tensors exact = passes(wide(x), wide(weight), wide(seed));
  const Tensors scales = passes(abs(wide(x)), abs(wide(weight)), abs(wide(seed)));
  for (int pass = 0; pass < 3; ++pass) {
    CAPTURE(pass);
    CHECK(sum(abs(wide(found[pass]) - exact[pass]) > 1e-5 * scales[pass]).item<int>() == 0);
  }
}

TEST_CASE("conv sums terms that are not negative to a result that is not", "[conv]") {
  const double share = GENERATE(0.03, 1.0);
  check_like_direct_sums(thinned(uniform(images()), 0.03),
                         thinned(pow(uniform(kernels()), 4), share),
                         thinned(uniform(images()), 0.1));
}

TEST_CASE("nothing leaks through the masked taps of a conv", "[conv]") {
  const double masked = GENERATE(0.0, 1e-6);
  const Tensor mask = values({1, 1, 1, 1, 1, 1, masked, masked, masked}, {3, 3}, DType::float32);
  const Tensor is_late = arange(14, {.device = device()}) >= 9;
  const Tensor late_is_huge = unsqueeze(where(is_late, 1e9, 1.0), 1);
  const Tensor early_is_huge = unsqueeze(where(is_late, 1.0, 1e9), 1);
  const Tensor x = gaussian(images()) * late_is_huge;
  check_like_direct_sums(x, gaussian(kernels()) * mask, gaussian(images()) * early_is_huge);
  // A loss that leaves out the late rows hides them from some taps of the weight's gradient.
  check_like_direct_sums(x, gaussian(kernels()) * mask, gaussian(images()) * (late_is_huge == 1));
}

TEST_CASE("one tap of 0, in a weight or in its gradient, hides its cell", "[conv]") {
  const Tensor weight = gaussian(kernels());
  assign(slice(flatten(weight), 0, 0, 1), 0);
  const Tensor x = gaussian(images());
  assign(slice(flatten(x), 0, 0, 1), 1e9);
  const auto corner = [](const Tensor& y) { return select(flatten(y), 0, 14 + 1); };
  const Tensor y = conv(x, weight, {}, {.padding = 1});
  CHECK(abs(corner(y)).item<double>() < 100);

  // The first kernel sees its channel's one cell under a single tap.
  const Tensor input = gaussian({2, 64, 14, 14});
  const Tensor seed = gaussian({2, 16, 14, 14});
  assign(select(input, 1, 0), 0);
  assign(select(seed, 1, 0), 0);
  assign(slice(flatten(input), 0, 17, 18), 0.3);
  assign(slice(flatten(seed), 0, 0, 14 + 3), gaussian({14 + 3}));
  const Tensor taps =
      flatten(select(select(passes(input, gaussian({16, 64, 3, 3}), seed)[2], 0, 0), 0, 0));
  CHECK_THAT(slice(taps, 0, 0, 5), equals(zeros({5}, {.device = device()})));
}

TEST_CASE("Winograd's method is right however the threads divide it", "[conv]") {
  const Threads threads(GENERATE(1, 2, 9, 64));
  // A wide layer is cut across its weight, and a narrow one across its tiles.
  const auto [shape, filters] =
      GENERATE(table<Shape, std::int64_t>({{{1, 13, 14, 136}, 152}, {{5, 40, 37, 24}, 40}}));
  const WindowRequest request{{3, 3}, {1}, 1, {1}, false, Layout::channels_last};
  const Convolution problem{resolve_window("conv", shape, request), filters, 1};
  const ConvTensors given{randn(shape), randn(problem.weight_shape()), randn(problem.y_shape()),
                          randn({filters})};
  const auto wide = [](const Tensor& x) {
    return astype(x, DType::float64).set_requires_grad(true);
  };
  const Tensors leaves{wide(given.x), wide(given.weight)};
  const Tensor y =
      conv(leaves[0], leaves[1], wide(given.bias), {.padding = 1, .layout = Layout::channels_last});
  const Tensors gradients = grad(y, leaves, {.seed = astype(given.y, DType::float64)});
  const auto check = [&](ConvPass pass, const Tensor& expected) {
    ConvTensors tensors = given;
    if (pass != ConvPass::forward) tensors.bias = Tensor();
    const Tensor found = tensors.result(pass) = zeros(expected.shape());
    REQUIRE(cpu::convolve_by_winograd(pass, problem, tensors));
    CHECK((max(abs(found - expected)) / max(abs(expected))).item<double>() < 1e-5);
  };
  check(ConvPass::forward, detach(y));
  check(ConvPass::input_gradient, gradients[0]);
  check(ConvPass::weight_gradient, gradients[1]);
}

TEST_CASE("Winograd's method takes ordinary weights and gradients", "[conv]") {
  const Shape shape{8, 14, 14, 32};
  const WindowRequest request{{3, 3}, {1}, 1, {1}, false, Layout::channels_last};
  const Convolution problem{resolve_window("conv", shape, request), 32, 1};
  const auto pass =
      GENERATE(ConvPass::forward, ConvPass::input_gradient, ConvPass::weight_gradient);
  for (int attempt = 0; attempt < 10; ++attempt) {
    CHECK(cpu::convolve_by_winograd(
        pass, problem, {maximum(randn(shape), 0), rand({32, 32, 3, 3}) - 0.5, randn(shape), {}}));
  }
}

}  // namespace
}  // namespace spool::test
