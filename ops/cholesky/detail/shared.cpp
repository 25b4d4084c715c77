#include <spool/ops/cholesky/detail/shared.h>

#include <algorithm>

#include <spool/core/check.h>
#include <spool/ops/cholesky/cholesky.h>
#include <spool/ops/create/create.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool::detail {

void check_square(std::string_view op, const Shape& shape) {
  if (shape.rank() < 2 || shape[shape.rank() - 2] != shape.back()) {
    fail("{}: the matrix has shape {}, but must be square, [..., N, N]", op, shape);
  }
}

Tensor failed_pivots(const Tensor& ratios, const Tensor& rows) {
  const Shape batch = ratios.shape().sub(0, ratios.rank() - 1);
  if (ratios.numel() == 0) return full(batch, -1, like(ratios, {.dtype = DType::int64}));
  // Later pivots may be NaN only because the first one is.
  Tensor first = argmax(ratios, {.axes = -1});
  if (rows.defined()) {
    const std::int64_t n = ratios.size(-1);
    const Tensor is_first = unsqueeze(first, -1) == arange(n, {.device = ratios.device()});
    first = remainder(sum(where(is_first, rows, 0), {.axes = -1}), n);
  }
  return where(isnan(sum(ratios, {.axes = -1})), first, -1);
}

void check_pivots(std::string_view op, const Tensor& ratios, const Tensor& rows) {
  const auto failed = failed_pivots(ratios, rows).to_vector<std::int64_t>();
  const auto pivot = std::ranges::find_if(failed, [](std::int64_t row) { return row >= 0; });
  if (pivot == failed.end()) return;
  const std::int64_t member = pivot - failed.begin();
  throw NotPositiveDefinite(
      fmt::format("{}: {} is not positive definite: pivot {} is negative, not finite, or zero to "
                  "working precision",
                  op, ratios.rank() == 1 ? "the matrix" : fmt::format("batch member {}", member),
                  *pivot),
      member, *pivot);
}

Tensor solve_for_rhs(std::string_view op, const Shape& matrices, const Tensor& b,
                     FunctionRef<Tensor(const Tensor&)> solve) {
  const std::int64_t n = matrices.back();
  if (b.rank() == 0 || b.size(b.rank() == 1 ? 0 : -2) != n) {
    fail("{}: the matrix has shape {}, so the right-hand side must be [{}] or [..., {}, K], not {}",
         op, matrices, n, n, b.shape());
  }
  if (b.rank() == 1) return squeeze(solve_for_rhs(op, matrices, unsqueeze(b, 1), solve), -1);
  if (matrices.rank() > 2) {
    const Shape batch = broadcast_shapes(op, batch_of(matrices), batch_of(b));
    const Shape shape = matrices_shape(batch, n, b.size(-1));
    return solve(shape == b.shape() ? b : broadcast_to(b, shape));
  }
  if (b.rank() == 2) return solve(b);
  // A batch that shares its matrix is only more columns.
  const Tensor columns = transpose(b);
  const std::int64_t count = batch_of(b.shape()).numel() * b.size(-1);
  const Tensor x = solve(transpose(reshape(columns, {count, n})));
  return transpose(reshape(transpose(x), columns.shape()));
}

}  // namespace spool::detail
