#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include <spool/core/function_ref.h>
#include <spool/ops/cholesky/cholesky.h>
#include <spool/ops/cholesky/plan.h>

namespace spool::detail {

/// For a function that is called many times, and factors some of the same sparse matrices each
/// time. If the i-th factorisation of a call has the plan and the values that it had in the last,
/// its results are used again. Comparing them waits for the device.
class FactorMemo {
 public:
  using Results = std::array<Tensor, 3>;

  /// One call of the function, on this thread, until the end of the scope. `memo` may be null.
  class Call {
   public:
    [[nodiscard]] explicit Call(FactorMemo* memo);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

   private:
    FactorMemo* outer_;
  };

  /// New handles to what `factor` gives for these arguments. Outside a Call, it simply runs.
  static Results recall(const CholeskyPlan& plan, CholeskyGradient form, const Tensor& values,
                        FunctionRef<Results()> factor);

 private:
  struct Entry {
    CholeskyPlan plan;
    CholeskyGradient form;
    Tensor values;
    Results results;
  };

  std::vector<Entry> entries_;
  std::size_t next_ = 0;
};

}  // namespace spool::detail
