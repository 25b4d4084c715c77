#include <spool/ops/matmul/matmul.h>

#include <spool/autograd/op.h>
#include <spool/autograd/widen.h>
#include <spool/core/check.h>
#include <spool/ops/common/detail/matrices.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/matmul/detail/product.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

void check_dtype(std::string_view op, std::string_view name, const Tensor& x) {
  check_defined(op, name, x);
  if (!is_differentiable(x.dtype())) {
    fail("{}: {} has dtype {}, but must be floating or complex; convert it with astype", op, name,
         x.dtype());
  }
}

Shape product_shape(Matrices a, Matrices b) {
  if (a.tensor.rank() == 2 && b.tensor.rank() == 2) return {a.rows(), b.columns()};
  Shape shape = broadcast_shapes("matmul", batch_of(a.tensor), batch_of(b.tensor));
  shape.push_back(a.rows());
  shape.push_back(b.columns());
  return shape;
}

/// x with all its axes but the last merged into one.
Tensor as_rows(const Tensor& x) {
  if (x.rank() == 2) return x;
  return reshape(x, {x.shape().sub(0, x.rank() - 1).numel(), x.shape().back()});
}

/// a b + bias, to which the public functions come down. Its derivatives are again such products.
struct MatmulOp {
  const char* name;
  bool a_adjoint;
  bool b_adjoint;

  Tensor forward(const Tensor& a, const Tensor& b, const Tensor& bias) const {
    const Matrices left{a, a_adjoint};
    const Matrices right{b, b_adjoint};
    return compute_product(product_shape(left, right), left, right, bias);
  }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& a, const Tensor& b,
                   const Tensor& /*bias*/) {
    node.save_factors(a, b);
  }
  void vjp(Backward& tape) const;
};

Tensor multiply_matrices(const char* op, Matrices a, Matrices b, const Tensor& bias = {}) {
  return apply(MatmulOp{op, a.adjoint, b.adjoint}, a.tensor, b.tensor, bias);
}

/// The product of a and b, summed over the batch axes that `shape` lacks.
Tensor multiply_to(const Shape& shape, Matrices a, Matrices b) {
  // Here the sum over the batch can be part of one product's sum over k, which saves forming a
  // matrix for each member.
  if (shape.rank() == 2 && a.tensor.rank() > 2 && a.adjoint && !b.adjoint) {
    return multiply_matrices("matmul", {as_rows(a.tensor), true}, {as_rows(b.tensor), false});
  }
  const DType dtype = a.tensor.dtype();
  if (is_half(dtype) && product_shape(a, b).numel() != shape.numel()) {
    // The members' products are terms of a sum, and so must not be rounded.
    return astype(
        multiply_to(shape, {widened(a.tensor), a.adjoint}, {widened(b.tensor), b.adjoint}), dtype);
  }
  return sum_to(multiply_matrices("matmul", a, b), shape);
}

void MatmulOp::vjp(Backward& tape) const {
  const Tensor& grad = tape.grad();
  if (tape.needs(0)) {
    const Shape& shape = tape.input(0).shape;
    const Tensor& right = tape.saved(1);
    tape.set(0, a_adjoint ? multiply_to(shape, {right, b_adjoint}, {grad, true})
                          : multiply_to(shape, {grad, false}, {right, !b_adjoint}));
  }
  if (tape.needs(1)) {
    const Shape& shape = tape.input(1).shape;
    const Tensor& left = tape.saved(0);
    tape.set(1, b_adjoint ? multiply_to(shape, {grad, true}, {left, a_adjoint})
                          : multiply_to(shape, {left, !a_adjoint}, {grad, false}));
  }
  if (tape.needs(2)) tape.set(2, sum_to(grad, tape.input(2).shape));
}

/// An operand of matmul as matrices, with a vector lying along `vector_axis` of them.
class MatrixOperand {
 public:
  MatrixOperand(const Tensor& x, Transform transform, std::int64_t vector_axis) : tensor_(x) {
    if (x.rank() == 1) {
      tensor_ = unsqueeze(transform == Transform::adjoint ? conj(x) : x, 1 - vector_axis);
    } else if (transform == Transform::transpose && is_complex(x.dtype())) {
      tensor_ = transpose(x);
    } else {
      adjoint_ = transform != Transform::none;
    }
  }

  Matrices matrices() const { return {tensor_, adjoint_}; }

 private:
  Tensor tensor_;
  bool adjoint_ = false;
};

void check_batches(const Tensor& a, const Tensor& b) {
  for (std::int64_t back = 3; back <= std::min(a.rank(), b.rank()); ++back) {
    const std::int64_t of_a = a.size(-back);
    const std::int64_t of_b = b.size(-back);
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      fail("matmul: a has shape {} and b has {}, but their batch axes {} and {} do not broadcast",
           a.shape(), b.shape(), batch_of(a), batch_of(b));
    }
  }
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  check_dtype("matmul", "a", a);
  check_same_type("matmul", "b", b, "a", a);
  if (a.rank() == 0 || b.rank() == 0) {
    fail("matmul: a has shape {} and b has {}, but each needs an axis; scale with * instead",
         a.shape(), b.shape());
  }
  check_batches(a, b);
  return compose("matmul", {a, b}, [&] {
    const MatrixOperand left(a, options.a, 1);
    const MatrixOperand right(b, options.b, 0);
    if (left.matrices().columns() != right.matrices().rows()) {
      const auto note = [](Transform transform) {
        return transform == Transform::none ? "" : " before it is transposed";
      };
      fail("matmul: a has shape {}{} and b has {}{}, but the inner sizes {} and {} must be equal",
           a.shape(), note(options.a), b.shape(), note(options.b), left.matrices().columns(),
           right.matrices().rows());
    }
    Tensor y = multiply_matrices("matmul", left.matrices(), right.matrices());
    if (a.rank() == 1) y = squeeze(y, -2);
    if (b.rank() == 1) y = squeeze(y, -1);
    return y;
  });
}

Tensor adjoint(const Tensor& x) {
  check_defined("adjoint", "the input", x);
  if (x.rank() < 2) fail("adjoint: the input needs two axes, but has shape {}", x.shape());
  return conj(transpose(x));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  check_dtype("linear", "the input", x);
  check_same_type("linear", "the weight", weight, "the input", x);
  if (x.rank() == 0 || weight.rank() != 2 || x.shape().back() != weight.shape()[1]) {
    fail(
        "linear: the input has shape {} and the weight has {}, but they must be [..., K] and [N, "
        "K]",
        x.shape(), weight.shape());
  }
  if (bias.defined()) {
    check_same_type("linear", "the bias", bias, "the input", x);
    if (bias.rank() != 1 || bias.numel() != weight.shape()[0]) {
      fail("linear: the bias has shape {}, but a weight of shape {} needs [{}]", bias.shape(),
           weight.shape(), weight.shape()[0]);
    }
  }
  return compose("linear", {x, weight, bias}, [&] {
    const MatrixOperand left(x, Transform::none, 1);
    const MatrixOperand right(weight, Transform::transpose, 0);
    const Tensor y = multiply_matrices("linear", left.matrices(), right.matrices(), bias);
    return x.rank() == 1 ? squeeze(y, 0) : y;
  });
}

}  // namespace spool
