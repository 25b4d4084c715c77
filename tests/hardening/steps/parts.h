// The lists of steps, and what they share.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>

#include "hardening/steps.h"

#define STEP(function, ...) \
  Step { #function, function, __VA_ARGS__ }

namespace spool::test::steps {

std::vector<Step> moving_list();
std::vector<Step> arithmetic_list();
std::vector<Step> layer_list();
std::vector<Step> matrix_list();

using std::int64_t;
using Tensors = std::vector<Tensor>;

inline int64_t from_front(int64_t axis, const Tensor& x) {
  return axis < 0 ? axis + x.rank() : axis;
}

inline Shape with_size(const Tensor& x, int64_t axis, int64_t size) {
  Shape shape = x.shape();
  shape[from_front(axis, x)] = size;
  return shape;
}

inline Shape joined(Shape first, const Shape& second) {
  for (const int64_t size : second) first.push_back(size);
  return first;
}

/// An operand and one of its axes, which has at least `least` entries.
inline std::pair<Tensor, int64_t> along_axis(Draw& d, int64_t least = 0) {
  const Tensor x = d.operand({.least_rank = 1});
  const int64_t axis = d.axis(x);
  return {d.lengthened(x, axis, least), axis};
}

inline Tensor matrices(Draw& d) { return d.operand({.least_rank = 2, .longest_axis = 300}); }

/// Not above 1 in magnitude; and above 1/2, to at most 3/2.
inline Tensor bounded(Draw& d, const Tensor& x) { return d.arranged(0.9 * sin(x)); }
inline Tensor positive(Draw& d, const Tensor& x) { return d.arranged(0.5 + sigmoid(x)); }

}  // namespace spool::test::steps
