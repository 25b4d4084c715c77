// The multifrontal algorithms, written once for every Executor of block.h. A step is the work at
// one supernode; a back end supplies the executors, and runs the steps in the schedule's order.
//
// derivative_steps.h has the steps for derivatives.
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

}  // namespace element

/// Adds the updates of a supernode's children into its front. In reverse, hands them their parts.
SPOOL_FOR_ANY_EXECUTOR
template <bool is_reverse, class Executor, class T>
SPOOL_HOST_DEVICE void extend_add(const Executor& executor, const Visit<T>& visit, Front<T> front,
                                  const std::int32_t* rows_in_parent) {
  const Supernode* const nodes = visit.nodes;
  for (std::int32_t c = nodes[visit.index].first_child; c >= 0; c = nodes[c].next_sibling) {
    const Supernode& child = nodes[c];
    executor.each_lower(child.below, child.below,
                        element::ExtendAdd<T, Front<T>, is_reverse>{
                            front, visit.update_of(child), rows_in_parent + child.first_row});
  }
}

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
    extend_add<false>(executor, visit, front, rows_in_parent);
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

}  // namespace spool::detail
