#include <spool/ops/cholesky/detail/singularity.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include <spool/autograd/convert.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool::detail {
namespace {

double epsilon_of(DType dtype) {
  return is_single_precision(dtype) ? std::numeric_limits<float>::epsilon()
                                    : std::numeric_limits<double>::epsilon();
}

/// The last pivot of a singular matrix has a ratio of about epsilon / |v|^2, where v is its entry
/// of the unit null vector. That is N epsilon if the vector is flat, and this allows for one that
/// is far from flat.
double suspicious_ratio(const Tensor& ratios) {
  return std::min(static_cast<double>(ratios.size(-1)) * std::sqrt(epsilon_of(ratios.dtype())),
                  0.25);
}

/// [..., 1]: an upper bound on the smallest eigenvalue of A scaled to a unit diagonal, which is
/// close if that is tiny. Inverse iteration finds the eigenvector. Its Rayleigh quotient is taken
/// with A itself, so that the factor's rounding errors cannot make a matrix look singular.
Tensor smallest_eigenvalue(const FactoredMatrices& a) {
  constexpr int iterations = 2;
  const Tensor diagonal = unsqueeze(a.diagonal, -1);
  const Tensor scale = sqrt(diagonal);
  // Any start that has no structure will do, and this one leaves the random state alone.
  const Tensor rows =
      arange(diagonal.size(-2), {.dtype = DType::float64, .device = scale.device()});
  Tensor x = unsqueeze(cos(square(rows)), -1) / scale;
  for (int i = 0; i < iterations; ++i) {
    x = astype(a.solve(astype(diagonal * x, a.dtype)), wide_dtype(a.dtype));
    x = x / norm(scale * x, {.axes = -2, .keepdims = true});
  }
  const Tensor off_diagonal =
      a.times_lower(Transform::none, x) + a.times_lower(Transform::adjoint, x);
  return sum(real(conj(x) * (off_diagonal + diagonal * x)), {.axes = -2});
}

}  // namespace

bool has_safe_pivots(const Tensor& ratios, bool may_wait) {
  if (ratios.numel() == 0) return true;
  if (!may_wait && !ratios.device().is_cpu()) return false;
  return min(ratios).item<double>() > suspicious_ratio(ratios);
}

Tensor mark_singular(const Tensor& ratios, const FactoredMatrices& a) {
  // The largest eigenvalue is at least 1, so a condition number under 0.1 / epsilon always passes.
  const double least_eigenvalue = 8 * epsilon_of(a.dtype);
  const Tensor least_ratio = min(ratios, {.axes = -1, .keepdims = true});
  // An estimate that overflowed is NaN, and counts as singular.
  Tensor is_singular = logical_and(least_ratio <= suspicious_ratio(ratios),
                                   logical_not(smallest_eigenvalue(a) > least_eigenvalue));
  copy(ratios, where(logical_and(is_singular, ratios == least_ratio), NAN, ratios));
  return is_singular;
}

}  // namespace spool::detail
