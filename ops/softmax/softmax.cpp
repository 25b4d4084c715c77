#include <spool/ops/softmax/softmax.h>

#include <spool/autograd/op.h>
#include <spool/autograd/widen.h>
#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/softmax/detail/gradient.h>

namespace spool {
namespace {

using namespace detail;

const SoftmaxKernels& kernels_for(const Tensor& x) { return backend(x.device()).softmax; }

struct SoftmaxBackwardOp {
  static constexpr const char* name = "softmax gradient";
  Softmax kind;
  std::int64_t axis;

  Tensor forward(const Tensor& dy, const Tensor& y) const {
    Tensor dx = allocate(y.shape(), y);
    if (y.numel() > 0) {
      kernels_for(y).softmax_backward(kind, dx, packed(dy), y, split_at(y.shape(), axis));
    }
    return dx;
  }
  Tensor composite(const Tensor& dy, const Tensor& y) const {
    const auto sums = [&](const Tensor& x) { return sum(x, {.axes = axis, .keepdims = true}); };
    return softmax_input_gradient(kind, dy, y, sums);
  }
};

struct SoftmaxOp {
  const char* name;
  Softmax kind;
  std::int64_t axis;

  Tensor forward(const Tensor& x) const {
    Tensor y = allocate(x.shape(), x);
    if (x.numel() > 0) kernels_for(x).softmax(kind, y, packed(x), split_at(x.shape(), axis));
    return y;
  }
  static void save(Node& node, const Tensor& y, const Tensor& /*x*/) { node.save(y); }
  void vjp(Backward& tape) const {
    tape.set(0, apply(SoftmaxBackwardOp{kind, axis}, tape.grad(), tape.saved(0)));
  }
};

Tensor normalized(const char* name, Softmax kind, const Tensor& x, std::int64_t axis) {
  check_floating(name, "the input", x);
  const SoftmaxOp op{name, kind, normalize_axis(name, axis, x.rank())};
  // The gradient is computed from the result, which must not be rounded to 16 bits.
  if (is_half(x.dtype()) && (is_recorded(x) || !kernels_for(x).reads_half_precision())) {
    return compose(name, {x}, [&] { return astype(apply(op, widened(x)), x.dtype()); });
  }
  return apply(op, x);
}

}  // namespace

Tensor detail::softmax_input_gradient(Softmax kind, const Tensor& dy, const Tensor& y,
                                      SliceSums sums) {
  const Tensor dx = kind == Softmax::log ? dy - exp(y) * sums(dy) : y * (dy - sums(dy * y));
  return with_dominant_recomputed(kind, dx, y, sums);
}

Tensor detail::with_dominant_recomputed(Softmax kind, const Tensor& dx, const Tensor& y,
                                        SliceSums sums) {
  const Tensor is_dominant = y > dominance(kind);
  return where(is_dominant, 0 - sums(where(is_dominant, 0, dx)), dx);
}

Tensor softmax(const Tensor& x, std::int64_t axis) {
  return normalized("softmax", Softmax::plain, x, axis);
}

Tensor log_softmax(const Tensor& x, std::int64_t axis) {
  return normalized("log_softmax", Softmax::log, x, axis);
}

}  // namespace spool
