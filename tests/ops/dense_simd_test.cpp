#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include <spool/core/philox.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/resize.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/norm/norm.h>
#include <spool/ops/recurrent/recurrent.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/softmax.h>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace spool::test {
namespace {

/// Results and gradients, on the CPU, of shapes that between them reach every vectorised loop.
Tensors run_samples(DType dtype) {
  manual_seed(1);
  const auto input = [&](const Shape& shape) {
    return randn(shape, {.dtype = dtype, .requires_grad = true});
  };
  Tensors results;
  const auto keep = [&](const Tensor& y, const Tensors& inputs) {
    results.push_back(y);
    for (const Tensor& x : grad(y, inputs, {.seed = randn_like(y)})) results.push_back(x);
  };
  for (const Shape& size :
       {Shape{13, 21, 70}, {31, 150, 37}, {9, 330, 7}, {1, 70, 3}, {40, 9, 64}}) {
    const Tensors x = {input({size[0], size[1]}), input({size[2], size[1]}), input({size[2]})};
    keep(linear(x[0], x[1], x[2]), x);
  }
  for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
    const Tensor x = input({2, 19, 13, 3});
    keep(resize(x, {9, 23}, {.mode = Interpolation::cubic, .layout = layout}), {x});
  }
  for (const Shape& shape : {Shape{11, 19}, {16, 3}, {3, 37, 37}}) {
    const Tensors x = {input(shape), input({shape[1]}), input({shape[1]})};
    keep(batch_norm(x[0], x[1], x[2], {}, {}), x);
    keep(layer_norm(x[0], x[1], x[2]), x);
  }
  for (const auto& [shape, layout] : {std::pair{Shape{2, 42, 151}, Layout::channels_first},
                                      {Shape{2, 61, 42}, Layout::channels_last}}) {
    const Tensors x = {input(shape), input({42}), input({42})};
    keep(group_norm(x[0], 6, x[1], x[2], {.layout = layout}), x);
  }
  for (const Shape& shape : {Shape{37, 21, 1}, {2, 17'000, 1}, {2, 1100, 19}}) {
    const Tensor x = input(shape);
    keep(logsumexp(x, {.axes = 1}), {x});
    keep(log_softmax(x, 1), {x});
  }
  for (const int gates : {3, 4}) {
    const Tensors x = {input({4, 7, 3}), input({gates * 70, 3}), input({gates * 70, 70}) / 8};
    keep(gates == 3 ? gru(x[0], {x[1], x[2]}).output : lstm(x[0], {x[1], x[2]}).output, x);
  }
  return results;
}

// The families' own tests compare the best target with plain loops.
TEST_CASE("products, norms and cells agree on every SIMD target", "[matmul][norm][recurrent]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Tensors expected = run_samples(dtype);
  on_every_target([&] {
    const Tensors found = run_samples(dtype);
    for (std::size_t i = 0; i < found.size(); ++i) {
      CAPTURE(i);
      CHECK_THAT(found[i], close_to(expected[i], dtype == DType::float32 ? 1e-4 : 1e-12));
    }
  });
}

TEST_CASE("every SIMD target flips, separates and joins the channels of pixels") {
  const DType dtype = GENERATE(DType::uint8, DType::int16, DType::float32, DType::float64);
  const std::int64_t channels = GENERATE(1, 2, 3, 4, 5, 16);
  constexpr std::int64_t rows = 3;
  constexpr std::int64_t width = 131;
  // An image whose element at a position of the result is the one that `source` names.
  const auto image = [&](const Shape& shape, const auto& source) {
    std::vector<std::int64_t> values;
    for (std::int64_t i = 0; i < shape.numel(); ++i) {
      const auto [row, column, channel] =
          source(i / shape[2] / shape[1], i / shape[2] % shape[1], i % shape[2]);
      values.push_back(((row * width + column) * channels + channel) % 251);
    }
    return tensor(values, shape, {.dtype = dtype});
  };
  const Shape shape = {rows, width, channels};
  const Tensor x = image(shape, [](auto i, auto j, auto k) { return std::tuple(i, j, k); });
  const Tensor mirrored =
      image(shape, [&](auto i, auto j, auto k) { return std::tuple(i, width - 1 - j, k); });
  const Tensor swapped =
      image(shape, [&](auto i, auto j, auto k) { return std::tuple(i, j, channels - 1 - k); });
  const Tensor planes =
      image({channels, rows, width}, [](auto k, auto i, auto j) { return std::tuple(i, j, k); });
  on_every_target([&] {
    const Tensors found = {flip(x, 1),
                           flip(x, 2),
                           clone(permute(x, {2, 0, 1})),
                           clone(permute(planes, {1, 2, 0})),
                           stack(unstack(planes), 2),
                           concat(split(x, {100, 31}, 1), 1)};
    const Tensors expected = {mirrored, swapped, planes, x, x, x};
    for (std::size_t i = 0; i < found.size(); ++i) {
      CAPTURE(dtype, channels, i);
      CHECK_THAT(found[i], equals(expected[i]));
    }
  });
}

template <class T>
void check_draws() {
  constexpr std::int64_t per_block = detail::values_per_block<T>;
  const TensorOptions type{.dtype = dtype_of<T>};
  using Kind = detail::RandomDraw::Kind;
  constexpr std::int64_t count = 2003;
  // Every 32-bit half matters, and the keys wrap.
  constexpr RandomState state{.seed = 0xFEDC'BA98'F654'3210, .draws = 0x89AB'CDEF'0123'4567};
  const auto plain = [&](Kind kind) {
    const detail::RandomDraw draw{.kind = kind,
                                  .scale = 1 / 0.4,
                                  .probability = 0.4,
                                  .seed = state.seed,
                                  .index = state.draws};
    std::vector<T> drawn(count + 1);
    for (std::int64_t i = 0; i < count; i += per_block)
      random_block(draw, i / per_block, &drawn[i]);
    drawn.pop_back();
    return tensor(drawn);
  };
  on_every_target([&] {
    const RandomScope scope(state);
    const Tensor uniform = rand({count}, type);
    set_random_state(state);
    const Tensor mask = dropout(ones({count}, type), 0.6);
    CHECK_THAT(uniform, equals(plain(Kind::uniform)));
    CHECK_THAT(mask, equals(plain(Kind::bernoulli)));
  });
}

TEST_CASE("every SIMD target draws the bits of the plain generator") {
  check_draws<float>();
  check_draws<double>();
  check_draws<BFloat16>();
}

/// Their sums and products are exact in any order.
Tensor small_integers(const Shape& shape, DType dtype = DType::float32) {
  return astype(randint(-4, 5, shape), dtype);
}

TEST_CASE("every SIMD target transposes whole and partial squares") {
  const Shape shape =
      GENERATE(Shape{2, 32, 64}, Shape{3, 37, 91}, Shape{1, 9, 5}, Shape{1, 100, 17});
  // Elements of two bytes are moved one at a time.
  const Tensor x = astype(reshape(arange(shape.numel()), shape), DType::int16);
  const Tensor expected = contiguous(transpose(x));
  on_every_target([&] {
    for (const DType dtype : {DType::float32, DType::int64}) {
      CHECK_THAT(contiguous(transpose(astype(x, dtype))), equals(astype(expected, dtype)));
      CHECK_THAT(transpose(astype(x, dtype)) + 1, equals(astype(expected + 1, dtype)));
    }
  });
}

TEST_CASE("every SIMD target streams a concatenation that is larger than the caches") {
  // Rows of odd lengths start at every alignment.
  const Tensor wide = astype(randint(0, 256, {67, 1}) + arange(500'001), DType::uint8);
  const Tensor narrow = astype(randint(0, 256, {67, 20'002}), DType::uint8);
  on_every_target([&] {
    const Tensors parts = split(concat({wide, narrow}, 1), {wide.size(1), narrow.size(1)}, 1);
    CHECK(all(parts[0] == wide).item<bool>());
    CHECK(all(parts[1] == narrow).item<bool>());
  });
}

TEST_CASE("every SIMD target sums 16-bit floats and integers exactly") {
  const Shape shape = GENERATE(Shape{19, 300}, Shape{70, 7}, Shape{8, 1100});
  const Tensor x = small_integers(shape, DType::float64) + 4;
  const Tensor huge = full({300}, 0x1p127, {.dtype = DType::bfloat16});
  on_every_target([&] {
    for (const std::int64_t axis : {0, 1}) {
      for (const DType dtype : {DType::float16, DType::bfloat16, DType::int64, DType::uint8}) {
        CAPTURE(shape, axis, dtype);
        const Tensor found = sum(astype(x, dtype), {.axes = axis});
        CHECK_THAT(found, equals(astype(sum(x, {.axes = axis}), found.dtype())));
      }
    }
    CHECK(mean(huge).item<double>() == 0x1p127);
  });
}

TEST_CASE("every SIMD target multiplies thin and tiny matrices exactly", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Shape size = GENERATE(Shape{1, 43, 2100}, Shape{2100, 43, 1}, Shape{9, 2, 67},
                              Shape{130, 1, 1}, Shape{1, 1, 130}, Shape{3, 4, 2});
  const Tensor a = small_integers({size[0], size[1]}, dtype);
  const Tensor b = small_integers({size[2], size[1]}, dtype);
  const Tensor bias = small_integers({size[2]}, dtype);
  const Tensor expected = sum(unsqueeze(a, 1) * b, {.axes = 2});
  const auto by_columns = [](const Tensor& x) { return transpose(clone(transpose(x))); };
  on_every_target([&] {
    for (const Tensor& left : {a, by_columns(a)}) {
      for (const Tensor& right : {b, by_columns(b)}) {
        CAPTURE(size, left.strides(), right.strides());
        CHECK_THAT(linear(left, right), equals(expected));
        CHECK_THAT(linear(left, right, bias), equals(expected + bias));
      }
    }
  });
}

TEST_CASE("every SIMD target multiplies large matrices exactly", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Shape size = GENERATE(Shape{49, 1100, 677}, Shape{601, 257, 70}, Shape{2101, 256, 150},
                              Shape{700, 3, 3}, Shape{27, 5, 1});
  const Tensor a = small_integers({size[0], size[1]}, dtype);
  const Tensor b = small_integers({size[1], size[2]}, dtype);
  const Tensor bias = small_integers({size[2]}, dtype);
  // Complex products always go to OpenBLAS.
  const Tensor expected =
      astype(real(matmul(astype(a, DType::complex128), astype(b, DType::complex128))), dtype);
  on_every_target([&] {
    CAPTURE(size, dtype);
    CHECK_THAT(matmul(a, b), equals(expected));
    CHECK_THAT(linear(a, contiguous(transpose(b)), bias), equals(expected + bias));
  });
}

TEST_CASE("every SIMD target reads strided and repeated operands") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::int32);
  const std::int64_t columns = GENERATE(3, 8, 9, 17, 70, 1500);
  const std::int64_t step = GENERATE(2, 3);
  // The last element read is the last of the storage.
  const Tensor whole = small_integers({5, (columns - 1) * step + 1}, dtype);
  const Tensor x = slice(whole, 1, 0, whole.size(1), step);
  const Tensor factors = small_integers({5, 1}, dtype);
  const Tensor dense = contiguous(x);
  const Tensor expected = dense * contiguous(broadcast_to(factors, x.shape()));
  on_every_target([&] {
    CAPTURE(dtype, columns, step);
    CHECK_THAT(x * factors, equals(expected));
    CHECK_THAT(sum(x, {.axes = 1}), equals(sum(dense, {.axes = 1})));
    CHECK_THAT(max(x, {.axes = 1}), equals(max(dense, {.axes = 1})));
  });
}

TEST_CASE("operands with the same transposed layout give a contiguous result") {
  const Shape shape = GENERATE(Shape{1, 130, 101}, Shape{3, 700, 40}, Shape{20, 17, 19});
  const Shape axes = GENERATE(Shape{0, 2, 1}, Shape{2, 1, 0}, Shape{2, 0, 1});
  const DType dtype = GENERATE(DType::float32, DType::bfloat16);
  const Tensor a = small_integers(shape, dtype);
  const Tensor b = small_integers(shape, dtype);
  const Tensor found = where(permute(a > 0, axes), permute(a, axes) - permute(b, axes), 7);
  CHECK(found.is_contiguous());
  CHECK_THAT(found, equals(permute(where(a > 0, a - b, 7), axes)));
  CHECK_THAT(permute(a, axes) < permute(b, axes), equals(permute(a < b, axes)));
  CHECK_THAT(clamp(permute(a, axes), -1, permute(b, axes)), equals(permute(clamp(a, -1, b), axes)));
}

// Which method `conv` takes depends on the processor, so this calls them by name.
TEST_CASE("every SIMD target convolves by its own methods as unfolded patches do", "[conv]") {
  using namespace detail;
  struct Case {
    Shape x;  ///< Channels first.
    std::int64_t filters;
    Shape kernel;
    Ints stride = 1;
    Padding padding = Padding::valid();
    Ints dilation = 1;
  };
  const Case cases[] = {
      {.x = {3, 40, 5, 7}, .filters = 24, .kernel = {3, 3}, .padding = 1},
      {.x = {4, 8, 21, 26}, .filters = 16, .kernel = {3, 3}},
      {.x = {2, 16, 1, 4},
       .filters = 8,
       .kernel = {3, 3},
       .padding = Padding::uneven({2, 0}, {1, 2})},
      {.x = {5, 8, 19, 17},
       .filters = 8,
       .kernel = {2, 3},
       .padding = Padding::uneven({0, 3}, {2, 1}),
       .dilation = 2},
      {.x = {2, 3, 300}, .filters = 16, .kernel = {5}, .stride = 3},
      {.x = {1, 16, 3, 4, 5}, .filters = 48, .kernel = {2, 3, 1}, .padding = {1, 1, 0}}};
  for (const Case& given : cases) {
    for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
      Shape shape = given.x;
      if (layout == Layout::channels_last)
        std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
      const WindowRequest request{given.kernel,   given.stride, given.padding,
                                  given.dilation, false,        layout};
      const Convolution problem{resolve_window("conv", shape, request), given.filters, 1};
      for (const ConvPass pass :
           {ConvPass::forward, ConvPass::input_gradient, ConvPass::weight_gradient}) {
        CAPTURE(shape, pass);
        const bool fits = pass != ConvPass::input_gradient || given.stride[0] == 1;
        REQUIRE(cpu::fits_direct(pass, problem) == fits);
        if (!fits) continue;
        // Winograd's method declines weights, and gradients of weights, with many zeros.
        const auto odd_integers = [](const Shape& sizes) {
          return astype(randint(-16, 16, sizes) * 2 + 1, DType::float32);
        };
        ConvTensors tensors{odd_integers(shape), odd_integers(problem.weight_shape()),
                            odd_integers(problem.y_shape()),
                            pass == ConvPass::forward ? small_integers({given.filters}) : Tensor()};
        cpu::convolve_by_im2col(pass, problem, tensors);
        const Tensor expected = tensors.result(pass);
        on_every_target([&] {
          tensors.result(pass) = full_like(expected, nan);
          cpu::convolve_directly(pass, problem, tensors);
          CHECK_THAT(tensors.result(pass), equals(expected));
          REQUIRE(cpu::fits_winograd(problem) == (given.kernel == Shape{3, 3}));
          if (!cpu::fits_winograd(problem)) return;
          tensors.result(pass) = full_like(expected, nan);
          // A tap that sees only padding has a gradient of exactly 0.
          const bool has_padding_only_taps = pass == ConvPass::weight_gradient && given.x[2] == 1;
          REQUIRE(cpu::convolve_by_winograd(pass, problem, tensors) == !has_padding_only_taps);
          if (!has_padding_only_taps) CHECK_THAT(tensors.result(pass), equals(expected));
        });
      }
    }
  }
}

}  // namespace
}  // namespace spool::test
