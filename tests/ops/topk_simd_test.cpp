// topk at the sizes where a device changes its method.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include <spool/ops/concat/concat.h>
#include <spool/ops/create/random.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/index/sort.h>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

/// Compares with a stable sort of each row. A double holds x's elements exactly.
void check_topk(const Tensor& x, std::initializer_list<int64_t> counts, bool largest) {
  const std::vector<double> elements = x.to_vector<double>();
  const int64_t size = x.size(1);
  std::vector<std::vector<int64_t>> orders(x.size(0), std::vector<int64_t>(size));
  for (int64_t row = 0; row < x.size(0); ++row) {
    const double* const own = elements.data() + row * size;
    std::iota(orders[row].begin(), orders[row].end(), 0);
    std::ranges::stable_sort(orders[row], [&](int64_t a, int64_t b) {
      if (largest) std::swap(a, b);
      return own[a] < own[b] || (std::isnan(own[b]) && !std::isnan(own[a]));
    });
  }
  for (const int64_t k : counts) {
    CAPTURE(x.shape(), x.dtype(), k, largest);
    std::vector<int64_t> expected;
    for (const auto& order : orders)
      expected.insert(expected.end(), order.begin(), order.begin() + k);
    CHECK_THAT(topk(x, k, {.largest = largest}).indices, equals(tensor(expected, {x.size(0), k})));
  }
}

/// A few values with many ties, among them both zeros, the infinities and NaN.
Tensor crowded(const Shape& shape, DType dtype) {
  const std::vector<double> choices{nan, -nan, inf, -inf, 0.0, -0.0, 1, -1};
  std::vector<double> elements;
  for (const int64_t i : randint(0, 8, shape).to_vector<int64_t>()) elements.push_back(choices[i]);
  return values(elements, shape, dtype);
}

TEST_CASE("topk of many short rows keeps the order of ties and NaN") {
  const bool largest = GENERATE(true, false);
  for (const DType dtype : {DType::float32, DType::float64}) {
    check_topk(crowded({300, 3}, dtype), {1, 2, 3}, largest);
    check_topk(crowded({37, 40}, dtype), {1, 32, 33}, largest);
    check_topk(crowded({3, 512}, dtype), {5, 32, 100}, largest);
    check_topk(crowded({3, 513}, dtype), {8, 9, 256, 257}, largest);
    check_topk(normal({5, 1500}, dtype), {1, 8, 50}, largest);
  }
}

TEST_CASE("topk of long rows keeps the order of ties and NaN") {
  const bool largest = GENERATE(true, false);
  check_topk(crowded({1, 40'001}, DType::float32), {1, 8, 9, 6000}, largest);
  check_topk(normal({1, 17'000}, DType::float32), {3, 2049}, largest);
  check_topk(crowded({2, 17'000}, DType::float64), {100, 2100}, largest);
  check_topk(normal({2, 17'000}), {300}, largest);
}

TEST_CASE("topk finds the integers whose keys are the first and the last") {
  const bool largest = GENERATE(true, false);
  const Tensor is_low = normal({2, 700}) < (largest ? 2.5 : -2.5);
  check_topk(where(is_low, INT64_MIN, INT64_MAX), {8, 40}, largest);
  check_topk(to(randint(-300, 300, {2, 700}), device()), {8, 40}, largest);
}

TEST_CASE("topk is right in any order of the elements, on every SIMD target") {
  const Tensor ramp = arange(3000, {.device = device()});
  on_every_target([&] {
    for (const DType dtype : {DType::float32, DType::float64, DType::int64}) {
      // The last has its large elements in few groups, so the first bound is far too loose.
      const Tensor rows = stack({ramp, 0 - ramp, ramp * 0, remainder(ramp * 7919, 3001),
                                 where(remainder(ramp, 16) < 2, ramp + 3000, ramp)});
      for (const bool largest : {true, false}) {
        check_topk(astype(rows, dtype), {1, 8, 33, 750}, largest);
        check_topk(astype(normal({50, 9}) * 3, dtype), {1, 2}, largest);
      }
    }
  });
}

TEST_CASE("many threads share topk of a few long rows") {
  const Threads threads(GENERATE(9, 64));
  check_topk(to(crowded({1, 700'001}, DType::float32), Device::cpu()), {1, 100, 170'000}, true);
  check_topk(randn({2, 300'000}, {.dtype = DType::float64}), {7, 20'000}, false);
}

}  // namespace
}  // namespace spool::test
