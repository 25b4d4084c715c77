#include <spool/ops/matmul/detail/product.h>

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>

#include <spool/core/kernels.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/ops/matmul/detail/kernels.h>
#include <spool/ops/reduce/reduce.h>

namespace spool::detail {
namespace {

/// The one stride that walks x's matrices once broadcast to the batch of `shape`, if there is one.
std::optional<std::int64_t> find_batch_stride(const Tensor& x, const Shape& shape) {
  const std::int64_t missing_axes = shape.rank() - x.rank();
  std::int64_t stride = 0;
  std::int64_t walked = 1;
  for (std::int64_t axis = shape.rank() - 3; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    const std::int64_t own = axis - missing_axes;
    const std::int64_t step = own < 0 || x.shape()[own] == 1 ? 0 : x.strides()[own];
    if (walked == 1) stride = step;
    if (step != stride * walked) return std::nullopt;
    walked *= shape[axis];
  }
  return stride;
}

/// The pitch of a matrix with these sizes and strides, if it is row-major.
std::optional<std::int64_t> find_pitch(std::int64_t rows, std::int64_t columns,
                                       std::int64_t row_stride, std::int64_t column_stride) {
  if (columns > 1 && column_stride != 1) return std::nullopt;
  if (rows == 1) return columns;
  if (row_stride < columns) return std::nullopt;
  return row_stride;
}

std::optional<Factor> read_in_place(const Tensor& x, bool adjoint, const Shape& shape) {
  const std::optional<std::int64_t> batch_stride = find_batch_stride(x, shape);
  if (!batch_stride) return std::nullopt;
  const std::int64_t rows = x.shape()[x.rank() - 2];
  const std::int64_t columns = x.shape().back();
  const std::int64_t row_stride = x.strides()[x.rank() - 2];
  const std::int64_t column_stride = x.strides().back();
  const bool conjugate = adjoint && is_complex(x.dtype());

  if (const auto pitch = find_pitch(rows, columns, row_stride, column_stride)) {
    const Transform flip = conjugate ? Transform::adjoint : Transform::transpose;
    return Factor{x.raw_data(), *pitch, *batch_stride, adjoint ? flip : Transform::none};
  }
  // BLAS cannot conjugate a matrix without transposing it.
  if (conjugate) return std::nullopt;
  if (const auto pitch = find_pitch(columns, rows, column_stride, row_stride)) {
    const Transform transform = adjoint ? Transform::none : Transform::transpose;
    return Factor{x.raw_data(), *pitch, *batch_stride, transform};
  }
  return std::nullopt;
}

/// A copy of x that can be read in place.
Tensor repack(const Tensor& x, const Shape& shape) {
  const std::int64_t last = x.rank() - 1;
  const bool is_one_matrix = find_batch_stride(x, shape) == 0;
  Shape full = is_one_matrix ? Shape::filled(last - 1, 1) : shape.sub(0, shape.rank() - 2);
  full.push_back(x.shape()[last - 1]);
  full.push_back(x.shape()[last]);
  const Tensor source = is_one_matrix ? view(x, full, x.strides()) : broadcast_view(x, full);
  if (is_complex(x.dtype()) || x.strides()[last - 1] != 1) return copy_of(source);

  // Keeping the columns together spares the copy a transposition.
  const auto transposed = [](const Tensor& matrices) {
    Shape sizes = matrices.shape();
    Strides strides = matrices.strides();
    std::swap(sizes.back(), sizes[sizes.rank() - 2]);
    std::swap(strides.back(), strides[strides.rank() - 2]);
    return view(matrices, sizes, strides);
  };
  return transposed(copy_of(transposed(source)));
}

/// `copy` keeps the elements alive if they had to be moved.
Factor as_factor(Matrices x, const Shape& shape, Tensor& copy) {
  if (const auto factor = read_in_place(x.tensor, x.adjoint, shape)) return *factor;
  copy = repack(x.tensor, shape);
  return *read_in_place(copy, x.adjoint, shape);
}

/// A stack of matrices times one matrix is a single tall product, which runs faster.
void merge_batch_into_rows(BatchedProduct& product) {
  Factor& a = product.a;
  if (product.batch == 1 || product.b.batch_stride != 0 || a.transform != Transform::none) return;
  if (product.m == 1 && a.batch_stride >= product.k) a.pitch = a.batch_stride;
  if (a.batch_stride == product.m * a.pitch) product.m *= std::exchange(product.batch, 1);
}

/// Kernels add blocks of a few hundred terms to a running sum, which loses digits beyond this many
/// terms in all.
constexpr std::int64_t longest_inner_size = 128 * longest_serial_sum;

/// Cuts the inner axis into parts, multiplies those as a batch, and totals them in double
/// precision.
void multiply_in_parts(const Tensor& out, const BatchedProduct& p, const Tensor& bias) {
  // cuBLAS may add all of a part's terms to one running sum.
  const std::int64_t shortest = out.device().is_cpu() ? longest_inner_size / 8 : longest_serial_sum;
  // The parts' products take at most a quarter of the memory of the larger operand.
  const std::int64_t length = std::max(shortest, 4 * std::min(p.m, p.n));
  const std::int64_t whole = p.k / length;
  const Tensor parts = allocate({ceil_div(p.k, length), p.m * p.n}, out);
  const MatmulKernels& kernels = backend(out.device()).matmul;
  for (std::int64_t member = 0; member < p.batch; ++member) {
    const auto multiply = [&](std::int64_t first, std::int64_t count, std::int64_t terms) {
      const auto cut = [&](const Factor& x, bool is_inner_axis_contiguous) {
        const std::int64_t step = is_inner_axis_contiguous ? length : length * x.pitch;
        const std::int64_t offset = member * x.batch_stride + first * step;
        return Factor{static_cast<const std::byte*>(x.data) + offset * size_of(out.dtype()),
                      x.pitch, step, x.transform};
      };
      if (count == 0 || terms == 0) return;
      kernels.multiply(narrow_view(parts, 0, first, count),
                       {count, p.m, p.n, terms, cut(p.a, p.a.transform == Transform::none),
                        cut(p.b, p.b.transform != Transform::none)},
                       Tensor());
    };
    multiply(0, whole, length);
    multiply(whole, 1, p.k % length);
    const Tensor result = view(out, {p.m, p.n}, {p.n, 1}, member * p.m * p.n);
    copy(result, view(sum(parts, {.axes = 0}), result.shape()));
  }
  if (bias.defined()) backend(out.device()).core.add(out, broadcast_view(bias, out.shape()));
}

}  // namespace

Tensor compute_product(const Shape& shape, Matrices a, Matrices b, const Tensor& bias) {
  Tensor out = allocate(shape, a.tensor);
  if (out.numel() == 0) return out;
  if (a.columns() == 0) {
    if (bias.defined()) {
      copy(out, broadcast_view(bias, shape));
    } else {
      fill(out, 0);
    }
    return out;
  }
  Tensor copy_of_a;
  Tensor copy_of_b;
  BatchedProduct product{.batch = out.numel() / (a.rows() * b.columns()),
                         .m = a.rows(),
                         .n = b.columns(),
                         .k = a.columns(),
                         .a = as_factor(a, shape, copy_of_a),
                         .b = as_factor(b, shape, copy_of_b)};
  merge_batch_into_rows(product);
  if (product.k > longest_inner_size && is_single_precision(out.dtype())) {
    multiply_in_parts(out, product, bias);
  } else {
    backend(out.device()).matmul.multiply(out, product, bias.defined() ? packed(bias) : bias);
  }
  return out;
}

}  // namespace spool::detail
