// A Hermitian matrix in panels passes only between these ops. So its gradient can be the Hermitian
// matrix that the Frobenius inner product gives, and needs no weights for the missing triangle.
#include <spool/ops/cholesky/detail/sweeps.h>

#include <array>

#include <spool/autograd/op.h>
#include <spool/core/raw.h>
#include <spool/ops/cholesky/detail/analysis/analysis.h>
#include <spool/ops/cholesky/detail/shared.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/detail/entries.h>

namespace spool::detail {
namespace {

Tensor packed_or_unset(const Tensor& x) { return x.defined() ? packed(x) : x; }

struct ProductOp {
  static constexpr const char* name = "product on a factor's pattern";
  CholeskyPlan plan;
  PanelProduct product;

  Tensor forward(const Tensor& a, const Tensor& b) const {
    Tensor result = allocate(a.shape(), a);
    if (result.numel() > 0) {
      cholesky_kernels(a.device())
          .multiply(product, analysis_of(plan).schedule, packed(a), packed(b), result);
    }
    return result;
  }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& a, const Tensor& b) {
    node.save_factors(a, b);
  }
  void vjp(Backward& tape) const {
    const Tensor& g = tape.grad();
    const ProductOp hermitian{plan, PanelProduct::hermitian};
    if (product == PanelProduct::rank_2k) {
      if (tape.needs(0)) tape.set(0, apply(hermitian, g, tape.saved(1)));
      if (tape.needs(1)) tape.set(1, apply(hermitian, g, tape.saved(0)));
    } else {
      if (tape.needs(0))
        tape.set(0, apply(ProductOp{plan, PanelProduct::rank_2k}, g, tape.saved(1)));
      if (tape.needs(1)) tape.set(1, apply(hermitian, tape.saved(0), g));
    }
  }
};

/// Gives S at A's entries and, if asked, on the whole pattern.
struct ReverseOp {
  static constexpr const char* name = "reverse sweep";
  using Results = std::array<Tensor, 2>;
  CholeskyPlan plan;
  bool gives_whole;
  bool is_inverse;

  Results forward(const Tensor& panels, const Tensor& seed) const {
    const Tensor at_entries = allocate({plan.pattern().nnz()}, panels);
    const Tensor whole = gives_whole ? allocate(panels.shape(), panels) : Tensor();
    if (at_entries.numel() > 0) {
      cholesky_kernels(panels.device())
          .reverse(analysis_of(plan).schedule, panels, packed_or_unset(seed), at_entries, whole);
    }
    return {at_entries, whole};
  }
  static void save(Node& node, const Results& results, const Tensor& panels,
                   const Tensor& /*seed*/) {
    node.save(panels, results[1]);
  }
  void vjp(Backward& tape) const;
};

ReverseOp::Results reverse(const CholeskyPlan& plan, const Tensor& panels, const Tensor& seed,
                           bool gives_whole) {
  return apply(ReverseOp{plan, gives_whole || is_recorded(panels), !seed.defined()}, panels, seed);
}

struct TangentOp {
  static constexpr const char* name = "tangent sweep";
  CholeskyPlan plan;

  Tensor forward(const Tensor& panels, const Tensor& at_entries, const Tensor& whole) const {
    Tensor x = allocate(panels.shape(), panels);
    if (x.numel() > 0) {
      cholesky_kernels(x.device())
          .tangent(analysis_of(plan).schedule, panels, packed_or_unset(at_entries),
                   packed_or_unset(whole), x);
    }
    return x;
  }
  static void save(Node& node, const Tensor& x, const Tensor& panels, const Tensor& /*at_entries*/,
                   const Tensor& /*whole*/) {
    node.save(panels, x);
  }
  void vjp(Backward& tape) const {
    const auto [at_entries, s] =
        reverse(plan, tape.saved(0), tape.grad(), tape.needs(0) || tape.needs(2));
    tape.set(1, at_entries);
    tape.set(2, s);
    if (tape.needs(0))
      tape.set(0, apply(ProductOp{plan, PanelProduct::hermitian}, s, tape.saved(1)));
  }
};

void ReverseOp::vjp(Backward& tape) const {
  const auto given = [&](std::size_t output) {
    return output < tape.output_count() && tape.has_grad(output) ? tape.grad(output) : Tensor();
  };
  const Tensor& panels = tape.saved(0);
  const Tensor x = apply(TangentOp{plan}, panels, given(0), given(1));
  tape.set(1, x);
  if (!tape.needs(0)) return;
  tape.set(0, apply(ProductOp{plan, PanelProduct::hermitian}, tape.saved(1), x));
  if (!is_inverse) return;
  // The seed of the inverse, 2 / diagonal(L), depends on the panels too.
  const CholeskyAnalysis& analysis = analysis_of(plan);
  const Schedule& schedule = analysis.schedule;
  const Tensor starts = arange(schedule.copies, {.device = x.device()}) * schedule.factor_size;
  const Tensor places = flatten(unsqueeze(starts, 1) + analysis.pivot_places);
  const Tensor pivots = pick(panels, places);
  const Tensor of_pivots = -2 * pick(x, places) / pivots / pivots;
  if (grad_enabled()) return tape.set(0, place(of_pivots, places, x.numel()));
  tape.set(0, RowSparse{places, of_pivots, x.shape()});
}

}  // namespace

Tensor reverse_sweep(const CholeskyPlan& plan, const Tensor& panels, const Tensor& seed) {
  return reverse(plan, panels, seed, false)[0];
}

Tensor tangent_sweep(const CholeskyPlan& plan, const Tensor& panels, const Tensor& at_entries) {
  return apply(TangentOp{plan}, panels, at_entries, Tensor());
}

}  // namespace spool::detail
