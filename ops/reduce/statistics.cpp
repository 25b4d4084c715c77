// The reductions that are more than one fold: logsumexp, var, stddev and norm.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/detail/map.h>
#include <spool/ops/reduce/detail/fold.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

constexpr double infinity = std::numeric_limits<double>::infinity();

Tensor differentiable(const Tensor& x) {
  return is_differentiable(x.dtype()) ? x : astype(x, DType::float32);
}

/// `result` in the shape that was asked for, and the real dtype that goes with x's.
Tensor finished(const Tensor& result, const Tensor& x, const ReducedAxes& axes) {
  const DType dtype = is_differentiable(x.dtype()) ? real_dtype(x.dtype()) : DType::float32;
  return reshape(astype(result, dtype), axes.result);
}

/// f(x), but `at_zero` where x is 0, with gradient 0 there whatever the slope of f.
template <class Function>
Tensor except_at_zero(const Tensor& x, double at_zero, const Function& f) {
  if (!is_recorded(x)) return f(x);
  const Tensor is_zero = x == 0;
  return where(is_zero, at_zero, f(where(is_zero, 1, x)));
}

Tensor root(const Tensor& x) {
  return except_at_zero(x, 0, [](const Tensor& value) { return sqrt(value); });
}

/// A fold to float64, with the shape `axes.kept`.
FoldOp wide_fold(const char* op, Fold fold, ReducedAxes axes, double divisor) {
  axes.result = axes.kept;
  return {op, fold, std::move(axes), DType::float64, divisor};
}

/// The means in float64. Not recorded.
Tensor means(const Tensor& x, const ReducedAxes& axes) {
  return apply(wide_fold("mean", Fold::sum, axes, static_cast<double>(axes.count)), x);
}

/// scale * (x - mean), given the mean in float64. Rounding the mean to x's dtype may change it by
/// as much as x deviates from it, so the rounding error is subtracted too.
struct ScaledDeviationsOp {
  static constexpr bool is_transparent = true;
  static constexpr const char* name = "var";
  double count;

  static Tensor forward(const Tensor& scale, const Tensor& x, const Tensor& centers) {
    const Tensor head = astype(centers, x.dtype());
    const Tensor tail = astype(centers - astype(head, DType::float64), x.dtype());
    return MapOp{name, function_of<fn::ScaledDifference>, x.dtype()}.map({scale, x - head, tail});
  }
  Tensor composite(const Tensor& scale, const Tensor& x, const Tensor& centers) const {
    const Tensor rough = x - astype(centers, x.dtype());
    return scale * (rough - sum_to(rough, centers.shape()) / count);
  }
};

/// The centers are x's means, or unset.
struct SquaresOp : FoldOp {
  static void save(Node& node, const Tensor& /*y*/, const Tensor& x, const Tensor& centers) {
    node.save(x, centers);
  }
  void vjp(Backward& tape) const {
    const Tensor x = widened(tape.saved(0));
    const Tensor& centers = tape.saved(1);
    const Tensor scale = astype(tape.grad() * (2 / divisor), x.dtype());
    const ScaledDeviationsOp deviations{static_cast<double>(axes.count)};
    set_summed(tape, 0, centers.defined() ? apply(deviations, scale, x, centers) : scale * x);
  }
};

enum class About : std::uint8_t { zero, mean };

/// The sum of |x - center|^2 over `divisor`, in float64 and with the shape `axes.kept`.
Tensor squares(const Tensor& input, const ReducedAxes& axes, About center, double divisor) {
  if (is_complex(input.dtype())) {
    return squares(real(input), axes, center, divisor) +
           squares(imag(input), axes, center, divisor);
  }
  // The mean of doubles is rounded, and equal values would seem to deviate from it. The mean of
  // those deviations is exact (the corrected two-pass algorithm).
  const bool needs_shift = center == About::mean && input.dtype() == DType::float64;
  const Tensor x = needs_shift ? input - means(input, axes) : input;
  return apply(SquaresOp{wide_fold("sum of squares", Fold::squares, axes, divisor)}, x,
               center == About::mean ? means(x, axes) : Tensor());
}

Tensor variance(const char* op, const Tensor& x, const ReducedAxes& axes, double correction) {
  check_finite(op, "the correction", correction);
  const double divisor = std::max(static_cast<double>(axes.count) - correction, 0.0);
  // float32 would round large integers before their mean is taken away.
  const Tensor values = is_differentiable(x.dtype()) ? x : astype(x, DType::float64);
  return squares(values, axes, About::mean, divisor);
}

/// The size that dominates each p-norm, or 1 where that is 0 or not finite. Not recorded.
Tensor dominant(const Tensor& sizes, const ReduceOptions& along, double p) {
  const Tensor peak = p > 0 ? max(detach(sizes), along) : min(detach(sizes), along);
  return where(logical_and(isfinite(peak), peak), peak, 1);
}

/// The 2-norm in float64, from the squares as they are.
Tensor unscaled_norm(const Tensor& x, const ReducedAxes& axes) {
  return root(squares(x, axes, About::zero, 1));
}

/// The p-norm, with `along.keepdims` set. Every term is first divided by the one that dominates
/// the sum, so that none overflows and not all vanish.
Tensor scaled_norm(const Tensor& x, const ReducedAxes& axes, const ReduceOptions& along, double p) {
  const Tensor sizes = abs(x);
  const Tensor scale = dominant(sizes, along, p);
  if (p == 2) return unscaled_norm(x / scale, axes) * scale;
  const auto power = [](const Tensor& base, double exponent) {
    return except_at_zero(base, exponent > 0 ? 0 : infinity,
                          [&](const Tensor& value) { return pow(value, exponent); });
  };
  return power(sum(power(sizes / scale, p), along), 1 / p) * scale;
}

/// Whether these 2-norms, which are on the CPU, are so far from the ends of float64's range that no
/// square overflowed, and those that underflowed do not matter.
bool need_no_scaling(const Tensor& norms) {
  return std::ranges::all_of(std::span(norms.data<double>(), norms.numel()),
                             [](double value) { return value > 1e-100 && value < 1e100; });
}

struct TwoNormBackwardOp {
  static constexpr const char* name = "norm";
  ReduceOptions along;

  Tensor forward(const Tensor& g, const Tensor& x, const Tensor& y) const {
    // Dividing first makes the slope of a lone element exactly 1 or -1.
    return need_no_scaling(y) ? x / y * g : composite(g, x, y);
  }
  /// The gradient is the same for any multiple of x, so the scale needs none.
  Tensor composite(const Tensor& g, const Tensor& x, const Tensor& /*y*/) const {
    const Tensor scaled = x / dominant(abs(detach(x)), along, 2);
    const Tensor length = unscaled_norm(scaled, {name, x, along.axes, true});
    return scaled * (g / where(length == 0, infinity, length));
  }
};

/// The 2-norm of doubles in one pass, unless the result shows that they need scaling. It is only
/// for the CPU, since looking at a GPU's result would make the host wait.
struct TwoNormOp {
  static constexpr const char* name = "norm";
  ReduceOptions along;

  Tensor forward(const Tensor& x) const {
    const ReducedAxes axes(name, x, along.axes, true);
    const Tensor y = unscaled_norm(x, axes);
    return need_no_scaling(y) ? y : scaled_norm(x, axes, along, 2);
  }
  static void save(Node& node, const Tensor& y, const Tensor& x) { node.save(x, y); }
  void vjp(Backward& tape) const {
    tape.set(0, apply(TwoNormBackwardOp{along}, tape.grad(), tape.saved(0), tape.saved(1)));
  }
  static void sparsity(Sparsity& pattern) {
    pattern.add(pattern.unite(pattern.tangent(), pattern.output(0).shape));
  }
};

Tensor kept_norm(const Tensor& x, const ReducedAxes& axes, const ReduceOptions& along, double p) {
  // The squares of all but doubles fit a double, so they need no scaling.
  if (p == 2 && real_dtype(x.dtype()) != DType::float64) return unscaled_norm(x, axes);
  if (axes.count == 0) return sum(abs(x), along) + (p < 0 ? infinity : 0);
  if (p == 0) return sum(sign(abs(x)), along);
  if (p == 1) return sum(abs(x), along);
  if (p == infinity) return max(abs(x), along);
  if (p == -infinity) return min(abs(x), along);
  if (p == 2 && x.device().is_cpu()) return apply(TwoNormOp{along}, x);
  return scaled_norm(widened(x), axes, along, p);
}

struct LogSumExpBackwardOp {
  static constexpr const char* name = "logsumexp";
  ReduceOptions along;

  static Tensor share(const Tensor& g, const Tensor& total) {
    return g / where(total == 0, infinity, total);
  }
  static Tensor forward(const Tensor& g, const Tensor& x, const Tensor& shift,
                        const Tensor& excess) {
    return apply(MapOp{name, function_of<fn::ScaledExp>, x.dtype()}, share(g, 1 + excess), x,
                 shift);
  }
  /// The gradient is the same for any shift, so the shift needs none.
  Tensor composite(const Tensor& g, const Tensor& x, const Tensor& shift,
                   const Tensor& /*excess*/) const {
    const Tensor terms = exp(x - shift);
    return share(g, sum(terms, along)) * terms;
  }
};

/// Contiguous elements, whose slices are those that a reduction takes.
struct PackedSlices {
  Tensor elements;
  AxisSplit split;
};

/// The axes by falling stride, unless that would change the order of the results.
Shape order_to_read(const Tensor& x, const Shape& kept) {
  Shape axes = Shape::filled(x.rank(), 0);
  std::iota(axes.begin(), axes.end(), 0);
  Shape sorted = axes;
  std::ranges::sort(sorted, {},
                    [&](std::int64_t axis) { return std::pair{-x.strides()[axis], axis}; });
  std::int64_t last = 0;
  for (const std::int64_t axis : sorted) {
    if (kept[axis] != 1 && std::exchange(last, axis) > axis) return axes;
  }
  return sorted;
}

/// Moves the reduced axes last, unless they are neighbours already.
PackedSlices packed_slices(const Tensor& x, const Shape& kept) {
  const Shape order = order_to_read(x, kept);
  AxisSplit split{1, 1, 1};
  for (const std::int64_t axis : order) {
    if (kept[axis] == x.size(axis)) {
      (split.size == 1 ? split.outer : split.inner) *= kept[axis];
    } else if (split.inner == 1) {
      split.size *= x.size(axis);
    } else {
      return {packed(permuted_view(x, with_reduced_last(kept))),
              {kept.numel(), x.numel() / kept.numel(), 1}};
    }
  }
  return {packed(permuted_view(x, order)), split};
}

/// For float32 or float64, over at least one element, with `along.keepdims` set.
struct LogSumExpOp {
  static constexpr const char* name = "logsumexp";
  static constexpr std::size_t by_products = 2;
  using Results = std::array<Tensor, 3>;
  ReduceOptions along;
  Shape kept;

  Results forward(const Tensor& x) const {
    const LogSumExpResults out{allocate(kept, x), allocate(kept, x), allocate(kept, x)};
    if (x.numel() > 0) {
      const auto [elements, split] = packed_slices(x, kept);
      backend(x.device()).reduce.log_sum_exp(out, elements, split);
    }
    return {out.y, out.shift, out.excess};
  }
  static void save(Node& node, const Results& results, const Tensor& x) {
    node.save(x, results[1], results[2]);
  }
  void vjp(Backward& tape) const {
    tape.set(0, apply(LogSumExpBackwardOp{along}, tape.grad(), tape.saved(0), tape.saved(1),
                      tape.saved(2)));
  }
  static void sparsity(Sparsity& pattern) {
    pattern.add(pattern.unite(pattern.tangent(), pattern.output(0).shape));
  }
};

}  // namespace

Tensor logsumexp(const Tensor& x, const ReduceOptions& options) {
  if (const Autocaster cast{"logsumexp"}) return logsumexp(cast(x), options);
  const ReducedAxes axes("logsumexp", x, options.axes, options.keepdims);
  if (is_complex(x.dtype())) fail("logsumexp: the input is {}, and must be real", x.dtype());
  const ReduceOptions along{.axes = options.axes, .keepdims = true};
  return compose("logsumexp", {x}, [&] {
    const Tensor values = widened(differentiable(x));
    if (axes.count == 0) return finished(sum(values, along) - infinity, x, axes);
    return finished(apply(LogSumExpOp{along, axes.kept}, values)[0], x, axes);
  });
}

Tensor var(const Tensor& x, const VarianceOptions& options) {
  const ReducedAxes axes("var", x, options.axes, options.keepdims);
  return compose("var", {x},
                 [&] { return finished(variance("var", x, axes, options.correction), x, axes); });
}

Tensor stddev(const Tensor& x, const VarianceOptions& options) {
  const ReducedAxes axes("stddev", x, options.axes, options.keepdims);
  return compose("stddev", {x}, [&] {
    return finished(root(variance("stddev", x, axes, options.correction)), x, axes);
  });
}

Tensor norm(const Tensor& x, const NormOptions& options) {
  if (const Autocaster cast{"norm"}) return norm(cast(x), options);
  const ReducedAxes axes("norm", x, options.axes, options.keepdims);
  if (std::isnan(options.p)) fail("norm: p is NaN, and must be a number or an infinity");
  const ReduceOptions along{.axes = options.axes, .keepdims = true};
  return compose("norm", {x}, [&] {
    return finished(kept_norm(differentiable(x), axes, along, options.p), x, axes);
  });
}

}  // namespace spool
