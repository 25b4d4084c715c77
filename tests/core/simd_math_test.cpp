// The vector maths against <cmath>, and the elementwise vector rows against the portable ones, on
// every Highway target that this build has and this processor runs.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <string_view>
#include <vector>

#define HWY_TARGET_INCLUDE "core/simd_math_test.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// Replaces each of `count` values, a whole number of vectors, by the named function of it.
template <class T>
void apply(std::string_view name, T* values, std::size_t count) {
  const hn::ScalableTag<T> d;
  const auto each = [&](hn::Vec<decltype(d)> (*function)(decltype(d), hn::Vec<decltype(d)>))
                        HWY_ATTR {
                          for (std::size_t i = 0; i < count; i += hn::Lanes(d)) {
                            hn::StoreU(function(d, hn::LoadU(d, values + i)), d, values + i);
                          }
                        };
  if (name == "exp") each(simd::exp);
  if (name == "expm1") each(simd::expm1);
  if (name == "log") each(simd::log);
  if (name == "log1p") each(simd::log1p);
  if (name == "tanh") each(simd::tanh);
  if (name == "sigmoid") each(simd::sigmoid);
  if (name == "erf") each(simd::erf);
}

void apply_single(std::string_view name, float* x, std::size_t count) { apply(name, x, count); }
void apply_double(std::string_view name, double* x, std::size_t count) { apply(name, x, count); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include <fmt/format.h>

#include <spool/core/layout.h>
#include <spool/ops/elementwise/cpu/rows.h>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace spool::detail {
namespace {

HWY_EXPORT(apply_single);
HWY_EXPORT(apply_double);

/// Both signs of: the special values, several values in every binade, and an even sweep of the
/// range in which exp is finite and not zero. Their number suits any vector.
template <class T>
std::vector<T> arguments() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> all;
  const auto add = [&](T size) { all.insert(all.end(), {size, -size}); };
  for (const T size : {T(0), Limits::max(), Limits::infinity(), Limits::quiet_NaN()}) add(size);
  for (int power = Limits::min_exponent - Limits::digits; power < Limits::max_exponent; ++power) {
    for (const T digits : {T(1), T(1.2345678912345), T(1.41421356), 2 - Limits::epsilon()}) {
      add(std::ldexp(digits, power));
    }
  }
  const T reach = 1 - std::log(Limits::denorm_min());
  for (int step = 0; step < 4000; ++step) {
    add(reach * T(step) / 3999);
    add(5 * T(step) / 3999);
  }
  all.resize(ceil_div(all.size(), 64) * 64);
  return all;
}

/// The error in units of epsilon times `size`; infinite if a special value or a zero's sign is
/// wrong.
template <class T>
double error_of(T actual, long double exact, T size = 0) {
  using Limits = std::numeric_limits<T>;
  const auto rounded = static_cast<T>(exact);
  if (std::isnan(rounded) && std::isnan(actual)) return 0;
  if (actual == rounded) return std::signbit(actual) == std::signbit(rounded) ? 0 : test::inf;
  if (!std::isfinite(actual) || !std::isfinite(rounded)) return test::inf;
  const T scale = std::fmax(std::fmax(std::abs(rounded), size), Limits::min());
  return static_cast<double>(std::abs(actual - exact) / scale / Limits::epsilon());
}

template <class T>
void check_function(std::string_view name, long double (*exact)(long double), double epsilons) {
  const std::vector<T> x = arguments<T>();
  std::vector<T> y = x;
  if constexpr (sizeof(T) == 4) {
    HWY_DYNAMIC_DISPATCH(apply_single)(name, y.data(), y.size());
  } else {
    HWY_DYNAMIC_DISPATCH(apply_double)(name, y.data(), y.size());
  }
  double worst = 0;
  std::size_t at = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double error = error_of(y[i], exact(x[i]));
    if (error > worst) at = i;
    worst = std::fmax(worst, error);
  }
  INFO(fmt::format("{}({}) in {} is {}", name, x[at], to_string(dtype_of<T>), y[at]));
  CHECK(worst <= epsilons);
}

TEST_CASE("The vector maths agrees with <cmath> over the whole range") {
  const auto check_both = [](std::string_view name, long double (*exact)(long double),
                             double epsilons) {
    check_function<float>(name, exact, epsilons);
    check_function<double>(name, exact, epsilons);
  };
  test::on_every_target([&] {
    check_both("exp", std::exp, 1);
    check_both("expm1", std::expm1, 2);
    check_both("log", std::log, 2);
    check_both("log1p", std::log1p, 3);
    check_both("tanh", std::tanh, 2);
    check_both("sigmoid", [](long double x) { return 1 / (1 + std::exp(-x)); }, 2);
    check_both("erf", std::erf, 2);
  });
}

cpu::RowTable rows_for_target() {
  cpu::RowTable table;
  cpu::add_portable_rows(table);
  cpu::add_simd_rows(table);
  return table;
}

/// Runs both rows on every combination of some awkward operands.
template <class T, class Result>
void check_row(RowKernel row, RowKernel portable) {
  std::vector<T> awkward = {T(test::nan)};
  for (const double size : {0., 1e-40, 0.3, 0.5, 1., 2.5, 3., 30., 1e30, test::inf}) {
    awkward.insert(awkward.end(), {T(size), T(-size)});
  }
  std::vector<T> a;
  std::vector<T> b;
  std::vector<T> c;
  for (const T first : awkward) {
    for (const T second : awkward) {
      for (const T third : {T(-0.), T(0.75), T(test::nan)}) {
        a.push_back(first);
        b.push_back(second);
        c.push_back(third);
      }
    }
  }
  const std::int64_t count = std::ssize(a);
  std::vector<Result> expected(count);
  std::vector<Result> actual(count);
  portable(expected.data(), a.data(), b.data(), c.data(), count);
  row(actual.data(), a.data(), b.data(), c.data(), count);

  std::string wrong;
  for (std::int64_t i = 0; i < count; ++i) {
    // Where a factor cancels, the error follows the first operand and not the result.
    const T size = std::isfinite(a[i]) ? std::abs(a[i]) : 0;
    // A row of one element is all tail. It must give the same bits, and write no others.
    Result alone[2] = {0, 7};
    row(alone, &a[i], &b[i], &c[i], 1);
    if (error_of<T>(actual[i], expected[i], size) > 4 || error_of<T>(alone[0], actual[i]) > 0 ||
        alone[1] != 7) {
      wrong += fmt::format("({}, {}, {}) gives {}, and alone {}, not {}\n", a[i], b[i], c[i],
                           actual[i], alone[0], expected[i]);
    }
  }
  INFO(wrong.substr(0, 1000));
  CHECK(wrong.empty());
}

/// Over the whole range, which for the second of two operands is taken in another order.
template <class F, class T = float>
void check_everywhere(const cpu::RowTable& table, const char* name, double epsilons = 2) {
  using Exact = std::conditional_t<sizeof(T) == 4, double, long double>;
  std::vector<T> a = arguments<T>();
  // Where the reduction of an angle cancels, and where a quotient rounds up to a whole number.
  for (int i = 1; i < 2000; ++i) a.insert(a.end(), {T(std::numbers::pi / 2 * i * i), T(i) / 10});
  std::vector<T> b = a;
  for (std::size_t i = 0; i < a.size(); ++i) b[i] = a[i * 7919 % a.size()];
  std::fill(b.end() - 1000, b.end(), T(0.1));
  std::vector<T> y = a;
  table.at(function_of<F>, dtype_of<T>).kernel(y.data(), a.data(), b.data(), nullptr, y.size());
  std::string wrong;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (error_of(y[i], fn::evaluate<F, Exact>(a[i], b[i], 0)) <= epsilons) continue;
    wrong += fmt::format("{}({}, {}) is not {}\n", name, a[i], b[i], y[i]);
  }
  INFO(wrong.substr(0, 1000));
  CHECK(wrong.empty());
}

TEST_CASE("The rarer rows of doubles agree with <cmath> over the whole range") {
  test::on_every_target([] {
    using namespace fn;
    const cpu::RowTable table = rows_for_target();
    check_everywhere<Sin, double>(table, "sin");
    check_everywhere<Cos, double>(table, "cos");
    check_everywhere<Tan, double>(table, "tan", 3);
    check_everywhere<Asin, double>(table, "asin", 3);
    check_everywhere<Acos, double>(table, "acos", 3);
    check_everywhere<Pow, double>(table, "pow", 1);
    check_everywhere<Atan2, double>(table, "atan2", 3);
    check_everywhere<Hypot, double>(table, "hypot");
    check_everywhere<Log2, double>(table, "log2");
    check_everywhere<Sinh, double>(table, "sinh", 3);
    check_everywhere<Cosh, double>(table, "cosh");
    check_everywhere<Remainder, double>(table, "remainder", 0.51);
    // Far in the tail, rounding the argument costs its square, which reaches 1400, in any formula.
    check_everywhere<Gelu, double>(table, "gelu", 2000);
  });
}

TEST_CASE("pow of doubles keeps its last digit for any exponent, and is exact where it can be") {
  std::vector<double> bases;
  std::vector<double> exponents;
  const auto add = [&](double base, double exponent) {
    bases.push_back(base);
    exponents.push_back(exponent);
  };
  for (int base = 2; base < 300; ++base) {
    for (int n = 0; n * std::log2(base) < 53; ++n) add(n % 3 == 0 ? -base : base, n);
    add(base * base, 1.5);
    add(base / 7.0, 1);
  }
  for (int n = -1074; n < 1024; ++n) add(2, n);
  const std::size_t exact_count = bases.size();
  // Results from those that underflow to those that overflow.
  for (int i = 0; i < 20000; ++i) {
    const double log_of_base = std::sin(i + 1) * std::pow(10.0, 2 - i % 12);
    add(std::exp(log_of_base), 760 * std::sin(i * 0.37) / log_of_base);
  }
  test::on_every_target([&] {
    std::vector<double> y = bases;
    rows_for_target()
        .at(function_of<fn::Pow>, DType::float64)
        .kernel(y.data(), bases.data(), exponents.data(), nullptr, std::ssize(y));
    std::string wrong;
    for (std::size_t i = 0; i < y.size(); ++i) {
      const long double exact = std::pow(static_cast<long double>(bases[i]), exponents[i]);
      if (error_of(y[i], exact) <= (i < exact_count ? 0 : 0.8)) continue;
      wrong += fmt::format("pow({}, {}) is not {}\n", bases[i], exponents[i], y[i]);
    }
    INFO(wrong.substr(0, 1000));
    CHECK(wrong.empty());
  });
}

TEST_CASE("The float rows of gelu and its slope keep their digits wherever they are normal") {
  std::vector<float> x;
  for (int i = -13 * 1024; i <= 16 * 1024; ++i) x.push_back(static_cast<float>(i) / 1023.9F);
  const std::vector<float> ones(x.size(), 1);
  test::on_every_target([&] {
    using namespace fn;
    const cpu::RowTable table = rows_for_target();
    std::vector<float> y = x;
    std::vector<float> slope = x;
    table.at(function_of<Gelu>, DType::float32)
        .kernel(y.data(), x.data(), nullptr, nullptr, std::ssize(x));
    table.at(function_of<GeluBackward>, DType::float32)
        .kernel(slope.data(), ones.data(), x.data(), nullptr, std::ssize(x));
    double worst = 0;
    double worst_slope = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double at = x[i];
      // In the lower tail, one rounding of x changes the result by x^2 roundings.
      const double unit = 0x1p-23 * (at < 0 ? 1 + at * at / 2 : 1);
      const double value = Gelu::of(at);
      const double exact_slope = GeluBackward::of(1.0, at);
      // The slope is a difference, which passes through zero.
      const double slope_size = std::max(std::abs(exact_slope), normal_distribution(at));
      if (at != 0) worst = std::max(worst, std::abs(y[i] / value - 1) / unit);
      worst_slope = std::max(worst_slope, std::abs(slope[i] - exact_slope) / slope_size / unit);
    }
    CHECK(worst < 4);
    CHECK(worst_slope < 4);
  });
}

TEST_CASE("The rarer rows of floats agree with <cmath> over the whole range") {
  test::on_every_target([] {
    using namespace fn;
    const cpu::RowTable table = rows_for_target();
    check_everywhere<Sin>(table, "sin");
    check_everywhere<Cos>(table, "cos");
    check_everywhere<Tan>(table, "tan");
    check_everywhere<Asin>(table, "asin");
    check_everywhere<Acos>(table, "acos");
    check_everywhere<Atan>(table, "atan");
    check_everywhere<Atan2>(table, "atan2");
    check_everywhere<Hypot>(table, "hypot");
    check_everywhere<Log2>(table, "log2");
    check_everywhere<Log10>(table, "log10");
    check_everywhere<Sinh>(table, "sinh");
    check_everywhere<Cosh>(table, "cosh");
    check_everywhere<Erfc>(table, "erfc", 1);
    check_everywhere<Pow>(table, "pow");
    check_everywhere<FloorDivide>(table, "floor_divide");
    check_everywhere<Remainder>(table, "remainder");
  });
}

/// Widens every bit pattern, and narrows each value, the floats beside it and the ties around it.
template <class Half>
void check_conversions(const cpu::RowTable& table) {
  const auto dtype = static_cast<int>(dtype_of<Half>);
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  std::vector<float> wide(patterns.size());
  table.widen[dtype](wide.data(), patterns.data(), nullptr, nullptr, wide.size());

  std::int64_t wrong = 0;
  std::vector<float> near = {std::numeric_limits<float>::max()};
  const std::uint32_t tie = std::same_as<Half, Float16> ? 1 << 12 : 1 << 15;
  for (const std::uint16_t pattern : patterns) {
    wrong += error_of(wide[pattern], static_cast<float>(std::bit_cast<Half>(pattern))) > 0;
    for (const std::uint32_t extra : {0U, tie - 1, tie, tie + 1}) {
      near.push_back(std::bit_cast<float>(std::bit_cast<std::uint32_t>(wide[pattern]) + extra));
    }
  }
  std::vector<Half> narrow(near.size());
  table.narrow[dtype](narrow.data(), near.data(), nullptr, nullptr, near.size());
  for (std::size_t i = 0; i < near.size(); ++i) {
    wrong += error_of(static_cast<float>(narrow[i]), static_cast<float>(Half(near[i]))) > 0;
  }
  CHECK(wrong == 0);
}

TEST_CASE("The rows convert the 16-bit floats as a cast does") {
  test::on_every_target([] {
    const cpu::RowTable table = rows_for_target();
    check_conversions<Float16>(table);
    check_conversions<BFloat16>(table);
  });
}

/// On every bit pattern, against the float row between the two conversions.
void check_half_row(const cpu::RowTable& table, const cpu::Row& row, int dtype) {
  constexpr std::int64_t count = 1 << 16;
  std::vector<std::uint16_t> a(count);
  std::iota(a.begin(), a.end(), 0);
  std::vector<std::uint16_t> b = a;
  for (std::uint16_t& pattern : b) pattern *= 7919;
  const auto widened = [&](const std::vector<std::uint16_t>& patterns) {
    std::vector<float> wide(count);
    table.widen[dtype](wide.data(), patterns.data(), nullptr, nullptr, count);
    return wide;
  };
  std::vector<float> wide(count);
  row.kernel(wide.data(), widened(a).data(), widened(b).data(), nullptr, count);
  std::vector<std::uint16_t> expected(count);
  table.narrow[dtype](expected.data(), wide.data(), nullptr, nullptr, count);
  row.on_halves(a.data(), a.data(), b.data(), nullptr, count);
  CHECK(std::ranges::equal(widened(a), widened(expected),
                           [](float x, float y) { return error_of(x, y) == 0; }));
}

TEST_CASE("The rows on 16-bit floats agree with those that convert first") {
  test::on_every_target([] {
    const cpu::RowTable table = rows_for_target();
    for (int function = 0; function < fn::AllFunctions::size; ++function) {
      INFO("function " << function << " of AllFunctions");
      for (int dtype = 0; dtype < dtype_count; ++dtype) {
        const cpu::Row& row = table.rows[function][dtype];
        if (row.on_halves != nullptr) check_half_row(table, row, dtype);
      }
    }
  });
}

template <class... F>
bool is_predicate(int function, fn::List<F...> /*functions*/) {
  return ((function_of<F>.index == function && F::is_predicate) || ...);
}

TEST_CASE("Each vector row of the elementwise ops agrees with its portable row") {
  cpu::RowTable portable;
  cpu::add_portable_rows(portable);
  test::on_every_target([&] {
    const cpu::RowTable table = rows_for_target();
    for (int function = 0; function < fn::AllFunctions::size; ++function) {
      INFO("function " << function << " of AllFunctions");
      const auto check = [&]<class T>(T) {
        const auto dtype = static_cast<int>(dtype_of<T>);
        const RowKernel row = table.rows[function][dtype].kernel;
        const RowKernel plain = portable.rows[function][dtype].kernel;
        if (row == plain) return;
        if (is_predicate(function, fn::AllFunctions()))
          return check_row<T, std::uint8_t>(row, plain);
        check_row<T, T>(row, plain);
      };
      check(float());
      check(double());
    }
  });
}

}  // namespace
}  // namespace spool::detail
#endif
