// The multifrontal algorithms, written once for every Executor of block.h. A step is the work at
// one supernode; a back end supplies the executors, and runs the steps in the schedule's order.
//
// Each front gathers from its children in a fixed order, so results do not depend on timing.
#pragma once

#include <cmath>
#include <limits>

#include <spool/ops/cholesky/detail/block.h>
#include <spool/ops/cholesky/detail/kernels.h>
#include <spool/ops/cholesky/detail/symmetry.h>

namespace spool::detail {

/// The supernode that a step works on, in one of the schedule's copies.
template <class T>
struct Visit {
  const Supernode* nodes;  ///< In the memory of whichever processor calls the step.
  std::int32_t index;
  std::int64_t copy;
  T* shared;  ///< The two workspaces.
  T* own;

  SPOOL_HOST_DEVICE Block<T> update_of(const Supernode& node) const {
    return packed_block((node.leaves_task ? shared : own) + node.slot[matrices], node.below,
                        node.below);
  }
  SPOOL_HOST_DEVICE Block<T> vectors_of(const Supernode& node, std::int64_t count) const {
    return packed_block((node.leaves_task ? shared : own) + node.slot[vectors] * count, node.below,
                        count);
  }
};

/// One value for each element of every panel, for all copies.
template <class T>
struct Panels {
  T* data;
  std::int64_t size;

  SPOOL_HOST_DEVICE Block<T> of(const Supernode& node, std::int64_t copy) const {
    return packed_block(data + copy * size + node.panel, node.width + node.below, node.width);
  }
};

/// The lower triangle of a front.
template <class T>
struct Front {
  Block<T> panel;
  Block<T> update;

  /// The element for (i, j) of a child's update, whose `rows` are given in this front.
  SPOOL_HOST_DEVICE T& of_child(const std::int32_t* rows, std::int64_t i, std::int64_t j) const {
    const std::int64_t width = panel.columns;
    return rows[j] < width ? panel(rows[i], rows[j]) : update(rows[i] - width, rows[j] - width);
  }
};

/// The right-hand sides on the rows of a front.
template <class T>
struct FrontVectors {
  Block<T> top;
  Block<T> bottom;

  SPOOL_HOST_DEVICE T& of_child(const std::int32_t* rows, std::int64_t i, std::int64_t j) const {
    return rows[i] < top.rows ? top(rows[i], j) : bottom(rows[i] - top.rows, j);
  }
};

// What the steps do to single elements. They are structs since a GPU takes them as arguments.
namespace element {

template <class T>
struct Clear {
  Block<T> a;
  SPOOL_HOST_DEVICE void operator()(std::int64_t i, std::int64_t j) const { a(i, j) = T(0); }
};

template <class T>
struct SaveDiagonal {
  Block<T> a;
  RealOf<T>* diagonal;
  SPOOL_HOST_DEVICE void operator()(std::int64_t i, std::int64_t /*j*/) const {
    diagonal[i] = real_part(a(i, i));
    a(i, i) = T(diagonal[i]);
  }
};

/// A library's potrf accepts NaN, and a pivot that is all rounding error, such as the second of
/// [[2, -2], [-2, 2]]. With each_lower, this also clears the upper triangle.
template <class T>
struct CheckPivots {
  using Real = RealOf<T>;
  static constexpr Real least_ratio = 4 * std::numeric_limits<Real>::epsilon();
  static constexpr Real largest = std::numeric_limits<Real>::max();

  Block<T> l;
  Real* ratios;  ///< They start as SaveDiagonal left them.
  Real* pivots;  ///< May be null.
  SPOOL_HOST_DEVICE void operator()(std::int64_t i, std::int64_t j) const {
    if (i != j) {
      l(j, i) = T(0);
      return;
    }
    const Real pivot = real_part(l(i, i));
    const Real ratio = pivot * pivot / ratios[i];
    const bool holds = pivot > 0 && pivot <= largest && ratio > least_ratio;
    const Real checked = holds ? pivot : Real(NAN);
    ratios[i] = holds ? ratio : Real(NAN);
    l(i, i) = T(checked);
    if (pivots != nullptr) pivots[i] = checked;
  }
};

template <class T>
struct ReadEntry {
  Block<T> panel;
  const FrontEntry* entries;
  SymmetryCheck<T> a;
  bool checks_symmetry;
  SPOOL_HOST_DEVICE void operator()(std::int64_t e, std::int64_t /*j*/) const {
    const FrontEntry& entry = entries[e];
    const T value = !checks_symmetry || a.passes(entry) ? a.values[entry.source] : T(NAN);
    if (entry.row >= entry.column) {
      panel(entry.row, entry.column) = value;
    } else {
      panel(entry.column, entry.row) = conjugate(value);
    }
  }
};

template <class T>
struct WriteEntry {
  Block<T> panel;
  const FrontEntry* entries;
  T* values;
  SPOOL_HOST_DEVICE void operator()(std::int64_t e, std::int64_t /*j*/) const {
    const FrontEntry entry = entries[e];
    const T value = entry.row >= entry.column ? panel(entry.row, entry.column)
                                              : conjugate(panel(entry.column, entry.row));
    values[entry.source] = entry.row == entry.column ? T(real_part(value)) : value;
    if (entry.mirror >= 0) values[entry.mirror] = conjugate(value);
  }
};

/// Adds a child's block into its parent's Front or FrontVectors. In reverse, reads it from there.
template <class T, class Parent, bool is_reverse>
struct ExtendAdd {
  Parent parent;
  Block<T> child;
  const std::int32_t* rows;
  SPOOL_HOST_DEVICE void operator()(std::int64_t i, std::int64_t j) const {
    if constexpr (is_reverse) {
      child(i, j) = parent.of_child(rows, i, j);
    } else {
      parent.of_child(rows, i, j) += child(i, j);
    }
  }
};

/// Half of the gradient for a panel: of `seed`, or else of 2 sum(log(diagonal(L))).
template <class T>
struct HalfSeed {
  Block<T> half;
  Block<T> l;
  const T* seed;
  SPOOL_HOST_DEVICE void operator()(std::int64_t i, std::int64_t j) const {
    if (seed != nullptr) {
      half(i, j) = seed[i + j * l.pitch] * T(0.5);
    } else {
      half(i, j) = i == j ? T(1 / real_part(l(i, i))) : T(0);
    }
  }
};

template <class T>
struct NegateAdjoint {
  Block<T> to;
  Block<T> from;
  SPOOL_HOST_DEVICE void operator()(std::int64_t i, std::int64_t j) const {
    to(i, j) = -conjugate(from(j, i));
  }
};

}  // namespace element

/// A whole dense factorisation.
SPOOL_FOR_ANY_EXECUTOR
template <class Executor, class T>
SPOOL_HOST_DEVICE void checked_potrf(const Executor& executor, Block<T> a, RealOf<T>* ratios) {
  executor.each(a.rows, 1, element::SaveDiagonal<T>{a, ratios});
  executor.potrf(a);
  executor.each_lower(a.rows, a.rows, element::CheckPivots<T>{a, ratios, nullptr});
}

/// From the leaves up: assembles a front, and eliminates its first columns.
template <class T>
struct FactorStep {
  using Element = T;
  static constexpr Payload payload = matrices;
  static constexpr std::int64_t payloads = 1;
  static constexpr bool descends = false;

  Panels<T> factor;
  const FrontEntry* entries;
  const std::int32_t* rows_in_parent;
  SymmetryCheck<T> a;  ///< With the values of the first copy.
  bool checks_symmetry;
  RealOf<T>* pivots;
  RealOf<T>* ratios;
  std::int64_t pivots_per_copy;

  SPOOL_FOR_ANY_EXECUTOR
  template <class Executor>
  SPOOL_HOST_DEVICE void operator()(const Executor& executor, const Visit<T>& visit) const {
    const Supernode node = visit.nodes[visit.index];
    const Front<T> front{factor.of(node, visit.copy), visit.update_of(node)};
    const Block<T> top = front.panel.row_range(0, node.width);
    const Block<T> bottom = front.panel.row_range(node.width, front.panel.rows);
    const std::int64_t first_pivot = visit.copy * pivots_per_copy + node.first_column;
    SymmetryCheck<T> own_copy = a;
    own_copy.values += visit.copy * a.pattern.entries;

    executor.each(front.panel.rows * node.width, 1, element::Clear<T>{front.panel});
    executor.each_lower(node.below, node.below, element::Clear<T>{front.update});
    executor.each(
        node.entries, 1,
        element::ReadEntry<T>{front.panel, entries + node.first_entry, own_copy, checks_symmetry});
    executor.each(node.width, 1, element::SaveDiagonal<T>{top, ratios + first_pivot});
    for (std::int32_t c = node.first_child; c >= 0; c = visit.nodes[c].next_sibling) {
      const Supernode& child = visit.nodes[c];
      executor.each_lower(child.below, child.below,
                          element::ExtendAdd<T, Front<T>, false>{front, visit.update_of(child),
                                                                 rows_in_parent + child.first_row});
    }
    executor.potrf(top);
    executor.each_lower(node.width, node.width,
                        element::CheckPivots<T>{top, ratios + first_pivot, pivots + first_pivot});
    executor.trsm_right(bottom, top, true);
    executor.subtract_herk(front.update, bottom);
  }
};

/// Solves with L from the leaves up, or with its adjoint from the roots down.
template <class T, bool adjoint>
struct SolveStep {
  using Element = T;
  static constexpr Payload payload = vectors;
  static constexpr bool descends = adjoint;

  Panels<T> factor;
  const std::int32_t* rows_in_parent;
  Block<T> x;
  std::int64_t x_per_copy;
  std::int64_t payloads;  ///< The columns of x.

  SPOOL_FOR_ANY_EXECUTOR
  template <class Executor>
  SPOOL_HOST_DEVICE void operator()(const Executor& executor, const Visit<T>& visit) const {
    const Supernode node = visit.nodes[visit.index];
    const Block<T> panel = factor.of(node, visit.copy);
    const Block<T> top = panel.row_range(0, node.width);
    const Block<T> bottom = panel.row_range(node.width, panel.rows);
    FrontVectors<T> front{x.row_range(node.first_column, node.first_column + node.width),
                          visit.vectors_of(node, payloads)};
    front.top.data += visit.copy * x_per_copy;

    if constexpr (adjoint) {
      executor.subtract_gemm(front.top, bottom, front.bottom, true);
      executor.trsm_left(top, front.top, true);
    } else {
      executor.each(node.below * payloads, 1, element::Clear<T>{front.bottom});
    }
    for (std::int32_t c = node.first_child; c >= 0; c = visit.nodes[c].next_sibling) {
      const Supernode& child = visit.nodes[c];
      executor.each(
          child.below, payloads,
          element::ExtendAdd<T, FrontVectors<T>, adjoint>{front, visit.vectors_of(child, payloads),
                                                          rows_in_parent + child.first_row});
    }
    if constexpr (!adjoint) {
      executor.trsm_left(top, front.top, false);
      executor.subtract_gemm(front.bottom, bottom, front.top, false);
    }
  }
};

/// From the roots down: turns the gradients for a front's panel of L and for its update into S,
/// the Hermitian gradient for the front. With G for half of the panel's gradient,
///
///   S21 = (G21 - S22 L21) L11^-1
///   S11 = L11^-H M L11^-1,  where M is Hermitian and equals L11^H (G11 - S21^H L21) below.
///
/// For log det A these are Takahashi's equations, and S is the inverse. A panel of S is needed only
/// until the children have taken their parts of it, so S is never stored whole.
template <class T>
struct ReverseStep {
  using Element = T;
  static constexpr Payload payload = matrices;
  static constexpr std::int64_t payloads = 1;
  static constexpr bool descends = true;

  Panels<T> factor;
  Panels<T> seed;  ///< Null for log det A.
  const FrontEntry* entries;
  const std::int32_t* rows_in_parent;
  T* result;
  std::int64_t result_per_copy;

  SPOOL_FOR_ANY_EXECUTOR
  template <class Executor>
  SPOOL_HOST_DEVICE void operator()(const Executor& executor, const Visit<T>& visit) const {
    const Supernode node = visit.nodes[visit.index];
    const Block<T> l = factor.of(node, visit.copy);
    const Block<T> s = packed_block(visit.own + node.scratch, l.rows, l.columns);
    const Front<T> front{s, visit.update_of(node)};

    const T* const own_seed = seed.data == nullptr ? nullptr : seed.of(node, visit.copy).data;
    executor.each(s.rows, s.columns, element::HalfSeed<T>{s, l, own_seed});
    reverse_below(executor, l, s, front.update);
    // The diagonal block is a dense factorisation, which is undone as a chain of narrow fronts.
    for (std::int64_t end = node.width; end > 0; end -= strip_width) {
      const std::int64_t begin = end > strip_width ? end - strip_width : 0;
      reverse_below(executor, l.square(begin, node.width).column_range(0, end - begin),
                    s.square(begin, node.width).column_range(0, end - begin),
                    s.square(end, node.width));
      reverse_diagonal(executor, l.square(begin, end), s.square(begin, end),
                       s.data + s.rows * s.columns);
    }

    executor.each(node.entries, 1,
                  element::WriteEntry<T>{s, entries + node.first_entry,
                                         result + visit.copy * result_per_copy});
    for (std::int32_t c = node.first_child; c >= 0; c = visit.nodes[c].next_sibling) {
      const Supernode& child = visit.nodes[c];
      executor.each_lower(child.below, child.below,
                          element::ExtendAdd<T, Front<T>, true>{front, visit.update_of(child),
                                                                rows_in_parent + child.first_row});
    }
  }

  /// Turns the panel `g` from G11 over G21 into G11 - S21^H L21 over S21.
  SPOOL_FOR_ANY_EXECUTOR
  template <class Executor>
  SPOOL_HOST_DEVICE static void reverse_below(const Executor& executor, Block<T> l, Block<T> g,
                                              Block<T> s22) {
    if (s22.empty()) return;
    const Block<T> l21 = l.row_range(l.columns, l.rows);
    const Block<T> g21 = g.row_range(l.columns, l.rows);
    executor.subtract_hemm(g21, s22, l21);
    executor.trsm_right(g21, l.row_range(0, l.columns), false);
    executor.subtract_gemm(g.row_range(0, l.columns), g21, l21, true);
  }

  SPOOL_FOR_ANY_EXECUTOR
  template <class Executor>
  SPOOL_HOST_DEVICE static void reverse_diagonal(const Executor& executor, Block<T> l, Block<T> g,
                                                 T* scratch) {
    const std::int64_t n = l.rows;
    const Block<T> minus_m = packed_block(scratch, n, n);
    executor.each(n * n, 1, element::Clear<T>{minus_m});
    executor.subtract_gemm(minus_m, l, g, true);
    executor.each_lower(n, n, Mirror<T>{minus_m});
    executor.trsm_right(minus_m, l, false);
    executor.each(n, n, element::NegateAdjoint<T>{g, minus_m});
    executor.trsm_right(g, l, false);
  }
};

/// The sparse kernels of a back end, given `Sweeper::sweep(schedule, step)`, which calls
/// the step on every supernode of every copy.
template <class Sweeper>
struct MultifrontalKernels : CholeskyKernels {
  void factor(const Schedule& schedule, const CsrOperand& a, bool checks_symmetry,
              const Tensor& panels, const Tensor& pivots, const Tensor& ratios) const final {
    dispatch<CholeskyTypes>(panels.dtype(), [&]<class T>() {
      Sweeper::sweep(schedule, FactorStep<T>{{panels.data<T>(), schedule.factor_size},
                                             entries_of(schedule),
                                             schedule.rows_in_parent.data<std::int32_t>(),
                                             {a.pattern, a.values.data<T>()},
                                             checks_symmetry,
                                             pivots.data<RealOf<T>>(),
                                             ratios.data<RealOf<T>>(),
                                             schedule.columns});
    });
  }

  void solve(const Schedule& schedule, const Tensor& panels, const Tensor& x,
             bool adjoint) const final {
    dispatch<CholeskyTypes>(panels.dtype(), [&]<class T>() {
      const Panels<T> l{panels.data<T>(), schedule.factor_size};
      const std::int32_t* const rows = schedule.rows_in_parent.data<std::int32_t>();
      const Block<T> first = packed_block(x.data<T>(), schedule.columns, x.size(1));
      if (adjoint) {
        Sweeper::sweep(schedule, SolveStep<T, true>{l, rows, first, x.strides()[0], x.size(1)});
      } else {
        Sweeper::sweep(schedule, SolveStep<T, false>{l, rows, first, x.strides()[0], x.size(1)});
      }
    });
  }

  void reverse(const Schedule& schedule, const Tensor& panels, const Tensor& seed,
               const Tensor& result) const final {
    dispatch<CholeskyTypes>(panels.dtype(), [&]<class T>() {
      T* const seeds = seed.defined() ? seed.data<T>() : nullptr;
      Sweeper::sweep(schedule, ReverseStep<T>{{panels.data<T>(), schedule.factor_size},
                                              {seeds, schedule.factor_size},
                                              entries_of(schedule),
                                              schedule.rows_in_parent.data<std::int32_t>(),
                                              result.data<T>(),
                                              schedule.values});
    });
  }

 private:
  static const FrontEntry* entries_of(const Schedule& schedule) {
    return static_cast<const FrontEntry*>(schedule.entries.raw_data());
  }
};

}  // namespace spool::detail
