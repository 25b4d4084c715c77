#pragma once

#include <spool/core/raw.h>
#include <spool/ops/cholesky/detail/derivative_steps.h>

namespace spool::detail {

/// The sparse kernels of a back end, given `Sweeper::sweep(schedule, step)`, which calls
/// the step on every supernode of every copy.
template <class Sweeper>
struct MultifrontalKernels : CholeskyKernels {
  void factor(const Schedule& schedule, const CsrOperand& a, bool checks_symmetry,
              const Tensor& panels, const Tensor& pivots, const Tensor& ratios) const final {
    dispatch<CholeskyTypes>(panels.dtype(), [&]<class T>() {
      Sweeper::sweep(schedule, FactorStep<T>{panels_of<T>(schedule, panels),
                                             entries_of(schedule),
                                             rows_of(schedule),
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
      const Panels<T> l = panels_of<T>(schedule, panels);
      const std::int32_t* const rows = rows_of(schedule);
      const Block<T> first = packed_block(x.data<T>(), schedule.columns, x.size(1));
      if (adjoint) {
        Sweeper::sweep(schedule, SolveStep<T, true>{l, rows, first, x.strides()[0], x.size(1)});
      } else {
        Sweeper::sweep(schedule, SolveStep<T, false>{l, rows, first, x.strides()[0], x.size(1)});
      }
    });
  }

  void reverse(const Schedule& schedule, const Tensor& panels, const Tensor& seed,
               const Tensor& at_entries, const Tensor& whole) const final {
    dispatch<CholeskyTypes>(panels.dtype(), [&]<class T>() {
      Sweeper::sweep(schedule,
                     ReverseStep<T>{panels_of<T>(schedule, panels), panels_of<T>(schedule, seed),
                                    panels_of<T>(schedule, whole), entries_of(schedule),
                                    rows_of(schedule), at_entries.data<T>(), schedule.values});
    });
  }

  void tangent(const Schedule& schedule, const Tensor& panels, const Tensor& at_entries,
               const Tensor& whole, const Tensor& result) const final {
    dispatch<CholeskyTypes>(panels.dtype(), [&]<class T>() {
      Sweeper::sweep(
          schedule,
          TangentStep<T>{panels_of<T>(schedule, panels), panels_of<T>(schedule, whole),
                         data_or_null<T>(at_entries), schedule.values, entries_of(schedule),
                         rows_of(schedule), panels_of<T>(schedule, result)});
    });
  }

  void multiply(PanelProduct product, const Schedule& schedule, const Tensor& a, const Tensor& b,
                const Tensor& result) const final {
    dispatch<CholeskyTypes>(result.dtype(), [&]<class T>() {
      const Panels<T> left = panels_of<T>(schedule, a);
      const Panels<T> right = panels_of<T>(schedule, b);
      const Panels<T> out = panels_of<T>(schedule, result);
      if (product == PanelProduct::rank_2k) {
        Sweeper::sweep(schedule, Rank2kStep<T>{{left, right}, rows_of(schedule), out});
      } else {
        Sweeper::sweep(schedule, HermitianProductStep<T>{left, right, rows_of(schedule), out});
      }
    });
  }

 private:
  template <class T>
  static Panels<T> panels_of(const Schedule& schedule, const Tensor& panels) {
    return {data_or_null<T>(panels), schedule.factor_size};
  }
  static const FrontEntry* entries_of(const Schedule& schedule) {
    return static_cast<const FrontEntry*>(schedule.entries.raw_data());
  }
  static const std::int32_t* rows_of(const Schedule& schedule) {
    return schedule.rows_in_parent.data<std::int32_t>();
  }
};

}  // namespace spool::detail
