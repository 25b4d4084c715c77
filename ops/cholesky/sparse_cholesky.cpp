// A factor is kept as the supernodes' dense panels, with the columns in the schedule's order. L and
// the half solves are functions of the panels, and share one reverse sweep back to A. The
// log-determinant and the whole solve have cheaper gradients, which go straight there.
#include <spool/ops/cholesky/sparse_cholesky.h>

#include <algorithm>
#include <cmath>

#include <spool/autograd/convert.h>
#include <spool/autograd/record.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/ops/cholesky/detail/analysis/analysis.h>
#include <spool/ops/cholesky/detail/analysis/factor_pattern.h>
#include <spool/ops/cholesky/detail/shared.h>
#include <spool/ops/cholesky/detail/singularity.h>
#include <spool/ops/cholesky/detail/symmetry.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/detail/entries.h>
#include <spool/ops/sparse/sparse.h>

namespace spool {

struct detail::Factorization {
  CholeskyPlan plan;
  CholeskyGradient form;
  Tensor values;  ///< A's, as a way onto the tape. Unset if the factorisation was not recorded.
  Tensor panels;
  Tensor pivots;  ///< [N] or [B, N]
};

namespace {

using namespace detail;

// Gradients for A.

/// What CholeskyKernels::reverse gives.
Tensor sweep_back(const CholeskyPlan& plan, const Tensor& panels, const Tensor& seed = {}) {
  Tensor result = allocate({plan.pattern().nnz()}, panels);
  if (result.numel() > 0) {
    cholesky_kernels(panels.device()).reverse(analysis_of(plan).schedule, panels, seed, result);
  }
  return result;
}

/// The gradient for the stored values, from that for the whole Hermitian matrix at their places.
Tensor for_stored_values(const CholeskyPlan& plan, CholeskyGradient form, const Tensor& hermitian) {
  const CholeskyAnalysis& analysis = analysis_of(plan);
  const Tensor& shares =
      form == CholeskyGradient::lower ? analysis.lower_shares : analysis.hermitian_shares;
  if (!shares.defined()) return hermitian;
  return flatten(reshape(hermitian, {analysis.schedule.copies, shares.numel()}) * shares);
}

Tensor outer_product(const CsrPattern& pattern, const Tensor& u, const Tensor& v) {
  return sampled_matmul(pattern, u, v, {.b = Transform::adjoint}).values();
}

// Solving.

/// [N, K] or [B, N, K] as the kernels' [copies, K, columns]. `sources` has the row for each column.
Tensor to_columns(const Schedule& schedule, const Tensor& b, const Tensor& sources) {
  const std::int64_t k = b.size(-1);
  const Tensor flipped = transpose(reshape(b, {schedule.copies, schedule.columns, k}));
  return reshape(pick(flatten(flipped), sources, schedule.copies * k), flipped.shape());
}

Tensor from_columns(const Tensor& x, const Tensor& targets, const Shape& shape) {
  const Tensor placed = place(flatten(x), targets, x.size(2), x.size(0) * x.size(1));
  return contiguous(reshape(transpose(reshape(placed, x.shape())), shape));
}

enum class System : std::uint8_t { l, l_adjoint, both };

Tensor compute_solve(const CholeskyPlan& plan, const Tensor& panels, const Tensor& b,
                     System system) {
  if (b.numel() == 0) return allocate(b.shape(), b);
  const NoGrad unrecorded;
  const CholeskyAnalysis& analysis = analysis_of(plan);
  const Schedule& schedule = analysis.schedule;
  const CholeskyKernels& kernels = cholesky_kernels(b.device());
  const Tensor x =
      to_columns(schedule, b, system == System::l_adjoint ? analysis.positions : analysis.rows);
  for (std::int64_t first = 0; first < x.size(1); first += most_right_hand_sides) {
    const Tensor some =
        narrow_view(x, 1, first, std::min(most_right_hand_sides, x.size(1) - first));
    if (system != System::l_adjoint) kernels.solve(schedule, panels, some, false);
    if (system != System::l) kernels.solve(schedule, panels, some, true);
  }
  return from_columns(x, system == System::l ? analysis.positions : analysis.rows, b.shape());
}

Tensor solve_whole(const CholeskyPlan& plan, CholeskyGradient form, const Tensor& values,
                   const Tensor& panels, const Tensor& b) {
  Tensor x = compute_solve(plan, panels, b, System::both);
  if (is_recorded(values, b)) {
    record("solve", {values, b}, x, [plan, form](Backward& tape) {
      const Tensor of_b = solve_whole(plan, form, tape.saved(0), tape.saved(1), tape.grad());
      tape.set(1, of_b);
      if (!tape.needs(0)) return;
      const Tensor solution = tape.saved(2);
      const Tensor scaled = of_b * -0.5;
      const Tensor hermitian = outer_product(plan.pattern(), scaled, solution) +
                               outer_product(plan.pattern(), solution, scaled);
      tape.set(0, for_stored_values(plan, form, hermitian));
    }).save(values, alias(panels), values.defined() ? x : Tensor());
  }
  return x;
}

Tensor solve_half(const CholeskyPlan& plan, const Tensor& panels, const Tensor& b, bool adjoint) {
  Tensor x = compute_solve(plan, panels, b, adjoint ? System::l_adjoint : System::l);
  if (is_recorded(panels, b)) {
    record(adjoint ? "solve_l_adjoint" : "solve_l", {panels, b}, x,
           [plan, adjoint](Backward& tape) {
             const Tensor of_b = solve_half(plan, tape.saved(0), tape.grad(), !adjoint);
             tape.set(1, of_b);
             if (!tape.needs(0)) return;
             // The gradient for L is -P u adjoint(v), where u is the one that is in A's order.
             const Tensor u = adjoint ? tape.saved(1) : of_b;
             const Tensor v = adjoint ? of_b : tape.saved(1);
             const CholeskyAnalysis& analysis = analysis_of(plan);
             const Schedule& schedule = analysis.schedule;
             const Tensor permuted = from_columns(to_columns(schedule, u, analysis.rows),
                                                  analysis.positions, u.shape());
             const FactorPattern l = factor_pattern(plan);
             tape.set(0, place(outer_product(l.pattern, -permuted, v), l.places,
                               schedule.factor_size, schedule.copies));
           })
        .save(panels, panels.requires_grad() ? x : Tensor());
  }
  return x;
}

Tensor checked_solve(const char* op, const SparseCholesky& f, const Tensor& b, System system) {
  const OpScope scope(op);
  const Factorization& state = state_of(op, f);
  const Shape& shape = state.plan.pattern().shape();
  check_same_type(op, "the right-hand side", b, "the factor", state.panels);
  Tensor x = solve_for_sides(op, shape, b, [&](const Tensor& sides) {
    if (batch_of(sides.shape()) != batch_of(shape)) {
      fail("{}: the factor has shape {} and the right-hand side {}, whose batches must be equal",
           op, shape, b.shape());
    }
    return system == System::both
               ? solve_whole(state.plan, state.form, state.values, state.panels, sides)
               : solve_half(state.plan, state.panels, sides, system == System::l_adjoint);
  });
  scope.check(x, state.pivots, b);
  return x;
}

// Factorising.

Tensor rows_of_pivots(const CholeskyPlan& plan) {
  const CsrPattern& pattern = plan.pattern();
  const Tensor& rows = analysis_of(plan).rows;
  if (pattern.rank() == 2 || pattern.is_repeated()) return rows;
  return view(rows, pattern.shape().sub(0, 2));
}

/// Fails the members that are singular, though their values gave a factor.
void reject_singular(const Factorization& f, const Tensor& values, const Tensor& ratios) {
  const CholeskyAnalysis& analysis = analysis_of(f.plan);
  const Schedule& schedule = analysis.schedule;
  // A diagonal matrix has no shares, and its pivots tell all.
  const Tensor& shares = analysis.lower_shares;
  if (!shares.defined()) return;

  const NoGrad unrecorded;
  const Tensor wide =
      reshape(astype(values, wide_dtype(values.dtype())), {schedule.copies, schedule.values});
  const auto entries_with = [&](int share) {
    return CsrMatrix(f.plan.pattern(), flatten(where(shares == share, wide, 0)));
  };
  const Tensor diagonal = real(sum(entries_with(1), {.axes = -1}));
  const CsrMatrix below = entries_with(2);
  const auto times_off_diagonal = [&](const Tensor& x) {
    return matmul(below, x) + matmul(below, x, {.a = Transform::adjoint});
  };
  const auto solve = [&](const Tensor& b) {
    return compute_solve(f.plan, f.panels, b, System::both);
  };
  const Tensor is_singular =
      mark_singular(ratios, {values.dtype(), diagonal, times_off_diagonal, solve});
  copy(f.pivots, where(is_singular, NAN, f.pivots));
  sparse_kernels(values.device())
      .put(view(f.panels, {schedule.copies, schedule.factor_size}),
           view(packed(f.pivots, values.dtype()), {schedule.copies, schedule.columns}),
           analysis.pivot_places);
}

struct Factored {
  SparseCholesky factor;
  Tensor ratios;
};

Factored factor(const char* op, const CsrMatrix& a, const CholeskyPlan& plan, CholeskyGradient form,
                OnFailure on_failure) {
  check_computable(op, "the matrix", a);
  if (!plan.defined()) fail("{}: the plan is unset", op);
  if (plan.pattern().device() != a.device()) {
    fail("{}: the matrix is on {}, but the plan is for {}; analyse the matrix's own pattern", op,
         a.device(), plan.pattern().device());
  }
  if (plan.pattern() != a.pattern()) {
    fail(
        "{}: the plan is for another pattern: it has shape {} and {} entries, and the matrix {} "
        "and {}; analyse the matrix's own, or move it to the plan's with with_pattern",
        op, plan.pattern().shape(), plan.pattern().nnz(), a.shape(), a.nnz());
  }

  const Schedule& schedule = analysis_of(plan).schedule;
  const Tensor& values = a.values();
  const Tensor panels = allocate({schedule.copies * schedule.factor_size}, values);
  const Tensor pivots = allocate(a.shape().sub(0, a.rank() - 1), real_dtype(a.dtype()), a.device());
  const Tensor ratios = allocate(pivots.shape(), pivots);
  const bool checks_symmetry = form == CholeskyGradient::hermitian;
  if (pivots.numel() > 0) {
    const SparseInput input{{view_of(plan.pattern()), packed(values)}, checks_symmetry};
    cholesky_kernels(a.device()).factor(schedule, input, panels, pivots, ratios);
  }
  Factorization state{plan, form, Tensor(), panels, pivots};
  if (!has_sound_pivots(ratios, on_failure == OnFailure::raise)) {
    reject_singular(state, values, ratios);
    if (on_failure == OnFailure::raise && !isfinite(sum(ratios)).item<bool>()) {
      if (checks_symmetry) check_symmetry(op, plan.pattern(), schedule, values);
      check_pivots(op, ratios, rows_of_pivots(plan));
    }
  }
  if (is_recorded(values)) {
    state.values = values;
    record("the factor of a sparse cholesky", {values}, panels,
           [plan, form](Backward& tape) {
             const Tensor hermitian = sweep_back(plan, tape.saved(0), packed(tape.grad()));
             tape.set(0, for_stored_values(plan, form, hermitian));
           })
        .save(panels)
        .once_differentiable();
  }
  return {SparseCholesky(std::make_shared<Factorization>(std::move(state))), ratios};
}

CholeskyPlan automatic_plan(const char* op, const CsrMatrix& a) {
  check_computable(op, "the matrix", a);
  return remembered_plan(op, a.pattern());
}

}  // namespace

SparseCholesky::SparseCholesky(std::shared_ptr<const Factorization> state)
    : state_(std::move(state)) {}

const Factorization& detail::state_of(const char* op, const SparseCholesky& f) {
  if (!f.defined()) fail("{}: the factor is unset", op);
  return *f.state_;
}

const CholeskyPlan& SparseCholesky::plan() const { return state_of("SparseCholesky", *this).plan; }

CsrMatrix SparseCholesky::l() const {
  const OpScope scope("SparseCholesky::l");
  const FactorPattern exact = factor_pattern(plan());
  return CsrMatrix(exact.pattern, pick(state_->panels, exact.places, copies_of(exact.pattern)));
}

SparseCholesky cholesky(const CsrMatrix& a, const CholeskyPlan& plan,
                        const CholeskyOptions& options) {
  const OpScope scope("cholesky");
  return factor("cholesky", a, plan, options.gradient, OnFailure::raise).factor;
}

SparseCholesky cholesky(const CsrMatrix& a, const CholeskyOptions& options) {
  return cholesky(a, automatic_plan("cholesky", a), options);
}

CholeskyAttempt<SparseCholesky> try_cholesky(const CsrMatrix& a, const CholeskyPlan& plan,
                                             const CholeskyOptions& options) {
  const OpScope scope("try_cholesky");
  const Factored result = factor("try_cholesky", a, plan, options.gradient, OnFailure::report);
  return {result.factor, failed_pivots(result.ratios, rows_of_pivots(plan))};
}

CholeskyAttempt<SparseCholesky> try_cholesky(const CsrMatrix& a, const CholeskyOptions& options) {
  return try_cholesky(a, automatic_plan("try_cholesky", a), options);
}

Tensor solve(const SparseCholesky& f, const Tensor& b) {
  return checked_solve("solve", f, b, System::both);
}

Tensor solve_l(const SparseCholesky& f, const Tensor& b) {
  return checked_solve("solve_l", f, b, System::l);
}

Tensor solve_l_adjoint(const SparseCholesky& f, const Tensor& z) {
  return checked_solve("solve_l_adjoint", f, z, System::l_adjoint);
}

Tensor logdet(const SparseCholesky& f) {
  const OpScope scope("logdet");
  const Factorization& state = state_of("logdet", f);
  Tensor y = 2 * sum(log(state.pivots), {.axes = -1});
  if (is_recorded(state.values)) {
    record("the logdet of a sparse cholesky", {state.values}, y,
           [plan = state.plan, form = state.form](Backward& tape) {
             const CsrMatrix inverse(plan.pattern(), sweep_back(plan, tape.saved(0)));
             const Tensor& g = tape.grad();
             const CsrMatrix scaled = inverse * (g.rank() == 0 ? g : reshape(g, {g.numel(), 1, 1}));
             tape.set(0, for_stored_values(plan, form, scaled.values()));
           })
        .save(alias(state.panels))
        .once_differentiable();
  }
  scope.check(y, state.pivots);
  return y;
}

CsrMatrix selected_inverse(const SparseCholesky& f) {
  const OpScope scope("selected_inverse");
  const Factorization& state = state_of("selected_inverse", f);
  const Tensor inverse = sweep_back(state.plan, state.panels);
  if (is_recorded(state.values)) {
    record("selected_inverse", {state.values}, inverse, [](Backward& /*tape*/) {
      fail<Error>("backward: selected_inverse has no derivative; detach it, or use solve");
    });
  }
  scope.check(inverse, state.pivots);
  return CsrMatrix(state.plan.pattern(), inverse);
}

}  // namespace spool
