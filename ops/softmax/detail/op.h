// The softmax op and its gradient, for dense slices and sparse rows alike.
//
// A Slices type says which elements are normalised together. It has these members:
//
//   forward(kind, y, x), backward(kind, dx, dy, y)   The kernel calls, as in SoftmaxKernels.
//   is_transparent   Whether those go through run_kernel.
//   sums(x)   The sum of each slice, recorded, in a shape that broadcasts to x's.
//   unions(pattern, sets)   The same for a sparsity pattern.
#pragma once

#include <spool/autograd/op.h>
#include <spool/core/kernel_call.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/softmax/detail/kernels.h>

namespace spool::detail {

struct SoftmaxKernel {
  static constexpr std::size_t outputs = 1;
  Softmax kind;
  std::int64_t axis;

  void operator()(const Tensor& y, const Tensor& x) const {
    backend(x.device()).softmax.softmax(kind, y, x, split_at(x.shape(), axis));
  }
  void operator()(const Tensor& dx, const Tensor& dy, const Tensor& saved) const {
    backend(dy.device()).softmax.softmax_backward(kind, dx, dy, saved, split_at(dy.shape(), axis));
  }
  auto cuts(const auto&... tensors) const {
    return std::array{cut_before(tensors.shape(), axis)...};
  }
};

/// The Slices of a dense tensor.
struct AlongAxis {
  static constexpr bool is_transparent = true;
  std::int64_t axis;

  void forward(Softmax kind, const Tensor& y, const Tensor& x) const {
    run_kernel("softmax", SoftmaxKernel{kind, axis}, y, x);
  }
  void backward(Softmax kind, const Tensor& dx, const Tensor& dy, const Tensor& saved) const {
    run_kernel("softmax gradient", SoftmaxKernel{kind, axis}, dx, dy, saved);
  }
  Tensor sums(const Tensor& x) const { return sum(x, {.axes = axis, .keepdims = true}); }
  Tensor unions(Sparsity& pattern, const Tensor& sets) const {
    Shape slices = sets.shape();
    slices[axis] = 1;
    return pattern.unite(sets, slices);
  }
};

/// Each slice of the gradient `dx` sums to 0. Where `y` is dominant, `dx` has lost digits to
/// cancellation, so this replaces that entry by minus the sum of the others.
template <class Slices>
Tensor with_dominant_recomputed(Softmax kind, const Tensor& dx, const Tensor& y,
                                const Slices& slices) {
  const Tensor is_dominant = y > dominance(kind);
  return where(is_dominant, 0 - slices.sums(where(is_dominant, 0, dx)), dx);
}

template <class Slices>
struct SoftmaxBackwardOp {
  static constexpr bool is_transparent = Slices::is_transparent;
  static constexpr const char* name = "softmax gradient";
  Softmax kind;
  Slices slices;

  Tensor forward(const Tensor& dy, const Tensor& y) const {
    Tensor dx = allocate(y.shape(), y);
    if (y.numel() > 0) slices.backward(kind, dx, packed(dy), y);
    return dx;
  }
  Tensor composite(const Tensor& dy, const Tensor& y) const {
    const Tensor dx =
        kind == Softmax::log ? dy - exp(y) * slices.sums(dy) : y * (dy - slices.sums(dy * y));
    return with_dominant_recomputed(kind, dx, y, slices);
  }
};

template <class Slices>
struct SoftmaxOp {
  static constexpr bool is_transparent = Slices::is_transparent;
  const char* name;
  Softmax kind;
  Slices slices;

  Tensor forward(const Tensor& x) const {
    Tensor y = allocate(x.shape(), x);
    if (x.numel() > 0) slices.forward(kind, y, packed(x));
    return y;
  }
  static void save(Node& node, const Tensor& y, const Tensor& /*x*/) { node.save(y); }
  void vjp(Backward& tape) const {
    tape.set(0, apply(SoftmaxBackwardOp<Slices>{kind, slices}, tape.grad(), tape.saved(0)));
  }
  void jvp(std::span<Forward> directions) const {
    if (kind == Softmax::log) return transpose_vjp(directions);
    // The Jacobian is symmetric.
    const SoftmaxBackwardOp<Slices> backward{kind, slices};
    for (Forward& direction : directions) {
      direction.add(apply(backward, direction.tangent(), direction.saved(0)));
    }
  }
  void sparsity(Sparsity& pattern) const { pattern.add(slices.unions(pattern, pattern.tangent())); }
};

}  // namespace spool::detail
