// What a HessianPlan or a JacobianPlan is a handle to: how to fill a pattern from a few passes.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <spool/core/function_ref.h>
#include <spool/transforms/detail/call.h>
#include <spool/transforms/detail/forward_sweep.h>
#include <spool/transforms/sparse_derivatives.h>

namespace spool::detail {

enum class Derivative : std::uint8_t { jacobian, hessian };

/// A function recorded at a point. The Hessian is the Jacobian of the gradient, so `y` is the
/// function's result for the one and its gradient for the other.
struct Linearization {
  /// With `create_graph`, it stays connected to the point.
  Linearization(const char* op, const VectorFunction& function, const Tensor& point,
                Derivative which, bool create_graph);

  Tensor x;
  Tensor value;  ///< The function's result.
  Tensor y;
};

/// Tensors are on the device of the point.
class Compression {
 public:
  Compression(const char* op, const VectorFunction& function, const Tensor& point, Derivative which,
              const SparsityOptions& options);

  const CsrPattern& pattern() const { return pattern_; }
  std::int64_t colors() const { return std::ssize(forward_.reads) + std::ssize(backward_.reads); }

  /// The matrix, which is recorded if recording is on and it depends on anything that needs a
  /// gradient. `at` has the sizes and the device that were analysed.
  CsrMatrix fill(const Linearization& at) const;

  /// Throws if the function has entries outside the pattern, which would have corrupted `matrix`.
  /// One more pass tests that, and only if it disagrees is the function analysed again.
  void check_fit(const char* op, const VectorFunction& function, const Linearization& at,
                 const CsrMatrix& matrix) const;

 private:
  struct Passes {
    Tensor colors;              ///< int32, for each element of the seed.
    std::vector<Tensor> reads;  ///< int64: for each colour, the elements of its result to keep.

    /// The seeds of some colours.
    std::vector<Tensor> seeds(std::int64_t first, std::int64_t count, const Tensor& model) const;
  };

  Derivative which_;
  SparsityOptions options_;
  CsrPattern pattern_;
  Passes forward_;
  Passes backward_;
  /// int64: for each entry, its place among all that is read, forward passes first.
  Tensor places_;
  Tensor probe_;  ///< The seed of check_fit's pass.
};

}  // namespace spool::detail
