#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include <spool/core/threads.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/index.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using Number = std::complex<double>;
using Group = std::vector<Number>;
using Formula = std::function<Number(const Group&)>;
using Reduce = Tensor (*)(const Tensor&, const ReduceOptions&);

/// `formula` of each group of elements that differ only on `axes`, taken in row-major order.
Tensor by_groups(const Tensor& x, const Shape& axes, bool keepdims, DType dtype,
                 const Formula& formula) {
  Shape kept = axes.empty() ? Shape::filled(x.rank(), 1) : x.shape();
  std::vector<bool> is_reduced(x.rank(), axes.empty());
  for (const std::int64_t axis : axes) is_reduced[(axis + x.rank()) % x.rank()] = true;
  Shape result;
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    if (is_reduced[axis]) kept[axis] = 1;
    if (keepdims || !is_reduced[axis]) result.push_back(kept[axis]);
  }
  std::vector<Group> groups(kept.numel());
  const Group elements = x.to_vector<Number>();
  const Tensor numbers = broadcast_to(reshape(arange(kept.numel()), kept), x.shape());
  const auto group_of = numbers.to_vector<std::int64_t>();
  for (std::size_t i = 0; i < elements.size(); ++i) groups[group_of[i]].push_back(elements[i]);
  Group results(groups.size());
  std::transform(groups.begin(), groups.end(), results.begin(), formula);
  return tensor(results, result, {.dtype = dtype});
}

Number total(const Group& group) { return std::accumulate(group.begin(), group.end(), Number()); }
Number average(const Group& group) { return total(group) / static_cast<double>(group.size()); }
Number product(const Group& group) {
  return std::accumulate(group.begin(), group.end(), Number(1), std::multiplies<>());
}
bool is_less(Number a, Number b) { return a.real() < b.real(); }
Number greatest(const Group& group) {
  return *std::max_element(group.begin(), group.end(), is_less);
}
Number least(const Group& group) { return *std::min_element(group.begin(), group.end(), is_less); }
Number where_greatest(const Group& group) {
  return static_cast<double>(std::max_element(group.begin(), group.end(), is_less) - group.begin());
}
Number where_least(const Group& group) {
  return static_cast<double>(std::min_element(group.begin(), group.end(), is_less) - group.begin());
}
Number log_total_exp(const Group& group) {
  double sum = 0;
  for (const Number value : group) sum += std::exp(value.real());
  return std::log(sum);
}
double variance(const Group& group, double correction) {
  const Number center = average(group);
  double sum = 0;
  for (const Number value : group) sum += std::norm(value - center);
  return sum / (static_cast<double>(group.size()) - correction);
}
double p_norm(const Group& group, double p) {
  std::vector<double> sizes;
  for (const Number value : group) sizes.push_back(std::abs(value));
  if (p == inf) return *std::max_element(sizes.begin(), sizes.end());
  if (p == -inf) return *std::min_element(sizes.begin(), sizes.end());
  double sum = 0;
  for (const double size : sizes) sum += std::pow(size, p);
  return p == 0 ? sum : std::pow(sum, 1 / p);
}

Tensor running_sums(const Tensor& x, std::int64_t axis, const CumsumOptions& options) {
  const Tensor rows = transpose(x, axis, -1);
  Group elements = rows.to_vector<Number>();
  for (auto row = elements.begin(); row != elements.end(); row += x.size(axis)) {
    const auto end = row + x.size(axis);
    if (options.reverse) std::reverse(row, end);
    if (options.exclusive) {
      std::exclusive_scan(row, end, row, Number());
    } else {
      std::partial_sum(row, end, row);
    }
    if (options.reverse) std::reverse(row, end);
  }
  return transpose(tensor(elements, rows.shape(), {.dtype = x.dtype()}), axis, -1);
}

void check_reduction(Reduce reduce, const Formula& formula, const Tensor& input, const Shape& axes,
                     bool keepdims = false) {
  INFO(input.dtype() << ' ' << input.shape() << " on axes " << axes);
  const bool is_position = reduce == Reduce(argmax) || reduce == Reduce(argmin);
  const DType dtype = is_position ? DType::int64 : input.dtype();
  check_op(
      {.op = [&](const Tensors& x) { return reduce(x[0], {.axes = axes, .keepdims = keepdims}); },
       .inputs = {input},
       .reference =
           [&](const Tensors& x) { return by_groups(x[0], axes, keepdims, dtype, formula); },
       .order = is_position ? 0 : 2});
}

/// Whole numbers, whose sums are exact in any order, with many ties.
Tensor whole_numbers(const Shape& shape, DType dtype) {
  return to(astype(randint(-50, 50, shape), dtype), device());
}

Tensor integers(const std::vector<std::int64_t>& elements, DType dtype = DType::int64) {
  return tensor(elements, {elements.size()}, {.dtype = dtype, .device = device()});
}

Tensor scalar(double value, DType dtype = DType::float64) { return values({value}, {}, dtype); }

Tensor gradient(const std::function<Tensor(const Tensor&)>& f, const std::vector<double>& at) {
  const Tensor x = leaf(at);
  return grad(f(x), {x})[0];
}

}  // namespace

TEST_CASE("reductions match plain loops on any axes") {
  const Shape axes = GENERATE(Shape{}, Shape{0}, Shape{1}, Shape{-1}, Shape{2, 0}, Shape{1, 2});
  const bool keepdims = axes.rank() == 1 && axes[0] == 1;
  const Tensor x = distinct({2, 3, 4});
  check_reduction(sum, total, x, axes, keepdims);
  check_reduction(mean, average, x, axes, keepdims);
  check_reduction(prod, product, x, axes, keepdims);
  check_reduction(max, greatest, x, axes, keepdims);
  check_reduction(min, least, x, axes, keepdims);
  check_reduction(argmax, where_greatest, x, axes, keepdims);
  check_reduction(argmin, where_least, x, axes, keepdims);
  check_reduction(logsumexp, log_total_exp, x, axes, keepdims);
}

TEST_CASE("reductions take complex numbers, scalars and axes that alternate") {
  const Tensor z = normal({2, 3, 2}, DType::complex128);
  for (const Shape& axes : {Shape{}, Shape{1}, Shape{0, 2}}) {
    check_reduction(sum, total, z, axes);
    check_reduction(mean, average, z, axes);
    check_reduction(prod, product, z, axes);
  }
  for (const auto& [x, axes] : {std::pair{scalar(1.5), Shape{}},
                                {distinct({1, 3, 1}), Shape{0, 2}},
                                {distinct({2, 3, 2, 2, 3}), Shape{1, 3}},
                                {distinct({2, 3, 2, 2, 3}), Shape{0, 2, 4}}}) {
    check_reduction(mean, average, x, axes);
    check_reduction(max, greatest, x, axes);
    check_reduction(argmin, where_least, x, axes);
  }
}

TEST_CASE("var and stddev match plain loops") {
  const Tensor input = normal({3, 2, 4}, GENERATE(DType::float64, DType::complex128));
  const Shape axes = GENERATE(Shape{}, Shape{0}, Shape{0, 2});
  const double correction = axes.empty() ? 0 : 1;
  const bool is_root = GENERATE(false, true);
  const auto formula = [&](const Group& group) {
    return std::pow(variance(group, correction), is_root ? 0.5 : 1);
  };
  check_op({.op =
                [&](const Tensors& x) {
                  return (is_root ? stddev : var)(x[0], {.axes = axes, .correction = correction});
                },
            .inputs = {input},
            .reference =
                [&](const Tensors& x) {
                  return by_groups(x[0], axes, false, DType::float64, formula);
                }});
}

TEST_CASE("norm matches plain loops") {
  const double p = GENERATE(2.0, 1.0, 3.0, 0.5, 0.0, -1.5, inf, -inf);
  // The shift leaves no two elements equally large.
  const Tensor input =
      GENERATE(false, true) ? normal({3, 4}, DType::complex128) : distinct({3, 4}) + 0.05;
  INFO("p = " << p << ", " << input.dtype());
  const auto formula = [&](const Group& group) { return p_norm(group, p); };
  check_op(
      {.op = [&](const Tensors& x) { return norm(x[0], {.axes = 1, .p = p}); },
       .inputs = {input},
       .reference =
           [&](const Tensors& x) { return by_groups(x[0], {1}, false, DType::float64, formula); }});
}

TEST_CASE("cumsum matches plain loops") {
  const CumsumOptions options{.exclusive = GENERATE(false, true), .reverse = GENERATE(false, true)};
  const std::int64_t axis = GENERATE(0, -1);
  for (const DType dtype : {DType::float64, DType::complex128}) {
    check_op({.op = [&](const Tensors& x) { return cumsum(x[0], axis, options); },
              .inputs = {normal({3, 5}, dtype)},
              .reference = [&](const Tensors& x) { return running_sums(x[0], axis, options); }});
  }
}

TEST_CASE("sum_to is the adjoint of broadcast_to") {
  check_op({.op = [](const Tensors& x) { return sum_to(x[0], {3, 1}); },
            .inputs = {normal({2, 3, 4})},
            .reference =
                [](const Tensors& x) {
                  return reshape(by_groups(x[0], {0, 2}, false, DType::float64, total), {3, 1});
                }});
  CHECK_THROWS_WITH(sum_to(normal({2, 3}), {2}), mentions({"sum_to", "[2]", "[2, 3]"}));
}

TEST_CASE("every way of sharing out the work gives the exact result") {
  // Long and short slices, few and many of them, along memory and across it.
  const Shape shape =
      GENERATE(Shape{1, 70001, 1}, Shape{3, 20011, 1}, Shape{300, 67, 1}, Shape{2100, 5, 1},
               Shape{1, 12007, 3}, Shape{2, 301, 70}, Shape{1, 9, 2501}, Shape{90, 17, 9});
  INFO(shape);
  // The view starts one element past an aligned address.
  const auto shifted = [&](const Tensor& x) { return reshape(slice(x, 0, 1), shape); };
  const Tensor source = whole_numbers({shape.numel() + 1}, DType::float64);
  const auto expected = [&](const Formula& formula) {
    return by_groups(shifted(source), {1}, false, DType::float64, formula);
  };
  const Tensor sums = expected(total);
  const Tensor maxima = expected(greatest);
  const Tensor positions = astype(expected(where_least), DType::int64);
  const Tensor variances = expected([](const Group& group) { return variance(group, 1); });
  for (const DType dtype : {DType::float64, DType::float32, DType::bfloat16, DType::int64}) {
    INFO(dtype);
    const Tensor x = shifted(astype(source, dtype));
    CHECK_THAT(sum(x, {.axes = 1}), equals(astype(sums, dtype)));
    CHECK_THAT(max(x, {.axes = 1}), equals(astype(maxima, dtype)));
    CHECK_THAT(argmin(x, {.axes = 1}), equals(positions));
  }
  const Tensor x = shifted(astype(source, DType::float32));
  CHECK_THAT(var(x, {.axes = 1}), close_to(astype(variances, DType::float32)));
  CHECK_THAT(sum(scrambled(x), {.axes = 1}), equals(astype(sums, DType::float32)));
  CHECK_THAT(argmin(astype(x + 50, DType::uint8), {.axes = 1}), equals(positions));
  CHECK_THAT(cumsum(x, 1), equals(running_sums(x, 1, {})));
  const CumsumOptions backward{.exclusive = true, .reverse = true};
  const Tensor counts = astype(x, DType::int64);
  CHECK_THAT(cumsum(counts, 1, backward), equals(running_sums(counts, 1, backward)));
}

TEST_CASE("float32 reductions stay accurate over 10^8 elements") {
  const std::int64_t count = is_emulated() ? 1'000'000 : 100'000'000;
  const auto n = static_cast<double>(count);
  constexpr double low = 1000.1F;
  constexpr double high = 1000.3F;
  constexpr double middle = (low + high) / 2;
  const Tensor x = clone(broadcast_to(values({low, high}, DType::float32), {count / 2, 2}));
  const auto is_rounded_once = [](const Tensor& actual, double exact) {
    return actual.item<float>() == static_cast<float>(exact);
  };
  CHECK(is_rounded_once(sum(x), middle * n));
  CHECK(std::abs(mean(x).item<double>() - middle) < 4e-5);
  CHECK(is_rounded_once(var(x, {.correction = 0}), (high - middle) * (high - middle)));
  CHECK(is_rounded_once(norm(x), std::sqrt((low * low + high * high) * n / 2)));
  CHECK_THAT(mean(x, {.axes = 0}), equals(values({low, high}, DType::float32)));
  CHECK(is_rounded_once(select(cumsum(flatten(x), 0), 0, -1), middle * n));
}

TEST_CASE("reductions and lookups pass 2^31 elements", "[.huge]") {
  constexpr std::int64_t rows = (1 << 21) + 1;
  constexpr std::int64_t last = rows * 1024 - 1;
  const Tensor x = ones({rows, 1024}, {.dtype = DType::uint8, .device = device()});
  assign(select(flatten(x), 0, last), 7);
  CHECK(sum(x).item<std::int64_t>() == last + 7);
  CHECK(argmax(x).item<std::int64_t>() == last);
  CHECK(select(sum(x, {.axes = 0}), 0, -1).item<std::int64_t>() == rows + 6);
  CHECK(select(sum(x, {.axes = 1}), 0, -1).item<std::int64_t>() == 1030);
  CHECK(max(gather(x, integers({rows - 1}))).item<std::int64_t>() == 7);
  CHECK(take_along_axis(flatten(x), integers({last}), 0).item<std::int64_t>() == 7);
}

TEST_CASE("totals neither overflow nor cancel before the result does") {
  const std::int64_t rows = GENERATE(1, 100);
  const auto repeated = [&](const std::vector<double>& row, DType dtype = DType::float32) {
    return clone(broadcast_to(values(row, dtype), {rows, row.size()}));
  };
  CHECK_THAT(mean(repeated({3e38, 3e38})), equals(scalar(3e38, DType::float32)));
  CHECK(sum(repeated({1e8, 1, -1e8})).item<std::int64_t>() == rows);
  CHECK_THAT(mean(repeated({60000, 60000}, DType::float16)), equals(scalar(60000, DType::float16)));
  for (const auto& [unit, dtype] : {std::pair{1e30, DType::float32},
                                    {1e-30, DType::float32},
                                    {1e200, DType::float64},
                                    {1e-200, DType::float64}}) {
    const Tensor x = values({3 * unit, -4 * unit}, dtype);
    CHECK_THAT(norm(x) / unit, close_to(scalar(5, dtype)));
    CHECK_THAT(norm(x, {.p = 3}) / unit, close_to(scalar(std::cbrt(91), dtype)));
  }
  CHECK_THAT(logsumexp(values({1000, 1000})), close_to(scalar(1000 + std::log(2)), 1e-15));
  CHECK_THAT(logsumexp(values({-1000, -inf})), equals(scalar(-1000)));
  // A count that float16 cannot hold.
  const Tensor halves =
      ones({70000}, {.dtype = DType::float16, .device = device(), .requires_grad = true});
  CHECK_THAT(grad(mean(halves), {halves})[0], equals(full_like(halves, 1.0 / 70000)));
}

TEST_CASE("the 2-norm of doubles and its gradient are right at every scale") {
  // The squares are normal, subnormal, zero or infinite, and the other row's are ordinary.
  const double unit = GENERATE(1.0, 1e-99, 1e-101, 1e-160, 1e-300, 1e99, 1e101, 1e154, 1e300);
  CAPTURE(unit);
  const auto rows = [](const Tensor& x) { return reshape(x, {2, -1}); };
  const Tensor x = values({3 * unit, -4 * unit, 5, 12});
  const auto lengths = [&](const Tensor& input) { return norm(rows(input), {.axes = 1}); };
  CHECK_THAT(lengths(x) / values({5 * unit, 13}), close_to(values({1, 1}), 1e-15));
  const Tensor leaf = zeros_like(x, {.requires_grad = true});
  CHECK_THAT(grad(sum(lengths(leaf + x)), {leaf})[0],
             close_to(values({0.6, -0.8, 5.0 / 13, 12.0 / 13}), 1e-15));
}

TEST_CASE("logsumexp keeps infinities and small terms in any part of a slice") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const std::int64_t size = GENERATE(2, 37, 70'001);
  // Every element is `rest`, but for the first and the last.
  const auto check = [&](double first, double rest, double last, double expected) {
    CAPTURE(dtype, size, first, rest, last);
    std::vector<double> elements(size, rest);
    elements.front() = first;
    elements.back() = last;
    const Tensor x = values(elements, dtype);
    const Tensor columns = clone(broadcast_to(unsqueeze(x, 1), {size, 2}));
    const double unit = std::isfinite(expected) ? expected : 1;
    for (const Tensor& y : {logsumexp(x), logsumexp(columns, {.axes = 0})}) {
      CHECK_THAT(y / unit, close_to(full_like(y, expected / unit)));
    }
  };
  check(-inf, -inf, -inf, -inf);
  check(-inf, -inf, 3, 3);
  check(1000, 1, inf, inf);
  check(inf, -inf, inf, inf);
  check(inf, 1, nan, nan);
  check(nan, -inf, -inf, nan);
  check(0, -inf, -60, std::exp(-60));
  check(-60, -inf, 0, std::exp(-60));
  check(5, 5, 5, 5 + std::log(size));
}

TEST_CASE("logsumexp takes axes in any order in memory") {
  const Shape order = GENERATE(Shape{0, 2, 1}, Shape{1, 0, 2}, Shape{1, 2, 0}, Shape{2, 1, 0});
  const Shape axes = GENERATE(Shape{}, Shape{0}, Shape{1}, Shape{2}, Shape{0, 2}, Shape{1, 2});
  CAPTURE(order, axes);
  const Tensor x = permute(normal({3, 4, 5}, DType::float64), order);
  CHECK_THAT(logsumexp(x, {.axes = axes}), close_to(log(sum(exp(x), {.axes = axes}))));
}

TEST_CASE("the thread count changes no bits") {
  const Tensor x = normal({300, 1001});
  const auto results = [&](int threads) {
    const Threads guard(threads);
    return Tensors{sum(x), sum(x, {.axes = 0}), var(x, {.axes = 1}), cumsum(x, 0)};
  };
  const Tensors alone = results(1);
  const Tensors shared = results(3);
  for (std::size_t i = 0; i < alone.size(); ++i) CHECK_THAT(shared[i], equals(alone[i]));
}

TEST_CASE("NaN propagates from any position, and the first is the extreme") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::float16);
  const std::int64_t size = GENERATE(3, 37, 5000);
  for (const std::int64_t at : {std::int64_t{0}, size / 2, size - 1}) {
    std::vector<double> elements(size, inf);
    elements[at] = elements[size - 1] = nan;
    const Tensor x = values(elements, dtype);
    const Tensor columns = clone(broadcast_to(unsqueeze(x, 1), {size, 3}));
    for (const Reduce reduce : std::initializer_list<Reduce>{sum, max, min, logsumexp}) {
      CHECK_THAT(reduce(x, {}), equals(scalar(nan, dtype)));
      CHECK_THAT(reduce(columns, {.axes = 0}), equals(values({nan, nan, nan}, dtype)));
    }
    CHECK(argmax(x).item<std::int64_t>() == at);
    CHECK_THAT(argmin(columns, {.axes = 0}), equals(integers({at, at, at})));
  }
  // Infinities of both signs in one lane are no NaN.
  std::vector<double> mixed(size, -inf);
  mixed[size / 2] = inf;
  CHECK_THAT(max(values(mixed, dtype)), equals(scalar(inf, dtype)));
  CHECK(argmax(values(std::vector<double>(size, -inf), dtype)).item<std::int64_t>() == 0);
  CHECK_THAT(cumsum(values({1, inf, 1}, dtype), 0, {.exclusive = true}),
             equals(values({0, 1, inf}, dtype)));
}

TEST_CASE("gradients are defined at ties, zeros and infinities") {
  const auto largest = [](const Tensor& x) { return max(x); };
  CHECK_THAT(gradient(largest, {3, 1, 3}), equals(values({0.5, 0, 0.5})));
  CHECK_THAT(gradient(largest, {3, nan, 1}), equals(values({0, 1, 0})));
  const auto multiplied = [](const Tensor& x) { return prod(x); };
  CHECK_THAT(gradient(multiplied, {2, 0, 3}), equals(values({0, 6, 0})));
  CHECK_THAT(gradient(multiplied, {0, 0, 3}), equals(values({0, 0, 0})));
  check_reduction(prod, product, values({2, 0, 3, 0, 5}), {});
  // These products underflow and overflow, although those of the other factors do not.
  CHECK_THAT(gradient(multiplied, {0x1p-600, 0x1p-700}), equals(values({0x1p-700, 0x1p-600})));
  CHECK_THAT(gradient(multiplied, {0x1p600, 0x1p700}), equals(values({0x1p700, 0x1p600})));
  const auto softened = [](const Tensor& x) { return logsumexp(x); };
  CHECK_THAT(gradient(softened, {-inf, 2}), equals(values({0, 1})));
  CHECK_THAT(gradient(softened, {-inf, -inf}), equals(values({0, 0})));
  CHECK_THAT(logsumexp(values({-inf, -inf})), equals(scalar(-inf)));
  CHECK_THAT(logsumexp(values({1, inf})), equals(scalar(inf)));
  CHECK_THAT(gradient([](const Tensor& x) { return stddev(x); }, {2, 2}), equals(values({0, 0})));
  for (const double p : {2.0, 3.0, 0.5}) {
    const auto length = [&](const Tensor& x) { return norm(x, {.p = p}); };
    CHECK_THAT(gradient(length, {0, 0}), equals(values({0, 0})));
    CHECK_THAT(gradient(length, {0, -2}), close_to(values({0, -1})));
    CHECK_THAT(length(values({1, -inf})), equals(scalar(inf)));
  }
}

TEST_CASE("integers and booleans reduce exactly") {
  for (const DType dtype :
       {DType::uint8, DType::int16, DType::int32, DType::int64, DType::uint32, DType::uint64}) {
    INFO(dtype);
    const Tensor x = integers({200, 7, 250, 7}, dtype);
    CHECK_THAT(sum(x), equals(scalar(464, DType::int64)));
    CHECK_THAT(prod(x), equals(scalar(2450000, DType::int64)));
    CHECK_THAT(mean(x), equals(scalar(116, DType::float32)));
    CHECK_THAT(max(x), equals(scalar(250, dtype)));
    CHECK_THAT(argmin(x), equals(scalar(1, DType::int64)));
    CHECK_THAT(cumsum(x, 0), equals(integers({200, 207, 457, 464})));
  }
  CHECK(sum(integers({INT64_MAX, 1})).item<std::int64_t>() == INT64_MIN);
  CHECK(max(integers({INT64_MAX - 1, INT64_MAX})).item<std::int64_t>() == INT64_MAX);
  CHECK_THAT(min(integers({-3, -7}, DType::int16)), equals(scalar(-7, DType::int16)));
  CHECK(argmax(integers({1, -1, 2}, DType::uint64)).item<std::int64_t>() == 1);
  CHECK_THAT(var(integers({1'000'000'001, 1'000'000'003})), equals(scalar(2, DType::float32)));

  const Tensor x = values({0, 0, 0, nan, -2, 3}, {3, 2});
  CHECK_THAT(any(x, {.axes = 1}), equals(values({0, 1, 1}, DType::boolean)));
  CHECK_THAT(all(x, {.axes = 1}), equals(values({0, 0, 1}, DType::boolean)));
  CHECK_THAT(sum(x != 0), equals(scalar(3, DType::int64)));
}

TEST_CASE("a broadcast view reduces like its copy") {
  const Tensor x = broadcast_to(whole_numbers({3, 1, 70}, DType::float32), {4, 3, 50, 70});
  for (const Shape& axes : {Shape{}, Shape{0}, Shape{2}, Shape{0, 2}, Shape{1, 3}}) {
    CHECK_THAT(sum(x, {.axes = axes}), equals(sum(clone(x), {.axes = axes})));
    CHECK_THAT(argmax(x, {.axes = axes}), equals(argmax(clone(x), {.axes = axes})));
  }
}

TEST_CASE("reducing nothing gives the identity") {
  const Tensor x = normal({2, 0}).set_requires_grad(true);
  const auto check = [&](const Tensor& y, double expected) {
    CHECK_THAT(y, equals(values({expected, expected})));
    CHECK(grad(sum(y), {x})[0].shape() == x.shape());
  };
  check(sum(x, {.axes = 1}), 0);
  check(prod(x, {.axes = 1}), 1);
  check(mean(x, {.axes = 1}), nan);
  check(var(x, {.axes = 1}), nan);
  check(norm(x, {.axes = 1}), 0);
  check(logsumexp(x, {.axes = 1}), -inf);
  CHECK(all(x).item<bool>());
  CHECK_FALSE(any(x).item<bool>());
  CHECK(max(x, {.axes = 0}).shape() == Shape{0});
  CHECK(cumsum(x, 1).shape() == x.shape());
  CHECK_THAT(var(values({3})), equals(scalar(nan)));
}

TEST_CASE("reductions explain bad input") {
  const Tensor x = normal({2, 3});
  CHECK_THROWS_WITH(sum(x, {.axes = 2}), mentions({"sum", "axis 2"}));
  CHECK_THROWS_WITH(mean(x, {.axes = {1, -1}}), mentions({"mean", "axis"}));
  CHECK_THROWS_WITH(cumsum(x, -3), mentions({"cumsum", "axis -3"}));
  CHECK_THROWS_WITH(sum(Tensor()), mentions({"sum", "the input"}));
  CHECK_THROWS_WITH(argmax(normal({2, 0})), mentions({"argmax", "[2, 0]", "empty"}));
  CHECK_THROWS_WITH(max(normal({2}, DType::complex64)), mentions({"max", "complex64"}));
  CHECK_THROWS_WITH(logsumexp(normal({2}, DType::complex64)), mentions({"logsumexp", "real"}));
  CHECK_THROWS_WITH(var(x, {.correction = inf}), mentions({"var", "correction"}));
  CHECK_THROWS_WITH(norm(x, {.p = nan}), mentions({"norm", "NaN"}));
}

TEST_CASE("equal values have a deviation of 0, and so no gradient") {
  const Tensor x = values({0.1, 0.1, 0.1}, GENERATE(DType::float32, DType::float64));
  const Tensor y = stddev(x.set_requires_grad(true));
  CHECK(y.item<double>() == 0);
  CHECK_THAT(grad(y, {x}, {.create_graph = GENERATE(false, true)})[0], equals(zeros_like(x)));
}

TEST_CASE("the gradient of var keeps its digits where the mean is not a float32") {
  const Tensor x = values({0x1p23, 0x1p23, 0x1p23 + 1}, DType::float32).set_requires_grad(true);
  CHECK_THAT(grad(var(x), {x}, {.create_graph = GENERATE(false, true)})[0],
             close_to(values({-1.0 / 3, -1.0 / 3, 2.0 / 3}, DType::float32)));
}

}  // namespace spool::test
