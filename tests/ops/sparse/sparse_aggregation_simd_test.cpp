// matmul with a mean, a maximum or a minimum in place of its sum.
#include <spool/core/cpu/simd.h>

#include <array>
#include <cstdint>
#include <vector>

#include <spool/core/allocator.h>

#include "sparse_support.h"
#include "support/simd_targets.h"

namespace spool::test {
namespace {

constexpr std::array aggregations = {Aggregation::sum, Aggregation::mean, Aggregation::max,
                                     Aggregation::min};

/// The definition, with a dense [..., M, N, K] of all the products.
Tensor dense_aggregate(Aggregation reduce, const Tensor& a, const Tensor& stored, const Tensor& x) {
  const Tensor is_stored = unsqueeze(stored, -1);
  const Tensor products = unsqueeze(a, -1) * unsqueeze(x, -3);
  const Tensor counts = astype(sum(is_stored, {.axes = -2}), real_dtype(a.dtype()));
  Tensor sums = sum(where(is_stored, products, 0), {.axes = -2});
  if (reduce == Aggregation::sum || a.size(-1) == 0) return sums;
  if (reduce == Aggregation::mean) return sums / maximum(counts, 1);
  return where(counts > 0,
               reduce == Aggregation::max ? max(where(is_stored, products, -inf), {.axes = -2})
                                          : min(where(is_stored, products, inf), {.axes = -2}),
               0);
}

/// Small whole numbers, whose products often tie.
Tensor coarse(const Shape& shape, DType dtype) { return astype(randint(-2, 3, shape), dtype); }

/// The result and both gradients, through each way of writing the product.
void check_aggregation(Aggregation reduce, const Twin& twin, const Shape& features, int form = 0) {
  INFO("aggregation " << static_cast<int>(reduce) << " of " << twin.s.pattern() << " and "
                      << features << ", form " << form);
  const DType dtype = twin.s.dtype();
  const Tensor a = where(twin.stored, coarse(twin.dense.shape(), dtype), 0).set_requires_grad(true);
  const Tensor x = coarse(features, dtype).set_requires_grad(true);
  const CsrMatrix s = csr_from_dense(to(a, device()), twin.s.pattern());
  const Tensor there = form == 1 ? scrambled(to(detach(x), device())) : to(detach(x), device());
  const Tensor z = detach(there).set_requires_grad(true);
  constexpr Transform flip = Transform::transpose;
  const auto product = [&] {
    switch (form) {
      case 2: return matmul(transpose(s), transpose(z), {.a = flip, .b = flip, .reduce = reduce});
      case 3:
        return matmul(transpose(z), transpose(s), {.transpose_output = true, .reduce = reduce});
      case 4: return transpose(matmul(z, s, {.a = flip, .b = flip, .reduce = reduce}));
      default: return matmul(s, z, {.reduce = reduce});
    }
  };
  const Tensor y = product();
  const Tensor expected = dense_aggregate(reduce, a, twin.stored, x);
  const double tolerance = tolerance_of(dtype);
  CHECK_THAT(y, close_to(expected, tolerance));
  const Tensor seed = randn(y.shape(), {.dtype = dtype});
  const Tensors gradients = grad(y, {a, z}, {.seed = to(seed, device())});
  const Tensors wanted = grad(expected, {a, x}, {.seed = seed});
  CHECK_THAT(gradients[0], close_to(wanted[0], tolerance));
  CHECK_THAT(gradients[1], close_to(wanted[1], tolerance));
  const NoGrad no_grad;
  CHECK_THAT(product(), equals(detach(y)));
}

TEST_CASE("a row's stored products are aggregated") {
  const CsrMatrix s = sparse({1, 0, 2, 0, 0, 0, 0, -1, 0}, {3, 3});
  const Tensor x = values({-1, 5, 7, nan, -2, 1}, {3, 2});
  const auto reduced = [&](Aggregation reduce) { return matmul(s, x, {.reduce = reduce}); };
  CHECK_THAT(reduced(Aggregation::mean), equals(values({-2.5, 3.5, 0, 0, -7, nan}, {3, 2})));
  CHECK_THAT(reduced(Aggregation::max), equals(values({-1, 5, 0, 0, -7, nan}, {3, 2})));
  CHECK_THAT(reduced(Aggregation::min), equals(values({-4, 2, 0, 0, -7, nan}, {3, 2})));
  CHECK_THAT(matmul(s, values({3, 4, 1}), {.reduce = Aggregation::max}),
             equals(values({3, 0, -4})));
  CHECK_THAT(matmul(values({3, 4, 1}), s, {.reduce = Aggregation::min}),
             equals(values({3, -1, 6})));
}

TEST_CASE("only the winners get a gradient, and ties share it") {
  const auto check = [](const std::vector<double>& column, double extreme,
                        const std::vector<double>& shares, const std::vector<double>& of_values) {
    const CsrMatrix s = sparse({1, 1, 1}, {1, 3}).set_requires_grad(true);
    const Tensor x = leaf(column);
    const Tensor y = matmul(s, x, {.reduce = Aggregation::max});
    CHECK_THAT(y, equals(values({extreme})));
    const Tensors gradients = grad(sum(y), {x, s.values()});
    CHECK_THAT(gradients[0], equals(values(shares)));
    CHECK_THAT(gradients[1], equals(values(of_values)));
  };
  check({2, 2, 1}, 2, {0.5, 0.5, 0}, {1, 1, 0});
  check({0, -0.0, -1}, 0, {0.5, 0.5, 0}, {0, 0, 0});
  check({-inf, 3, -inf}, 3, {0, 1, 0}, {0, 3, 0});
  check({nan, inf, nan}, nan, {0.5, 0, 0.5}, {nan, 0, nan});
  check({-inf, -inf, -inf}, -inf, {1. / 3, 1. / 3, 1. / 3}, {-inf, -inf, -inf});
}

TEST_CASE("random aggregations match the dense ones") {
  for (int round = 0; round < (device().is_cpu() ? 400 : 60); ++round) {
    const Aggregation reduce = aggregations[round % 4];
    const DType dtype = four_dtypes[draw(0, round % 4 < 2 ? 3 : 1)];
    const Shape shape = any_batch(any_size(), any_size());
    Shape features = shape.rank() == 3 && round % 3 != 0 ? shape.sub(0, 1) : Shape();
    if (shape.rank() == 2 && round % 7 == 0) features = {2};
    features.push_back(shape.back());
    features.push_back(any_size());
    check_aggregation(reduce, any_twin(shape, dtype), features, round % 5);
  }
}

TEST_CASE("aggregation is right at every width, on every SIMD target") {
  on_every_target([&] {
    for (const DType dtype : {DType::float32, DType::float64}) {
      for (const int width : {1, 7, 16, 41, 64, 148}) {
        check_aggregation(aggregations[2 + width % 2], random_twin({7, 11}, dtype), {11, width},
                          width % 5);
      }
    }
  });
}

TEST_CASE("threads and blocks share the aggregation of very long rows") {
  const Threads threads(
      GENERATE(from_range(device().is_cpu() ? std::vector{2, 5} : std::vector{1})));
  const std::int64_t length = is_emulated() ? 3000 : 12000;
  for (const Integers& hubs : {Integers{3}, Integers{0, 1, 7}}) {
    const Twin rows = twin_with_hubs({8, length}, hubs, DType::float64);
    const Twin columns = twin_of(transpose(rows.stored), DType::float64);
    for (const int width : {1, 12}) {
      check_aggregation(Aggregation::max, rows, {length, width});
      check_aggregation(Aggregation::min, columns, {8, width});
    }
  }
}

TEST_CASE("a thread may take all the entries of a row that another began") {
  // The middle step of the work is the one that begins row 1.
  const Threads threads(2);
  constexpr std::int64_t length = 9000;
  const Tensor stored = arange(length) < tensor<std::int64_t>({length - 2, length}, {2, 1});
  const CsrMatrix s = csr_from_dense(to(astype(stored, DType::float64), device()));
  const Tensor x = full({length}, -3, {.dtype = DType::float64, .device = device()});
  CHECK_THAT(matmul(s, x, {.reduce = Aggregation::max}), equals(values({-3, -3})));
}

TEST_CASE("aggregation has every derivative, and compiles") {
  const Aggregation reduce = GENERATE(Aggregation::mean, Aggregation::max, Aggregation::min);
  const bool is_transposed = GENERATE(false, true);
  const Twin twin = is_transposed ? repeated_twin({2, 3, 3}, DType::float64, 0.7)
                                  : random_twin({2, 3, 3}, DType::float64, 0.6);
  const CsrPattern here = to(twin.s.pattern(), Device::cpu());
  const CsrPattern there = twin.s.pattern();
  const SparseMatmulOptions options{.a = transforms[is_transposed ? 1 : 0], .reduce = reduce};
  const auto op = [&](const Tensors& in) {
    return matmul(CsrMatrix(in[0].device().is_cpu() ? here : there, in[0]), in[1], options);
  };
  const auto reference = [&](const Tensors& in) {
    const Tensor a = to_dense(CsrMatrix(here, in[0]));
    return is_transposed ? dense_aggregate(reduce, transpose(a), transpose(twin.stored), in[1])
                         : dense_aggregate(reduce, a, twin.stored, in[1]);
  };
  const Tensors inputs = {twin.s.values(), normal({2, 3, 2})};
  check_op({.op = op, .inputs = inputs, .reference = reference, .half = false});
  // The product alone has no third derivative to get wrong.
  check_op({.op = [&](const Tensors& in) { return sin(op(in)); },
            .inputs = inputs,
            .reference = [&](const Tensors& in) { return sin(reference(in)); },
            .order = device().is_cpu() ? 3 : 2,
            .half = false});
}

TEST_CASE("aggregation holds no features for each entry", "[memory]") {
  const CsrMatrix s = random_twin({96, 96}, DType::float32, 1).s.set_requires_grad(true);
  const Tensor x = normal({96, 64}, DType::float32).set_requires_grad(true);
  reset_peak_memory(device());
  backward(sum(matmul(s, x, {.reduce = Aggregation::max})));
  CHECK(memory_stats(device()).peak_bytes < s.nnz() * 64 * 4 / 2);
}

TEST_CASE("an aggregation that has no meaning is refused") {
  const CsrMatrix s = random_twin({3, 3}).s;
  const CsrMatrix complex = astype(s, DType::complex128);
  CHECK_THROWS_WITH(matmul(s, s, {.reduce = Aggregation::mean}),
                    mentions({"matmul", "both operands are sparse", "reduce"}));
  CHECK_THROWS_WITH(matmul(complex, normal({3}, DType::complex128), {.reduce = Aggregation::min}),
                    mentions({"matmul", "complex128", "Aggregation::min"}));
  CHECK_THROWS_WITH(matmul(s, normal({3}), {.reduce = static_cast<Aggregation>(9)}),
                    mentions({"matmul", "`reduce` is 9"}));
}

}  // namespace
}  // namespace spool::test
