// These loops are bound by memory, and fetch what lies `ahead` of each element that they read.
#include <spool/core/cpu/simd.h>

#include <algorithm>

#include <spool/ops/cholesky/cpu/one_vector.h>
#include <spool/ops/cholesky/cpu/task.h>

#define HWY_TARGET_INCLUDE "spool/ops/cholesky/cpu/one_vector.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/ops/cholesky/cpu/constant-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;

/// How many columns are taken together.
constexpr int group = 4;
/// A vector that loads what was just stored in other pieces waits for longer than these rows take.
constexpr int few_rows = 12;

template <class T>
std::int64_t distance_ahead(Block<T> a, bool is_forward) {
  const std::int64_t distance = std::max<std::int64_t>(group * a.pitch, 4096 / sizeof(T));
  return is_forward ? distance : -distance;
}

/// y -= a x
template <int Columns, class T>
HWY_INLINE void subtract_columns(T* y, Block<T> a, const T* x, std::int64_t ahead) {
  if (a.rows <= few_rows) {
    for (int j = 0; j < Columns; ++j) __builtin_prefetch(&a(a.rows / 2 + ahead, j));
    for (std::int64_t i = 0; i < a.rows; ++i) {
      T sum = y[i];
      for (int j = 0; j < Columns; ++j) sum -= a(i, j) * x[j];
      y[i] = sum;
    }
    return;
  }
  const Full<T> d;
  hn::Vec<Full<T>> factors[Columns];
  for (int j = 0; j < Columns; ++j) factors[j] = hn::Set(d, x[j]);
  for_each_portion(d, a.rows, [&](auto at) HWY_ATTR {
    auto sum = at.load(y);
#pragma GCC unroll 4
    for (int j = 0; j < Columns; ++j) {
      __builtin_prefetch(&a(at.offset + ahead, j));
      sum = hn::NegMulAdd(at.load(&a(0, j)), factors[j], sum);
    }
    at.store(sum, y);
  });
}

/// y -= a^T x
template <int Columns, class T>
HWY_INLINE void subtract_dots(T* y, Block<T> a, const T* x, std::int64_t ahead) {
  if (a.rows <= few_rows) {
    for (int j = 0; j < Columns; ++j) __builtin_prefetch(&a(a.rows / 2 + ahead, j));
    const hn::CappedTag<T, 1> one;  // The compiler would vectorise a plain loop.
    hn::Vec<decltype(one)> sums[Columns];
    for (int j = 0; j < Columns; ++j) sums[j] = hn::Set(one, y[j]);
    for (std::int64_t i = a.rows - 1; i >= 0; --i) {
      for (int j = 0; j < Columns; ++j) {
        sums[j] = hn::NegMulAdd(hn::LoadU(one, &a(i, j)), hn::LoadU(one, x + i), sums[j]);
      }
    }
    for (int j = 0; j < Columns; ++j) y[j] = hn::GetLane(sums[j]);
    return;
  }
  const Full<T> d;
  hn::Vec<Full<T>> sums[Columns];
  for (int j = 0; j < Columns; ++j) sums[j] = hn::Zero(d);
  for_each_portion(d, a.rows, [&](auto at) HWY_ATTR {
    const auto factors = at.load(x);
#pragma GCC unroll 4
    for (int j = 0; j < Columns; ++j) {
      __builtin_prefetch(&a(at.offset + ahead, j));
      sums[j] = hn::MulAdd(at.load(&a(0, j)), factors, sums[j]);
    }
  });
#pragma GCC unroll 4
  for (int j = 0; j < Columns; ++j) y[j] -= hn::GetLane(hn::SumOfLanes(d, sums[j]));
}

template <class T>
void subtract_gemv(T* y, const T* x, Multiplicand<T> b) {
  const Block<T> a = b.stored;
  const std::int64_t ahead = distance_ahead(a, true);
  for (std::int64_t j = 0; j < a.columns; j += group) {
    with_constant<group>(a.columns - j, [&]<int Columns>() HWY_ATTR {
      const Block<T> columns = a.column_range(j, j + Columns);
      if (b.is_adjoint) return subtract_columns<Columns>(y, columns, x + j, ahead);
      subtract_dots<Columns>(y + j, columns, x, ahead);
    });
  }
}

template <int Columns, bool adjoint, class T>
HWY_INLINE void substitute(T* x, Block<T> l, std::int64_t ahead) {
  T known[Columns];
  for (int j = 0; j < Columns; ++j) known[j] = x[j];
  if (!adjoint) subtract_dots<Columns>(known, l.bottom(), x + Columns, ahead);
#pragma GCC unroll 4
  for (int step = 0; step < Columns; ++step) {
    const int j = adjoint ? step : Columns - 1 - step;
    __builtin_prefetch(&l(j + ahead, j));
    x[j] = known[j] *= 1 / l(j, j);
#pragma GCC unroll 4
    for (int i = 0; i < Columns; ++i) {
      if (adjoint ? i > j : i < j) known[i] -= known[j] * (adjoint ? l(i, j) : l(j, i));
    }
  }
  if (adjoint) subtract_columns<Columns>(x + Columns, l.bottom(), known, ahead);
}

template <class T>
void trsv(T* x, const Block<T>& panel, bool adjoint) {
  const Block<T> l = panel;
  const std::int64_t ahead = distance_ahead(l, adjoint);
  const std::int64_t last = (l.columns - 1) & -group;
  for (std::int64_t step = 0; step <= last; step += group) {
    const std::int64_t j = adjoint ? step : last - step;
    with_constant<group>(l.columns - j, [&]<int Columns>() HWY_ATTR {
      if (adjoint) return substitute<Columns, true>(x + j, l.panel(j, j + Columns), ahead);
      substitute<Columns, false>(x + j, l.panel(j, j + Columns), ahead);
    });
  }
}

/// The part of an Executor that SolveStep needs, for one thread and one right-hand side.
template <class T>
struct OneVectorExecutor {
  template <class F>
  void each(std::int64_t /*rows*/, std::int64_t columns, const F& f) const {
    for (std::int64_t j = 0; j < columns; ++j) f(0, j);
  }
  template <class F>
  void in_strips(std::int64_t count, std::int64_t /*cost*/, const F& f) const {
    f(*this, 0, count);
  }
  void trsm(Block<T> b, Block<T> l, bool adjoint) const { trsv(b.data, l, adjoint); }
};

/// SolveStep at a leaf with one column, such as a random effect, whose arithmetic is less than the
/// general step's set-up.
template <class T, bool is_backward>
HWY_INLINE void solve_leaf(const SolveStep<T, is_backward>& step, const Visit<T>& visit) {
  using element::Move;
  const Supernode& node = visit.node();
  const Block<T> l = step.factor.of(node, visit.copy);
  T* const below = visit.vectors_of(node, 1).data + 1;
  T unknown;
  const Block<T> own = packed_block(&unknown, 1, 1);
  step.b.template mover<Move::gather>(own, node, visit.copy)(0, 0);
  const std::int64_t ahead = distance_ahead(l, !is_backward);
  __builtin_prefetch(&l(ahead, 0));
  if (is_backward) subtract_dots<1>(&unknown, l.bottom(), below, ahead);
  unknown /= l(0, 0);
  step.x.template mover<Move::scatter>(own, node, visit.copy)(0, 0);
  for (std::int64_t i = 0; !is_backward && i < node.below; ++i) below[i] = -unknown * l(i + 1, 0);
}

template <class T, bool is_backward>
HWY_FLATTEN void solve(const SolveStep<T, is_backward>& given, const Visit<T>& visit,
                       const Task& task) {
  SolveStep<T, is_backward> step = given;
  step.payloads = step.b.first.rows = step.x.first.rows = 1;  // Now the compiler knows that too.
  cpu::walk_task(step, visit, task, [&](const Visit<T>& at) HWY_ATTR {
    if (at.node().width == 1 && at.node().first_child < 0) return solve_leaf(step, at);
    step(OneVectorExecutor<T>(), at);
  });
}

template <class T>
constexpr cpu::OneVectorKernels<T> all_kernels{
    .trsv = trsv<T>, .subtract_gemv = subtract_gemv<T>, .solve = {solve<T, false>, solve<T, true>}};

const cpu::AllOneVectorKernels& one_vector_kernels() {
  static constexpr cpu::AllOneVectorKernels kernels{all_kernels<float>, all_kernels<double>};
  return kernels;
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(one_vector_kernels)
#endif
