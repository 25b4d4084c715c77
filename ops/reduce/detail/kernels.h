#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/layout.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// The reductions that a back end provides. The others are built from these.
enum class Fold : std::uint8_t { sum, squares, prod, max, min, argmax, argmin };

constexpr bool finds_position(Fold fold) { return fold == Fold::argmax || fold == Fold::argmin; }
constexpr bool compares(Fold fold) { return fold >= Fold::max; }

/// A strided input seen as [outer, size, inner], to be reduced to a contiguous [outer, inner].
struct Slab {
  std::int64_t outer = 1;
  std::int64_t size = 1;
  std::int64_t inner = 1;
  std::int64_t outer_stride = 0;
  std::int64_t size_stride = 1;
  std::int64_t inner_stride = 0;
};

struct FoldTask {
  Fold fold;
  /// Floating results of `sum` and `squares` are divided by this before they are rounded.
  double divisor = 1;
  /// `squares` sums (x - center)^2. These are float64 and laid out like the result; unset means 0.
  Tensor centers = Tensor();
};

/// For each slice, y = shift + log1p(excess). The term of the maximum is 1, and leaving it out of
/// the excess keeps the digits of the small terms.
struct LogSumExpResults {
  Tensor y;
  Tensor shift;   ///< The maximum, or the finite number nearest to it.
  Tensor excess;  ///< sum(exp(x - shift)) - 1
};

/// No tensor is empty.
struct ReduceKernels {
  virtual ~ReduceKernels() = default;

  /// `x` has a dtype that dispatch_reducer knows. `out` has x's dtype or the widest of its kind,
  /// and is int64 for positions.
  virtual void reduce(const FoldTask& task, const Tensor& out, const Tensor& x,
                      const Slab& slab) const = 0;
  /// Both are contiguous and of one dtype: float32, float64 or int64.
  virtual void cumsum(const Tensor& out, const Tensor& x, const AxisSplit& split, bool exclusive,
                      bool reverse) const = 0;
  /// All are contiguous and of one dtype: float32 or float64.
  virtual void log_sum_exp(const LogSumExpResults& out, const Tensor& x,
                           const AxisSplit& split) const = 0;
};

}  // namespace spool::detail
