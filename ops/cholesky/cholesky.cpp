// The kernels' matrices are column-major, so they see a tensor's transpose, and a factor is a view.
#include <spool/ops/cholesky/cholesky.h>

#include <array>

#include <cmath>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/ops/cholesky/detail/shared.h>
#include <spool/ops/cholesky/detail/singularity.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

/// A contiguous [..., rows, columns] with one batch axis.
Tensor as_batch(const Tensor& x) {
  return view(x, {batch_of(x.shape()).numel(), x.size(-2), x.size(-1)});
}

/// trsm. The batch axes of `a` broadcast to those of b.
struct TriangularSolveOp {
  static constexpr const char* name = "triangular_solve";
  TriangularSolveOptions options;

  Tensor forward(const Tensor& a, const Tensor& b) const {
    Tensor x = copy_of(b);
    if (x.numel() == 0) return x;

    // The kernels solve with the conjugate of a lower triangle, or with its transpose. The CPU's
    // read it as it is stored.
    const bool is_row_major = a.strides()[a.rank() - 1] == 1;
    const bool is_upper = options.lower == is_row_major && a.device().is_cpu();
    Tensor l = options.lower != is_upper ? adjoint(a) : a;
    if (options.unit_diagonal) {
      l = copy_of(l);
      fill(diagonal(l), 1);
    }
    Shape shape = b.shape();
    shape.back() = a.size(-1);
    l = as_batch(packed(batch_of(a).numel() == 1 ? l : broadcast_view(l, shape)));
    const Tensor rhs = as_batch(x);
    cholesky_kernels(x.device())
        .trsm(broadcast_view(l, {rhs.size(0), l.size(1), l.size(2)}),
              is_upper ? Triangle::upper : Triangle::lower, rhs, options.adjoint == options.lower);
    return x;
  }
  static void save(Node& node, const Tensor& x, const Tensor& a, const Tensor& /*b*/) {
    node.save(a, a.requires_grad() ? x : Tensor());
  }
  void vjp(Backward& tape) const {
    TriangularSolveOp flipped = *this;
    flipped.options.adjoint = !options.adjoint;
    const Tensor of_b = apply(flipped, tape.saved(0), tape.grad());
    tape.set(1, of_b);
    if (!tape.needs(0)) return;
    const Tensor& x = tape.saved(1);
    const Tensor whole = sum_to(options.adjoint ? matmul(-x, of_b, {.b = Transform::adjoint})
                                                : matmul(-of_b, x, {.b = Transform::adjoint}),
                                tape.input(0).shape);
    const std::int64_t unread = options.unit_diagonal ? 1 : 0;
    tape.set(0, options.lower ? tril(whole, -unread) : triu(whole, unread));
  }
  static void sparsity(Sparsity& pattern) { pattern.add_by_member(2); }
};

Tensor trsm(const Tensor& a, const Tensor& b, const TriangularSolveOptions& options) {
  return apply(TriangularSolveOp{options}, a, b);
}

Tensor potrs(const Tensor& l, const Tensor& b) {
  return trsm(l, trsm(l, b, {}), {.adjoint = true});
}

void check_system(const char* op, const Tensor& a, const Tensor& b) {
  check_computable(op, "the matrix", a);
  check_square(op, a.shape());
  check_same_type(op, "the right-hand side", b, "the matrix", a);
}

Tensor lower_with_half_diagonal(const Tensor& x) { return (tril(x) + tril(x, -1)) * 0.5; }

/// The Hermitian gradient is the Hermitian part of L^-H P L^-1, where P is the lower triangle of
/// L^H G with its diagonal halved.
Tensor gradient_of_factor(const Tensor& l, const Tensor& g, CholeskyGradient form) {
  const Tensor p = lower_with_half_diagonal(matmul(l, tril(g), {.a = Transform::adjoint}));
  const Tensor half_way = trsm(l, p, {.adjoint = true});
  const Tensor whole = trsm(l, adjoint(half_way), {.adjoint = true});
  const Tensor twice = whole + adjoint(whole);
  return form == CholeskyGradient::hermitian ? twice * 0.5 : lower_with_half_diagonal(twice);
}

/// Writes NaN to the pivots of the members of `a` that are singular to working precision.
void reject_singular(const Tensor& a, const Tensor& l, const Tensor& ratios) {
  const Tensor below = tril(astype(a, wide_dtype(a.dtype())), -1);
  const auto times_lower = [&](Transform transform, const Tensor& x) {
    return matmul(below, x, {.a = transform});
  };
  const auto solve = [&](const Tensor& b) { return potrs(l, b); };
  const Tensor is_singular =
      mark_singular(ratios, {a.dtype(), astype(diagonal(a), DType::float64), times_lower, solve});
  copy(diagonal(l), where(is_singular, NAN, diagonal(l)));
}

/// potrf. Gives the factor, and the kernels' ratios.
struct CholeskyOp {
  static constexpr Role role = Role::moves;  // It reports a NaN itself, as a failed pivot.
  static constexpr std::size_t by_products = 1;
  using Results = std::array<Tensor, 2>;
  const char* name;
  CholeskyGradient form;
  OnFailure on_failure;

  Effect effect() const { return on_failure == OnFailure::raise ? Effect::checks : Effect::none; }
  Results forward(const Tensor& a) const {
    const Tensor columns = copy_of(transpose(a));
    const Tensor ratios =
        allocate(a.shape().sub(0, a.rank() - 1), real_dtype(a.dtype()), a.device());
    if (a.numel() > 0) {
      const Tensor members = as_batch(columns);
      cholesky_kernels(a.device()).potrf(members, view(ratios, members.shape().sub(0, 2)));
    }
    const Tensor l = transpose(columns);
    if (!has_safe_pivots(ratios, on_failure == OnFailure::raise)) {
      reject_singular(a, l, ratios);
      if (on_failure == OnFailure::raise) check_pivots(name, ratios);
    }
    return {l, ratios};
  }
  static void save(Node& node, const Results& results, const Tensor& /*a*/) {
    node.save(results[0]);
  }
  void vjp(Backward& tape) const {
    tape.set(0, gradient_of_factor(tape.saved(0), tape.grad(), form));
  }
  static void sparsity(Sparsity& pattern) { pattern.add_by_member(2); }
};

CholeskyOp::Results factor(const char* op, const Tensor& a, const CholeskyOptions& options,
                           OnFailure on_failure) {
  check_computable(op, "the matrix", a);
  check_square(op, a.shape());
  return apply_factorization(CholeskyOp{op, options.gradient, on_failure}, a);
}

}  // namespace

Tensor cholesky(const Tensor& a, const CholeskyOptions& options) {
  if (const Autocaster cast{"cholesky"}) return cholesky(cast(a), options);
  return factor("cholesky", a, options, OnFailure::raise)[0];
}

CholeskyAttempt<Tensor> try_cholesky(const Tensor& a, const CholeskyOptions& options) {
  if (const Autocaster cast{"cholesky"}) return try_cholesky(cast(a), options);
  return compose("try_cholesky", {}, [&] {
    const auto [l, ratios] = factor("try_cholesky", a, options, OnFailure::report);
    return CholeskyAttempt<Tensor>{l, failed_pivots(ratios)};
  });
}

Tensor logdet(const Tensor& a, const CholeskyOptions& options) {
  if (const Autocaster cast{"cholesky"}) return logdet(cast(a), options);
  return compose({"logdet", Role::moves}, {a}, [&] {
    const Tensor l = factor("logdet", a, options, OnFailure::raise)[0];
    return 2 * sum(log(real(diagonal(l))), {.axes = -1});
  });
}

Tensor triangular_solve(const Tensor& a, const Tensor& b, const TriangularSolveOptions& options) {
  if (const Autocaster cast{"solve"}) return triangular_solve(cast(a), cast(b), options);
  check_system("triangular_solve", a, b);
  return compose("triangular_solve", {a, b}, [&] {
    return solve_for_rhs("triangular_solve", a.shape(), b,
                         [&](const Tensor& rhs) { return trsm(a, rhs, options); });
  });
}

Tensor cholesky_solve(const Tensor& l, const Tensor& b) {
  if (const Autocaster cast{"solve"}) return cholesky_solve(cast(l), cast(b));
  check_system("cholesky_solve", l, b);
  return compose("cholesky_solve", {l, b}, [&] {
    return solve_for_rhs("cholesky_solve", l.shape(), b,
                         [&](const Tensor& rhs) { return potrs(l, rhs); });
  });
}

}  // namespace spool
