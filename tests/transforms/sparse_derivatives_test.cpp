// Patterns, colourings and limits. check_op tests each op's own rule for its pattern.
#include <spool/spool.h>

#include "ops/cholesky/matrices.h"

namespace spool::test {
namespace {

using testing::passes;

Tensor dense_hessian(const VectorFunction& f, const Tensor& x) {
  return hessian([&](const Tensors& in) { return f(in[0]); }, {x})[0][0];
}
Tensor dense_jacobian(const VectorFunction& f, const Tensor& x) {
  return jacobian([&](const Tensors& in) { return flatten(f(in[0])); }, {x})[0];
}

Tensor differences(const Tensor& x) { return slice(x, 0, 1) - slice(x, 0, 0, -1); }
Tensor chain(const Tensor& x) { return sum(cosh(differences(x))); }

/// A custom op with no rule for its pattern. Its backward can be differentiated.
Tensor custom_cube(const Tensor& x) {
  return custom_op(
      "custom_cube", {x},
      [](Context& context, const Tensors& in) {
        context.save(in[0]);
        return pow(in[0], 3);
      },
      [](Context& context, const Tensor& g) { return Tensors{3 * g * square(context.saved(0))}; });
}

TEST_CASE("a Hessian's pattern is as tight as its ops allow, and takes few colours") {
  const Tensor x = normal({36});
  const Tensor index = values({3, 3, 7, 20}, DType::int64);
  const CsrMatrix k = dominant(grid(6, 6));
  const Tensor kernel = normal({1, 1, 3});
  struct Case {
    const char* name;
    VectorFunction f;
    std::int64_t entries;
    std::int64_t most_colors;
  };
  const Case cases[] = {
      {"linear", [](const Tensor& u) { return sum(3 * u); }, 0, 0},
      {"constant", [](const Tensor&) { return values({1}); }, 0, 0},
      {"separable", [](const Tensor& u) { return mean(softplus(u)) + sum(custom_cube(u)); }, 36, 1},
      {"chain", chain, 106, 3},
      {"recomputed", [](const Tensor& u) { return recompute(chain, u); }, 106, 3},
      {"arrow", [](const Tensor& u) { return sum(exp(u * select(u, 0, 17))); }, 106, 2},
      {"gathered", [&](const Tensor& u) { return sum(exp(gather(u, index))); }, 3, 1},
      {"blocks", [](const Tensor& u) { return sum(logsumexp(reshape(u, {9, 4}), {.axes = 1})); },
       144, 4},
      {"quadratic", [&](const Tensor& u) { return matmul(u, matmul(k, u)); }, k.nnz(), 7},
      {"squared", [&](const Tensor& u) { return sum(square(matmul(k, u))); }, matmul(k, k).nnz(),
       18},
      {"convolved", [&](const Tensor& u) { return sum(exp(conv(reshape(u, {1, 1, 36}), kernel))); },
       174, 5},
      {"sparse values",
       [&](const Tensor& u) { return sum(exp(matmul(csr_from_diagonal(u), k).values())); }, 36, 1},
  };
  for (const auto& [name, f, entries, most_colors] : cases) {
    INFO(name);
    const HessianPlan plan = analyze_hessian(f, zeros_like(x));
    CHECK(plan.pattern().nnz() == entries);
    CHECK(plan.colors() <= most_colors);
    const Tensor found = to_dense(sparse_hessian(f, x / 4, plan));
    CHECK_THAT(found, close_to(dense_hessian(f, x / 4), 1e-12));
    CHECK_THAT(found, equals(transpose(found)));
  }
}

TEST_CASE("a pattern holds at points where other branches and indices are taken") {
  const Tensor weights = normal({12});
  const VectorFunction functions[] = {
      [](const Tensor& u) { return where(u > 0, u * flip(u, 0), u); },
      [](const Tensor& u) { return relu(u) * flip(u, 0); },
      [&](const Tensor& u) { return sort(u).values * weights * u; },
      [](const Tensor& u) { return gather(u, astype(argmax(detach(u)), DType::int32)) * u; },
      [](const Tensor& u) { return index_add(u, argsort(u), square(u)); },
      [](const Tensor& u) { return max(reshape(u, {4, 3}), {.axes = 1}); },
      [](const Tensor& u) { return max_pool(reshape(u, {1, 1, 12}), {.kernel = 3, .stride = 2}); },
      [](const Tensor& u) { return square(sum(masked_select(u, u > -0.1))); },
      [](const Tensor& u) {
        const Tensor offsets = values({0, 1}, DType::int64);
        return matmul(
            csr_from_components(offsets, argmax(u, {.keepdims = true}), values({2}), {1, 12}), u);
      },
      [](const Tensor& u) {
        return matmul(csr_from_dense(reshape(relu(u), {3, 4})), slice(u, 0, 0, 4));
      },
  };
  for (const VectorFunction& f : functions) {
    INFO("function " << &f - functions);
    const auto energy = [&](const Tensor& u) { return sum(sin(f(u))); };
    const Tensor start =
        -ones_like(weights) + astype(arange(12, {.device = device()}) == 0, DType::float64) * 2;
    const JacobianPlan first = analyze_jacobian(f, start);
    const HessianPlan second = analyze_hessian(energy, start);
    for (int point = 0; point < 2; ++point) {
      const Tensor x = distinct({12});
      CHECK_THAT(to_dense(sparse_jacobian(f, x, first)), close_to(dense_jacobian(f, x), 1e-12));
      CHECK_THAT(to_dense(sparse_hessian(energy, x, second)),
                 close_to(dense_hessian(energy, x), 1e-12));
    }
  }
}

TEST_CASE("a Jacobian is coloured in whichever directions are cheap") {
  const Tensor x = normal({30});
  const auto check = [&](const VectorFunction& f, std::int64_t colors) {
    const JacobianPlan plan = analyze_jacobian(f, x);
    CHECK(plan.colors() == colors);
    CHECK_THAT(to_dense(sparse_jacobian(f, x, plan)), close_to(dense_jacobian(f, x), 1e-12));
  };
  const auto with_dense_row = [](const Tensor& y, const Tensor& u) {
    return concat({y, sum(square(u), {.keepdims = true})});
  };
  check([](const Tensor& u) { return exp(differences(u)); }, 2);
  check([](const Tensor& u) { return u * select(u, 0, 4); }, 2);
  check([&](const Tensor& u) { return with_dense_row(sin(u), u); }, 2);
  check([&](const Tensor& u) { return with_dense_row(u * select(u, 0, 4), u); }, 3);
  check(custom_cube, 30);
}

TEST_CASE("a sparse Hessian can be differentiated, by the point and by what is captured") {
  const auto values_of = [](const Tensors& in) {
    return sparse_hessian([&](const Tensor& u) { return chain(u * in[1]); }, in[0]);
  };
  const Tensor x = normal({5});
  const Tensor scale = values({0.7});
  CHECK_THAT(gradcheck(values_of, {x, scale}, {.order = device().is_cpu() ? 2 : 1, .fast = true}),
             passes());
  CHECK_FALSE(values_of({x, scale}).requires_grad());
  CHECK(values_of({x, leaf({0.7})}).requires_grad());
  const NoGrad unrecorded;
  CHECK_FALSE(values_of({x, leaf({0.7})}).requires_grad());
}

TEST_CASE("a large sparse Hessian takes memory that follows its entries") {
  const std::int64_t n = device().is_cpu() ? 300'000 : 2000;
  const Tensor x = zeros({n}, {.dtype = DType::float64, .device = device()});
  reset_peak_memory(device());
  const CsrMatrix h = sparse_hessian(chain, x);
  CHECK(memory_stats(device()).peak_bytes < 150 * h.nnz() + (1 << 20));
  CHECK(h.nnz() == 3 * n - 2);
  CHECK_THAT(slice(diagonal(h), 0, 1, -1), equals(slice(x, 0, 2) + 2));
}

TEST_CASE("a function that is written as a loop over elements is analysed in one sweep") {
  const std::int64_t n = device().is_cpu() ? 20'000 : 20;
  const auto loop = [&](const Tensor& u) {
    Tensor total = values({0}, Shape{});
    for (std::int64_t i = 1; i < n; ++i)
      total = total + cosh(select(u, 0, i) - select(u, 0, i - 1));
    return total;
  };
  const Tensor x = normal({n});
  CHECK_THAT(sparse_hessian(loop, x).values(), close_to(sparse_hessian(chain, x).values(), 1e-13));
}

TEST_CASE("a pattern that passes its limit names the op") {
  const Tensor x = normal({device().is_cpu() ? 100'000 : 300});
  const SparsityOptions options{.max_entries =
                                    device().is_cpu() ? std::nullopt : std::optional(5000)};
  const auto check = [&](const char* op, const VectorFunction& f) {
    CHECK_THROWS_WITH(analyze_hessian(f, x, options), mentions({"analyze_hessian", "limit", op}));
  };
  check("custom_cube", [](const Tensor& u) { return sum(square(custom_cube(u))); });
  check("logsumexp", [](const Tensor& u) { return logsumexp(u); });
  check("cumsum", [](const Tensor& u) { return sum(square(cumsum(u, 0))); });
  check("mean", [](const Tensor& u) { return sum(square(u - mean(u))); });
  check("sort", [](const Tensor& u) { return chain(sort(u).values); });
  check("masked_select", [](const Tensor& u) { return chain(masked_select(u, u > 9)); });
  CHECK_THROWS_WITH(analyze_hessian(chain, normal({10}), {.max_entries = 20}),
                    mentions({"20 entries"}));
}

TEST_CASE("a plan refuses a function that has entries outside it") {
  const auto branching = [](const Tensor& u) {
    return select(u, 0, 0).item<double>() > 0 ? chain(u) : sum(square(u));
  };
  const HessianPlan plan = analyze_hessian(branching, values({-1, 0, 0}));
  CHECK_THROWS_WITH(sparse_hessian(branching, values({1, 0, 0}), plan),
                    mentions({"sparse_hessian", "4 entries outside"}));
  CHECK_THROWS_WITH(sparse_hessian(chain, normal({4}), plan), mentions({"[4, 4]", "[3, 3]"}));
  CHECK_THROWS_WITH(sparse_hessian(chain, normal({3}), HessianPlan()), mentions({"unset"}));
  CHECK_THROWS_WITH(analyze_hessian(chain, normal({2, 2})), mentions({"one axis", "[2, 2]"}));
  CHECK_THROWS_WITH(analyze_hessian(differences, normal({3})), mentions({"one real number"}));
  CHECK_THROWS_WITH(sparse_jacobian(differences, values({1, 2}, DType::int64)),
                    mentions({"int64"}));
  CHECK(sparse_hessian([](const Tensor& u) { return sum(exp(u)); }, values({})).shape() ==
        Shape{0, 0});
}

}  // namespace
}  // namespace spool::test
