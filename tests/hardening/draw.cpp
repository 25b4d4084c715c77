#include "hardening/draw.h"

#include <algorithm>
#include <utility>

#include <spool/autograd/convert.h>
#include <spool/core/check.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/create/create.h>
#include <spool/ops/create/random.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/shape/shape.h>

namespace spool::test {

using std::int64_t;

Draw::Draw(std::uint64_t seed, int64_t budget, const Setting& setting, std::vector<Tensor>& inputs)
    : bits_(seed), budget_(budget), setting_(setting), inputs_(inputs) {}

int64_t Draw::size() { return below(8) == 0 ? one_of({0, 0, 8, 16, 17, 33, 70}) : between(1, 5); }

Shape Draw::shape(int64_t rank) {
  Shape sizes;
  while (sizes.rank() < rank) {
    const int64_t wanted = size();
    sizes.push_back(sizes.numel() * wanted <= budget_ ? wanted : 1);
  }
  // Small sizes alone would never come near a large budget.
  for (const int64_t axis : permutation(rank)) {
    if (sizes.numel() * 1000 < budget_) sizes[axis] *= between(5, 40);
  }
  return sizes;
}

Shape Draw::list(int64_t count, int64_t low, int64_t high) {
  Shape values;
  while (values.rank() < count) values.push_back(between(low, high));
  return values;
}

Shape Draw::permutation(int64_t count) {
  Shape order;
  for (int64_t next = 0; next < count; ++next) order.insert(between(0, next), next);
  return order;
}

Shape Draw::axes(const Tensor& x) {
  const int64_t count = between(0, x.rank());
  return permutation(x.rank()).sub(0, count);
}

template <class Fits>
Tensor Draw::recall(const Fits& fits) {
  std::vector<Tensor> fitting = kept_;
  std::erase_if(fitting, [&](const Tensor& x) { return !fits(x); });
  if (fitting.empty() || below(6) == 0) return {};
  return coin() ? fitting.back() : fitting[below(std::ssize(fitting))];
}

Tensor Draw::operand(const Needs& needs) {
  Tensor x = recall([](const Tensor& /*any*/) { return true; });
  if (!x.defined()) {
    const int64_t usual_rank = std::min(needs.most_rank, std::max<int64_t>(needs.least_rank, 4));
    x = new_input(shape(between(needs.least_rank, below(8) == 0 ? needs.most_rank : usual_rank)));
  }
  while (x.rank() > needs.most_rank) x = flatten(x, 0, 1);
  while (x.rank() < needs.least_rank) {
    const int64_t axis = between(0, x.rank());
    Shape sizes = x.shape();
    sizes.insert(axis, between(1, 3));
    x = broadcast_to(unsqueeze(x, axis), sizes);
  }
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) > needs.longest_axis) x = slice(x, axis, -needs.longest_axis);
  }
  return arranged(x);
}

Shape Draw::shrunk(Shape shape) {
  for (int64_t& size : shape) size = below(4) == 0 ? 1 : size;
  return coin() ? shape : shape.sub(between(0, shape.rank()), shape.rank());
}

Tensor Draw::shaped(const Shape& shape) {
  Tensor x = recall([&](const Tensor& other) {
    return other.shape() == shape ||
           (other.numel() > 1 &&
            (other.numel() == shape.numel() || detail::broadcasts_to(other.shape(), shape)));
  });
  if (!x.defined()) x = new_input(below(4) == 0 ? shrunk(shape) : shape);
  return arranged(x.numel() == shape.numel() ? reshape(x, shape) : broadcast_to(x, shape));
}

Tensor Draw::partner(const Tensor& x) {
  Shape sizes = shrunk(x.shape());
  for (int64_t axis = 1; axis <= sizes.rank(); ++axis) {
    if (x.size(-axis) != 1 || sizes.numel() * x.numel() >= budget_) continue;
    sizes[sizes.rank() - axis] = between(0, 9) / 3 + below(2);
  }
  return shaped(sizes);
}

Tensor Draw::lengthened(const Tensor& x, int64_t axis, int64_t least) {
  if (x.size(axis) >= least) return x;
  Shape sizes = x.shape();
  sizes[axis < 0 ? axis + x.rank() : axis] = least + below(3);
  return shaped(sizes);
}

Tensor Draw::arranged(const Tensor& x) {
  const int64_t kind = x.rank() == 0 ? 0 : below(6);
  const Shape order = permutation(x.rank());
  const int64_t gap_axis = between(0, x.rank());
  // Whatever reads the gaps gets a value that shows.
  constexpr int filler = 113;
  Tensor result = x;
  if (!setting_.strided) {
    result = contiguous(x);
  } else if (kind == 1) {
    Shape inverse = order;
    for (int64_t axis = 0; axis < x.rank(); ++axis) inverse[order[axis]] = axis;
    result = permute(contiguous(permute(x, order)), inverse);
  } else if (kind == 2) {
    result = select(stack({full_like(x, filler), x}, gap_axis), gap_axis, 1);
  } else if (kind == 3) {
    result = slice(pad(x, 1, 2, {.value = filler}), -1, 1, -2);
  }
  trace_ += fmt::format(" {} by {};", result.shape(), result.strides());
  return result;
}

Tensor Draw::new_input(const Shape& shape) {
  const RandomScope scope({.seed = bits_()});
  if (inputs_used_ == inputs_.size()) inputs_.push_back(randn(shape, {.dtype = DType::float64}));
  Tensor input = inputs_[inputs_used_++];
  keep(input);
  return input;
}

Tensor Draw::plus_new_input(const Tensor& x) { return x + new_input(x.shape()); }

Tensor Draw::random_integers(const Shape& shape, int64_t limit) {
  const RandomScope scope({.seed = bits_()});
  return randint(0, std::max<int64_t>(limit, 1), shape);
}

Tensor Draw::indices(const Shape& shape, int64_t limit) {
  const DType narrow = one_of({DType::uint8, DType::int16, DType::int32, DType::uint64});
  const DType dtype = coin() && limit < 256 ? narrow : DType::int64;
  return arranged(to(astype(random_integers(shape, limit), dtype), setting_.device));
}

Tensor Draw::mask(const Shape& shape) {
  return arranged(to(astype(random_integers(shape, 2), DType::boolean), setting_.device));
}

CsrMatrix Draw::sparse(const Shape& shape) {
  const bool is_repeated = shape.rank() == 3 && coin();
  const int64_t one_in = one_of({1, 2, 2, 3, 8});
  CsrPattern pattern =
      csr_from_dense(random_integers(is_repeated ? shape.sub(1, 3) : shape, one_in) == 0).pattern();
  if (is_repeated) pattern = repeat(pattern, shape[0]);
  trace_ += fmt::format(" {}{};", to_string(pattern), is_repeated ? ", repeated" : "");
  return CsrMatrix(to(pattern, setting_.device), shaped({pattern.nnz()}));
}

void Draw::keep(const Tensor& result) {
  // The other sizes of an empty tensor count too, since a step may fill its empty axis.
  int64_t extent = 1;
  for (const int64_t size : result.shape()) extent *= std::max<int64_t>(size, 1);
  if (extent <= budget_) kept_.push_back(result);
}

std::string Draw::take_trace() { return std::exchange(trace_, {}); }

}  // namespace spool::test
