// Scatters that overwrite or reduce. index_test.cpp has those that add.
#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <numeric>
#include <optional>

#include <spool/autograd/autocast.h>
#include <spool/core/layout.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/index.h>
#include <spool/ops/index/sort.h>
#include <spool/ops/shape/shape.h>
#include <spool/transforms/sparse_derivatives.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;
using Number = std::complex<double>;
using Numbers = std::vector<Number>;
/// A reduction, or none for overwriting.
using Rule = std::optional<ScatterOptions>;

std::vector<Rule> all_rules() {
  std::vector<Rule> rules{std::nullopt};
  for (const auto reduce :
       {Aggregation::sum, Aggregation::mean, Aggregation::max, Aggregation::min}) {
    for (const bool self : {true, false}) {
      rules.emplace_back(ScatterOptions{.reduce = reduce, .include_self = self});
    }
  }
  return rules;
}

bool compares(const Rule& rule) { return rule && rule->reduce >= Aggregation::max; }

std::string describe(const Rule& rule) {
  if (!rule) return "overwriting";
  return std::array{"sum", "mean", "max", "min"}[static_cast<int>(rule->reduce)] +
         std::string(rule->include_self ? " with the base" : " without the base");
}

/// x is the base, the indices and the updates. Indices of one axis name rows.
Tensor scattered(const Tensors& x, int64_t axis, const Rule& rule) {
  if (x[1].rank() == 1) {
    return rule ? index_reduce(x[0], x[1], x[2], axis, *rule) : index_copy(x[0], x[1], x[2], axis);
  }
  return rule ? scatter_reduce(x[0], x[1], x[2], axis, *rule) : scatter(x[0], x[1], x[2], axis);
}

/// The weight that each of the terms for one element has in its result. The base comes first.
std::vector<double> weights_of(const Numbers& terms, const Rule& rule) {
  std::vector<double> weights(terms.size());
  const std::size_t first = !rule                                     ? terms.size() - 1
                            : rule->include_self || terms.size() == 1 ? 0
                                                                      : 1;
  const double sign = rule && rule->reduce == Aggregation::min ? -1 : 1;
  double best = -inf;
  for (auto i = first; i < terms.size(); ++i) best = std::max(best, sign * terms[i].real());
  for (auto i = first; i < terms.size(); ++i) {
    weights[i] = !compares(rule) || sign * terms[i].real() == best ? 1 : 0;
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (rule && rule->reduce != Aggregation::sum) {
    for (double& weight : weights) weight /= total;
  }
  return weights;
}

/// The result by plain loops, and then the gradients of the base and the updates for `seed`.
Tensors by_loops(const Tensors& x, int64_t axis, const Rule& rule, const Tensor& seed) {
  const auto [outer, size, inner] = detail::split_at(x[0].shape(), axis);
  const std::vector<int64_t> indices = x[1].to_vector<int64_t>();
  const int64_t count = x[2].size(axis);
  std::vector<std::vector<int64_t>> senders(x[0].numel());
  for (int64_t i = 0; i < x[2].numel(); ++i) {
    const int64_t row = indices[x[1].rank() == 1 ? i / inner % count : i];
    senders[(i / inner / count * size + row) * inner + i % inner].push_back(i);
  }
  Numbers result = x[0].to_vector<Number>();
  Numbers of_base = seed.to_vector<Number>();
  Numbers updates = x[2].to_vector<Number>();
  for (std::size_t cell = 0; cell < result.size(); ++cell) {
    Numbers terms{result[cell]};
    for (const int64_t i : senders[cell]) terms.push_back(updates[i]);
    const std::vector<double> weights = weights_of(terms, rule);
    result[cell] = std::inner_product(terms.begin(), terms.end(), weights.begin(), Number());
    for (std::size_t k = 1; k < terms.size(); ++k) {
      updates[senders[cell][k - 1]] = weights[k] * of_base[cell];
    }
    of_base[cell] *= weights[0];
  }
  const TensorOptions like{.dtype = x[0].dtype()};
  return {tensor(result, x[0].shape(), like), tensor(of_base, x[0].shape(), like),
          tensor(updates, x[2].shape(), like)};
}

Tensor integers_below(int64_t limit, const Shape& shape, DType dtype = DType::int64) {
  return to(astype(randint(0, limit, shape), dtype), device());
}

Tensor indices(const std::vector<double>& elements) { return values(elements, DType::int64); }

Tensors with_gradients(Tensors x, int64_t axis, const Rule& rule, const Tensor& seed) {
  for (const int i : {0, 2}) x[i] = detach(x[i]).set_requires_grad(true);
  const Tensor y = scattered(x, axis, rule);
  const Tensors found = grad(y, {x[0], x[2]}, {.seed = seed});
  return {y, found[0], found[1]};
}

TEST_CASE("every scatter matches plain loops, with all its derivatives") {
  const Rule rule = GENERATE(from_range(all_rules()));
  const bool by_rows = GENERATE(true, false);
  for (const auto& [axis, count] : {std::pair{0, 5}, {1, 4}, {2, 1}, {1, 0}}) {
    INFO(describe(rule) << (by_rows ? ", by rows" : "") << ", axis " << axis << ", " << count);
    const Shape table{2, 3, 2};
    Shape shape = table;
    shape[axis] = count;
    const Tensors parts =
        split(distinct({table.numel() + shape.numel()}), {table.numel(), shape.numel()}, 0);
    Tensors inputs{reshape(parts[0], table),
                   integers_below(table[axis], by_rows ? Shape{count} : shape, DType::int32),
                   reshape(parts[1], shape)};
    if (axis == 2 && !compares(rule)) {
      inputs = {normal(table, DType::complex128), inputs[1], normal(shape, DType::complex128)};
    }
    const int64_t along = axis;
    check_op({.op = [&](const Tensors& x) { return scattered(x, along - 3, rule); },
              .inputs = inputs,
              .reference = [&](const Tensors& x) { return by_loops(x, along, rule, x[0])[0]; },
              .order = axis == 0 ? 3 : 2});
  }
}

TEST_CASE("large scatters with many ties match plain loops, however threads share them") {
  struct Case {
    Shape table;
    int64_t count;
    bool by_rows;
  };
  // Segments, short and long; matrices; a histogram; stretches of columns; and tables so small
  // that each thread has its own.
  const Case sample = GENERATE(Case{{1, 900, 36}, 8000, true}, Case{{2, 3, 131}, 2100, true},
                               Case{{5, 40, 3}, 7000, true}, Case{{1, 70, 1}, 70'000, true},
                               Case{{1, 30, 200}, 400, false}, Case{{300, 20, 1}, 250, false},
                               Case{{1, 3, 70}, 2001, true}, Case{{1, 4, 9}, 12'001, false});
  const Threads threads(3);
  const int64_t count = is_emulated() ? sample.count / 40 : sample.count;
  const Shape shape{sample.table[0], count, sample.table[2]};
  const Tensors x{integers_below(50, sample.table, DType::float32),
                  integers_below(sample.table[1] - 1, sample.by_rows ? Shape{count} : shape),
                  integers_below(50, shape, DType::float32)};
  const Tensor seed = normal(sample.table, DType::float32);
  for (const Rule& rule : all_rules()) {
    INFO(describe(rule) << ", into " << sample.table);
    const Tensors expected = by_loops(x, 1, rule, seed);
    const Tensors found = with_gradients(x, 1, rule, seed);
    for (int i = 0; i < 3; ++i) CHECK_THAT(found[i], close_to(expected[i]));
    CHECK_THAT(scattered(x, 1, rule), equals(found[0]));
  }
}

TEST_CASE("sums down columns of any length and number match plain loops") {
  const Shape shape = GENERATE(Shape{3, 1000, 1}, Shape{130, 1100, 1}, Shape{2, 2100, 3},
                               Shape{7, 37, 5}, Shape{2, 9, 1100}, Shape{1, 3, 4200});
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Shape table{shape[0], 11, shape[2]};
  const Tensors x{integers_below(50, table, dtype), integers_below(11, shape),
                  integers_below(50, shape, dtype)};
  INFO(shape << " in " << dtype);
  CHECK_THAT(scatter_add(x[0], x[1], x[2], 1), equals(by_loops(x, 1, ScatterOptions{}, x[0])[0]));
}

TEST_CASE("an extreme is right for every pair of signs, infinities and NaNs") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Tensor each = values({-nan, -inf, -2, -1e-40, -0.0, 0, 1e-40, 2, inf, nan}, dtype);
  const Shape cube{10, 10, 10};
  const auto along = [&](const Shape& shape) {
    return flatten(broadcast_to(reshape(each, shape), cube));
  };
  const Tensor base = along({10, 1, 1});
  const Tensor first = along({10, 1});
  const Tensor second = along({10});
  const Tensor cells = arange(cube.numel(), {.device = device()});
  const Tensors x{base, concat({cells, cells}), concat({first, second})};
  CHECK_THAT(scattered(x, 0, ScatterOptions{.reduce = Aggregation::max}),
             equals(maximum(base, maximum(first, second))));
  CHECK_THAT(scattered(x, 0, ScatterOptions{.reduce = Aggregation::min}),
             equals(minimum(base, minimum(first, second))));
}

TEST_CASE("a long segment keeps its digits") {
  const Threads threads(2);
  const int64_t count = is_emulated() ? 2000 : 40'000;
  const TensorOptions there{.device = device()};
  const Tensor means =
      index_reduce(zeros({1, 32}, there), integers_below(1, {count}), full({count, 32}, 0.7, there),
                   0, {.reduce = Aggregation::mean, .include_self = false});
  CHECK_THAT(means, close_to(full({1, 32}, 0.7), 1e-6));
}

TEST_CASE("indices that are broadcast by shape or by strides name whole rows") {
  const Tensor rows = integers_below(4, {9});
  const Tensors x{normal({2, 4, 3}), rows, normal({2, 9, 3})};
  const Tensor column = reshape(rows, {1, 9, 1});
  for (const Tensor& index :
       {column, broadcast_to(column, {2, 9, 3}),
        broadcast_to(contiguous(broadcast_to(column, {2, 9, 1})), {2, 9, 3})}) {
    CHECK_THAT(take_along_axis(x[0], index, 1), equals(gather(x[0], rows, {.axis = 1})));
    for (const Rule& rule : all_rules()) {
      INFO(describe(rule));
      CHECK_THAT(scattered({x[0], index, x[2]}, 1, rule), close_to(scattered(x, 1, rule), 1e-14));
    }
  }
}

TEST_CASE("an extreme propagates NaN, and its winners share the gradient") {
  const double sign = GENERATE(1.0, -1.0);
  const Aggregation reduce = sign > 0 ? Aggregation::max : Aggregation::min;
  const Tensors x{sign * values({2, nan, 0, 5, 7, 1}), indices({0, 0, 0, 1, 2, 2, 2, 3, 5}),
                  sign * values({2, 1, 2, 3, nan, 9, nan, -inf, 1})};
  const Tensor seed = values({6, 6, 6, 6, 6, 6});
  Tensors found = with_gradients(x, 0, ScatterOptions{.reduce = reduce}, seed);
  CHECK_THAT(found[0], equals(sign * values({2, nan, nan, 5, 7, 1})));
  CHECK_THAT(found[1], equals(values({2, 6, 0, 6, 6, 3})));
  CHECK_THAT(found[2], equals(values({2, 0, 2, 0, 3, 0, 3, 0, 3})));

  // A base that takes no part does not tie either.
  found = with_gradients(x, 0, ScatterOptions{.reduce = reduce, .include_self = false}, seed);
  CHECK_THAT(found[0], equals(sign * values({2, 3, nan, -inf, 7, 1})));
  CHECK_THAT(found[1], equals(values({0, 0, 0, 0, 6, 0})));
  CHECK_THAT(found[2], equals(values({3, 0, 3, 6, 3, 0, 3, 6, 6})));
}

TEST_CASE("what takes no part in a scatter leaves no NaN behind") {
  const Tensors x{values({nan, inf, 1}), indices({0, 1, 1}), values({1, 2, 4})};
  CHECK_THAT(scattered(x, 0, ScatterOptions{.include_self = false}), equals(values({1, 6, 1})));
  const Tensors found =
      with_gradients({x[0], x[1], values({1, nan, 4})}, 0, std::nullopt, values({1, inf, 3}));
  CHECK_THAT(found[0], equals(values({1, 4, 1})));
  CHECK_THAT(found[1], equals(values({0, 0, 3})));
  CHECK_THAT(found[2], equals(values({1, 0, inf})));
}

TEST_CASE("scatters of integers and booleans are exact") {
  const auto reduced = [](const Tensor& base, const Tensor& updates, Aggregation reduce) {
    return index_reduce(base, indices({0, 0}), updates, 0,
                        {.reduce = reduce, .include_self = false});
  };
  const auto of = []<class T>(T a, T b) { return to(tensor<T>({a, b}), device()); };
  const int64_t big = INT64_MAX;
  CHECK_THAT(reduced(of(0L, 3L), of(big - 1, big), Aggregation::min) - of(big, 0L),
             equals(of(-1L, 3L)));
  CHECK(reduced(of(0UL, 3UL), of(UINT64_MAX, 1UL), Aggregation::max).to_vector<std::uint64_t>() ==
        (std::vector{UINT64_MAX, 3UL}));
  CHECK_THAT(reduced(of(9, 3), of(-3, -4), Aggregation::mean), equals(of(-4, 3)));
  using Byte = std::uint8_t;
  CHECK_THAT(reduced(of(Byte{1}, Byte{2}), of(Byte{250}, Byte{255}), Aggregation::mean),
             equals(of(Byte{252}, Byte{2})));
  CHECK_THAT(reduced(of(true, true), of(false, false), Aggregation::sum), equals(of(false, true)));
  CHECK_THAT(reduced(of(false, false), of(true, true), Aggregation::min), equals(of(true, false)));
  CHECK_THAT(scatter(of(false, false), indices({1}), true, 0), equals(of(false, true)));
  CHECK_THAT(scatter(of(1, 2), indices({0, 0}), -7, 0), equals(of(-7, 2)));
}

TEST_CASE("the pattern of a scatter holds where other values win") {
  const Rule rule = GENERATE(from_range(all_rules()));
  INFO(describe(rule));
  const Tensor at = values({1, 2, 3, 4});
  const Tensor elsewhere = values({4, 1, 3, 2});
  const Tensor fixed = indices({1, 1, 0, 1});
  for (const bool moves : {false, true}) {
    const auto f = [&](const Tensor& u) {
      return scattered({-u, moves ? argsort(u) : fixed, square(u)}, 0, rule);
    };
    CHECK_THAT(to_dense(sparse_jacobian(f, elsewhere, analyze_jacobian(f, at))),
               close_to(to_dense(sparse_jacobian(f, elsewhere))));
  }
}

TEST_CASE("under autocast a scatter promotes its inputs") {
  const Autocast guard(DType::bfloat16);
  const Tensors x{normal({2}, DType::bfloat16), indices({1}), normal({1}, DType::float32)};
  for (const Rule& rule : all_rules()) CHECK(scattered(x, 0, rule).dtype() == DType::float32);
}

TEST_CASE("a scatter names what is wrong with its arguments") {
  const Tensor x = normal({2});
  const Tensor both = indices({0, 1});
  CHECK_THROWS_WITH(scatter(x, indices({0, 2}), x, 0), mentions({"scatter: index 2", "[1]"}));
  CHECK_THROWS_WITH(index_copy(x, indices({0}), x), mentions({"index_copy", "need [1]"}));
  CHECK_THROWS_WITH(scatter(both, both, 0.5, 0), mentions({"scatter", "0.5", "int64"}));
  const Tensor z = normal({2}, DType::complex128);
  CHECK_THROWS_WITH(scatter_reduce(z, both, z, 0, {.reduce = Aggregation::max}),
                    mentions({"scatter_reduce", "complex128", "no order"}));
  CHECK_THROWS_WITH(index_reduce(x > 0, both, x > 0, 0, {.reduce = Aggregation::mean}),
                    mentions({"index_reduce", "no mean"}));
}

}  // namespace
}  // namespace spool::test
