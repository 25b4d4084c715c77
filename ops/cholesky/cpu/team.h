#pragma once

#include <spool/core/cpu/parallel.h>
#include <spool/ops/cholesky/cpu/narrow.h>
#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cpu {

/// The Team of block.h: all threads, or inside a parallel region just the caller.
template <class T>
class ThreadTeam {
 public:
  ThreadTeam();

  template <class F>
  void each(std::int64_t rows, std::int64_t columns, const F& f) const {
    if (columns == 1) {
      return parallel_for(rows, 1, [f](std::int64_t begin, std::int64_t end) {
        for (std::int64_t i = begin; i < end; ++i) f(i, 0);
      });
    }
    parallel_for(columns, rows, [f, rows](std::int64_t begin, std::int64_t end) {
      for (std::int64_t j = begin; j < end; ++j) {
        for (std::int64_t i = 0; i < rows; ++i) f(i, j);
      }
    });
  }

  template <class F>
  void each_lower(std::int64_t rows, std::int64_t columns, const F& f) const {
    // Taking columns from the two ends in turn gives every thread as many elements.
    const bool alternates = columns * (rows / 2) > work_per_thread;
    parallel_for(columns, rows / 2, [=](std::int64_t begin, std::int64_t end) {
      for (std::int64_t turn = begin; turn < end; ++turn) {
        std::int64_t j = turn;
        if (alternates) j = turn % 2 == 0 ? turn / 2 : columns - 1 - turn / 2;
#pragma GCC unroll 2
        for (std::int64_t i = j; i < rows; ++i) f(i, j);
      }
    });
  }

  void factor(Block<T> a) const;
  void trsm_left(Block<T> l, Block<T> b, bool adjoint) const;
  void trsm_right(Block<T> b, Block<T> l, bool adjoint) const;
  void subtract_gemm(Block<T> c, Block<T> a, Block<T> b, bool adjoint) const;
  void subtract_herk(Block<T> c, Block<T> a) const;
  void subtract_hemm(Block<T> c, Block<T> s, Block<T> b) const;

 private:
  void trsm_rows(Block<T> b, Block<T> l, bool adjoint) const;

  NarrowKernels<T> narrow_{};  ///< Null for a complex T.
};

}  // namespace spool::detail::cpu
