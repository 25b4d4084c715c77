// The ops of two and three operands: values, broadcasting, promotion and in-place writes.
#include <spool/ops/elementwise/arithmetic.h>

#include <algorithm>
#include <iterator>

#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "ops/elementwise/reference.h"

namespace spool::test {
namespace {

using enum DType;
using BinaryOp = Tensor (*)(const Operand&, const Operand&);

constexpr DType all_dtypes[] = {boolean, uint8,    int16,   int32,   int64,     uint32,    uint64,
                                float16, bfloat16, float32, float64, complex64, complex128};

template <class Result, class Argument = double>
struct Binary {
  const char* name;
  BinaryOp op;
  Result (*formula)(Argument, Argument);
};

double floored_remainder(double a, double b) {
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

const Binary<double> real_ops[] = {
    {"add", add, [](double a, double b) { return a + b; }},
    {"subtract", subtract, [](double a, double b) { return a - b; }},
    {"multiply", multiply, [](double a, double b) { return a * b; }},
    {"divide", divide, [](double a, double b) { return a / b; }},
    {"floor_divide", floor_divide, [](double a, double b) { return std::floor(a / b); }},
    {"remainder", remainder, floored_remainder},
    {"pow", pow, std::pow},
    {"maximum", maximum, [](double a, double b) { return std::isnan(b) ? b : std::max(a, b); }},
    {"minimum", minimum, [](double a, double b) { return std::isnan(b) ? b : std::min(a, b); }},
    {"atan2", atan2, std::atan2},
    {"hypot", hypot, std::hypot},
};

const Binary<bool> comparisons[] = {
    {"equal", equal, [](double a, double b) { return a == b; }},
    {"not_equal", not_equal, [](double a, double b) { return a != b; }},
    {"less", less, [](double a, double b) { return a < b; }},
    {"less_equal", less_equal, [](double a, double b) { return a <= b; }},
    {"greater", greater, [](double a, double b) { return a > b; }},
    {"greater_equal", greater_equal, [](double a, double b) { return a >= b; }},
};

Tensor flags(const std::vector<double>& bits) { return values(bits, boolean); }

Tensor longs(const std::vector<std::int64_t>& elements) { return to(tensor(elements), device()); }

/// The gradients of the sum of op's result.
void check_gradients(BinaryOp op, const std::vector<double>& a, const std::vector<double>& b,
                     const std::vector<double>& for_a, const std::vector<double>& for_b) {
  const Tensors in = {leaf(a), leaf(b)};
  const Tensors found = grad(sum(op(in[0], in[1])), in);
  CHECK_THAT(found[0], close_to(values(for_a)));
  CHECK_THAT(found[1], close_to(values(for_b)));
}

TEST_CASE("Binary ops match their formulas, for tensors and numbers") {
  // No two are equal and no quotient is near a whole number, in any precision.
  const Tensor a = values({0.375, 0.875, 1.625, 2.125, 2.875, 1.125}, {2, 1, 3});
  const Tensor b = values({0.75, -1.25, 1.5, -0.5}, {4, 1});
  for (const Binary<double>& f : real_ops) {
    INFO(f.name);
    check_op({.op = [&](const Tensors& x) { return f.op(x[0], x[1]); },
              .inputs = {a, b},
              .reference = pointwise(f.formula)});
    check_op({.op = [&](const Tensors& x) { return f.op(x[0], 1.75); },
              .inputs = {a},
              .reference = pointwise([&](double x) { return f.formula(x, 1.75); })});
    check_op({.op = [&](const Tensors& x) { return f.op(1.375, x[0]); },
              .inputs = {b},
              .reference = pointwise([&](double x) { return f.formula(1.375, x); })});
  }
}

TEST_CASE("Binary ops are right on every pair of edge values") {
  const Tensor row = values(edge_values());
  const Tensor column = reshape(row, {-1, 1});
  for (const DType dtype : {float32, float64}) {
    const Tensor a = astype(column, dtype);
    const Tensor b = astype(row, dtype);
    for (const Binary<double>& f : real_ops) {
      INFO(f.name);
      if (f.op != floor_divide) check_rounded(f.op(a, b), pointwise(f.formula)({a, b}), 4);
    }
    for (const Binary<bool>& f : comparisons) {
      INFO(f.name);
      CHECK_THAT(f.op(a, b), equals(pointwise(f.formula)({a, b})));
    }
  }
  // 1 / 0.1 rounds up to 10, though 0.1 goes into 1 only 9 times.
  check_rounded(
      floor_divide(values({1, 1, 1, -1, inf, 0, -6}), values({0.1, 0, inf, inf, 2, -3, 3})),
      values({9, inf, 0, -1, nan, -0., -2}), 0);
}

TEST_CASE("Complex arithmetic, also with a real operand") {
  const Binary<Complex, Complex> complex_ops[] = {
      {"add", add, [](Complex a, Complex b) { return a + b; }},
      {"subtract", subtract, [](Complex a, Complex b) { return a - b; }},
      {"multiply", multiply, [](Complex a, Complex b) { return a * b; }},
      {"divide", divide, [](Complex a, Complex b) { return a / b; }},
      {"pow", pow, [](Complex a, Complex b) { return std::pow(a, b); }},
  };
  const Tensor z = normal({2, 3}, complex128);
  const Complex number(0.5, -1.5);
  for (const auto& f : complex_ops) {
    INFO(f.name);
    for (const Tensor& other : {normal({3}, complex128), normal({2, 1})}) {
      check_op({.op = [&](const Tensors& x) { return f.op(x[0], x[1]); },
                .inputs = {z, other},
                .reference = pointwise<Complex>(f.formula)});
    }
    check_op({.op = [&](const Tensors& x) { return f.op(x[0], number) + f.op(number, x[0]); },
              .inputs = {z},
              .reference = pointwise<Complex>(
                  [&](Complex x) { return f.formula(x, number) + f.formula(number, x); })});
  }
  CHECK_THAT(z == conj(conj(z)), equals(ones({2, 3}, {.dtype = boolean})));
  CHECK_THAT(z != conj(z), equals(ones({2, 3}, {.dtype = boolean})));
  CHECK_THROWS_WITH(z < z, mentions({"less", "real", "complex128"}));
  CHECK_THROWS_WITH(maximum(z, 0), mentions({"maximum", "real", "complex128"}));
}

TEST_CASE("pow with each exponent that has a shortcut") {
  const Tensor x = distinct({7}) + 2.5;
  for (const double power : {0., 1., 2., 3., -1., -2., 0.5, -0.5}) {
    CAPTURE(power);
    check_op({.op = [=](const Tensors& in) { return pow(in[0], power); },
              .inputs = {x},
              .reference = pointwise([=](double base) { return std::pow(base, power); })});
  }
  CHECK(pow(x, 1).raw_data() != x.raw_data());
  CHECK_THAT(pow(values({4}, int32), 0.5), equals(values({2}, float32)));
}

TEST_CASE("Gradients at ties, NaN and the origin") {
  check_gradients(maximum, {1, 2, nan, 1}, {1, 1, 1, nan}, {0.5, 1, 1, 1}, {0.5, 0, 1, 1});
  check_gradients(minimum, {1, 2}, {1, 1}, {0.5, 0}, {0.5, 1});
  check_gradients(pow, {0, 0, 0, 0, -2}, {0, 1, 2, -1, 2}, {0, 1, 0, -inf, -4},
                  {0, 0, 0, -inf, nan});
  check_gradients(hypot, {0, 3e200}, {0, 4e200}, {0, 0.6}, {0, 0.8});
  check_gradients(atan2, {0, 1}, {0, 1}, {0, 0.5}, {0, -0.5});
}

TEST_CASE("An operand that is given twice receives both gradients") {
  check_op({.op = [](const Tensors& x) { return (x[0] * x[0] + x[0]) / x[0] - x[0] * 2; },
            .inputs = {distinct({6}) + 3},
            .reference = pointwise([](double x) { return 1 - x; })});
}

TEST_CASE("The operators are the named ops") {
  const Tensor a = values({1, 2, 4});
  const Tensor b = values({4, 2, 1});
  CHECK_THAT((a + b) * (a - b) / b, equals(values({-3.75, 0, 15})));
  CHECK_THAT(1 + (8 / a) * (5 - a) + 2 * a, equals(values({35, 17, 11})));
  for (const Tensor& y : {a < b, a<2, 2> a}) CHECK_THAT(y, equals(flags({1, 0, 0})));
  for (const Tensor& y : {a <= b, a <= 2, 2 >= a}) CHECK_THAT(y, equals(flags({1, 1, 0})));
  for (const Tensor& y : {a > b, a > 2, 2 < a}) CHECK_THAT(y, equals(flags({0, 0, 1})));
  for (const Tensor& y : {a >= b, a >= 2, 2 <= a}) CHECK_THAT(y, equals(flags({0, 1, 1})));
  for (const Tensor& y : {a == b, a == 2, 2 == a}) CHECK_THAT(y, equals(flags({0, 1, 0})));
  for (const Tensor& y : {a != b, a != 2, 2 != a}) CHECK_THAT(y, equals(flags({1, 0, 1})));
}

TEST_CASE("Broadcasting stretches axes of size 1, and sums their gradients") {
  const Shape pairs[][2] = {{{}, {}},
                            {{}, {2, 3}},
                            {{1}, {1, 1}},
                            {{3, 1}, {1, 4}},
                            {{2, 0}, {1}},
                            {{0, 1}, {3}},
                            {{5}, {2, 1, 5}},
                            {{2, 1, 2, 1, 2, 1, 2}, {2, 1, 2, 1, 2, 1, 2, 1}},
                            {{2, 1, 2, 1, 2, 1, 2}, {1, 2, 1, 2, 1, 2, 1}}};
  for (const auto& [first, second] : pairs) {
    INFO(first << " and " << second);
    check_op({.op = [](const Tensors& x) { return x[0] * x[1] - x[1]; },
              .inputs = {normal(first), normal(second)},
              .reference = pointwise([](double a, double b) { return a * b - b; }),
              .order = 1,
              .half = false});
  }
  CHECK_THROWS_WITH(normal({2, 3}) + normal({2}), mentions({"add", "[2, 3]", "[2]"}));
  CHECK_THROWS_WITH(normal({0}) * normal({2}), mentions({"multiply", "[0]", "[2]"}));
}

TEST_CASE("Every layout is read rightly, across blocks, threads and unaligned starts") {
  const DType dtype = GENERATE(uint8, float16, float32, int64, complex128);
  const std::int64_t columns = GENERATE(3, 144, 1301);
  const std::int64_t rows = (is_emulated() ? 1400 : 24'000) / columns + 1;
  const auto draw = [&](const Shape& shape) {
    return to(astype(randint(0, 10, shape), dtype), device());
  };
  const Tensor whole = draw({3, rows, columns});
  const Tensor others[] = {
      draw({3, rows, columns}),
      draw({columns}),
      draw({rows, 1}),
      draw({3, 1, columns}),
      draw({3, 1, 1}),
      transpose(draw({3, columns, rows})),
      slice(draw({3, rows, columns + 1}), 2, 1),
      slice(draw({rows, 2 * columns}), 1, 0, 2 * columns, 2),
      reshape(slice(draw({3 * rows * columns + 1}), 0, 1), whole.shape()),
  };
  const std::vector<std::int32_t> own = whole.to_vector<std::int32_t>();
  for (const Tensor& other : others) {
    INFO(dtype << ' ' << other.shape() << " with strides " << other.strides());
    std::vector<std::int32_t> products = stretched<std::int32_t>(other, whole.shape());
    std::vector<std::int32_t> chosen = products;
    for (std::size_t i = 0; i < own.size(); ++i) {
      chosen[i] = products[i] == 3 ? 7 : own[i];
      products[i] *= own[i];
    }
    CHECK(bool((whole * other).to_vector<std::int32_t>() == products));
    CHECK(bool(where(other == 3, 7, whole).to_vector<std::int32_t>() == chosen));
  }
}

TEST_CASE("Broadcasting and in-place writes pass 2^31 elements", "[.huge]") {
  constexpr std::int64_t columns = (std::int64_t{1} << 30) + 1;
  const Tensor row = zeros({columns}, {.dtype = uint8, .device = device()});
  assign(slice(row, 0, -1), 5);
  const Tensor y = row + values({1, 2}, {2, 1}, uint8);
  y *= 2;
  CHECK_THAT(slice(y, 1, -2), equals(values({2, 12, 4, 14}, {2, 2}, uint8)));
}

TEST_CASE("dtypes promote as in PyTorch") {
  // Each dtype is a letter, in the order of `dtypes`. A row has the results of one tensor with axes
  // beside tensors with axes, beside tensors of rank 0, and beside true, 1, 1.5 and i. They are
  // torch.result_type's, with complex64 in place of its complex32.
  constexpr std::string_view letters = "?BsilhbfdFD";
  constexpr DType dtypes[] = {boolean,  uint8,   int16,   int32,     int64,     float16,
                              bfloat16, float32, float64, complex64, complex128};
  constexpr std::string_view table[] = {
      "?BsilhbfdFD ?BsilhbfdFD ?lfF", "BBsilhbfdFD BBBBBhbfdFD BBfF",
      "sssilhbfdFD ssssshbfdFD ssfF", "iiiilhbfdFD iiiiihbfdFD iifF",
      "lllllhbfdFD lllllhbfdFD llfF", "hhhhhhffdFD hhhhhhhhhFF hhhF",
      "bbbbbfbfdFD bbbbbbbbbFF bbbF", "ffffffffdFD fffffffffFF fffF",
      "dddddddddDD dddddddddDD dddD", "FFFFFFFFDFD FFFFFFFFFFF FFFF",
      "DDDDDDDDDDD DDDDDDDDDDD DDDD"};
  for (std::size_t row = 0; row < std::size(dtypes); ++row) {
    const Tensor x = values({1, 1}, dtypes[row]);
    std::string found;
    const auto note = [&](const Operand& other) {
      const DType dtype = add(x, other).dtype();
      CHECK(multiply(other, x).dtype() == dtype);
      found += letters[std::find(std::begin(dtypes), std::end(dtypes), dtype) - dtypes];
    };
    for (const Shape& shape : {Shape{1}, Shape{}}) {
      for (const DType other : dtypes) note(values({1}, shape, other));
      found += ' ';
    }
    for (const Scalar number : {Scalar(true), Scalar(1), Scalar(1.5), Scalar(Complex(0, 1))}) {
      note(number);
    }
    CHECK(found == table[row]);
  }
  CHECK((values({1}, Shape{}, float32) + values({1}, Shape{}, float64)).dtype() == float64);
  CHECK_THAT(values({4e9}, uint32) + values({-1}, int16), equals(longs({3'999'999'999})));
  CHECK_THROWS_WITH(values({1}, uint64) + longs({1}), mentions({"add", "uint64", "int64"}));
}

TEST_CASE("A promoted operand receives a gradient of its own dtype") {
  const Tensor narrow = values({1, 2}, float16).set_requires_grad(true);
  const Tensor wide = leaf({3, 4});
  const Tensors found = grad(sum(narrow * wide * longs({2, 10})), {narrow, wide});
  CHECK_THAT(found[0], equals(values({6, 40}, float16)));
  CHECK_THAT(found[1], equals(values({2, 20})));
}

TEST_CASE("A number is not rounded to a 16-bit tensor's dtype before the arithmetic") {
  CHECK_THAT(values({0.5}, float16) * 1e5, equals(values({5e4}, float16)));
  CHECK_THAT(values({4096}, float16) / 131072, equals(values({0.03125}, float16)));
}

TEST_CASE("Every dtype has its arithmetic, comparisons and selection") {
  for (const DType dtype : all_dtypes) {
    CAPTURE(dtype);
    const Tensor a = values({0, 1, 7, 9}, dtype);
    const Tensor b = values({0, 0, 2, 9}, dtype);
    const Tensor mask = flags({1, 0, 1, 0});
    CHECK_THAT(a + b, equals(values({0, 1, 9, 18}, dtype)));
    CHECK_THAT(a * b, equals(values({0, 0, 14, 81}, dtype)));
    CHECK_THAT(mask * a, equals(values({0, 0, 7, 0}, dtype)));
    CHECK_THAT(where(mask, a, b), equals(values({0, 0, 7, 9}, dtype)));
    CHECK_THAT(logical_and(a, b), equals(flags({0, 0, 1, 1})));
    CHECK_THAT(logical_or(b, mask), equals(flags({1, 0, 1, 1})));
    CHECK_THAT(logical_not(a), equals(flags({1, 0, 0, 0})));
    if (dtype != boolean) CHECK_THAT(a - b, equals(values({0, 1, 5, 0}, dtype)));
    if (is_complex(dtype)) continue;
    CHECK_THAT(maximum(a, b), equals(a));
    CHECK_THAT(minimum(a, b), equals(b));
    CHECK_THAT(clamp(zeros_like(a), b, a), equals(b));
    for (const Binary<bool>& f : comparisons) {
      CHECK_THAT(f.op(b, a), equals(pointwise(f.formula)({b, a})));
    }
  }
  CHECK_THROWS_WITH(flags({1}) - flags({1}), mentions({"subtract", "boolean"}));
}

TEST_CASE("Integer arithmetic is exact, wraps and never traps") {
  constexpr std::int64_t past_doubles = (std::int64_t{1} << 53) + 1;
  CHECK_THAT(longs({2, INT64_MAX}) + past_doubles,
             equals(longs({past_doubles + 2, INT64_MIN + past_doubles - 1})));
  CHECK_THAT(values({200, 3}, uint8) * 2 - 7, equals(values({137, 255}, uint8)));
  CHECK_THAT(longs({7}) / 2, equals(values({3.5}, float32)));

  const Tensor a = longs({7, -7, 7, -7, 6, 7, INT64_MIN});
  const Tensor b = longs({2, 2, -2, -2, -3, 0, -1});
  CHECK_THAT(floor_divide(a, b), equals(longs({3, -4, -4, 3, -2, 0, INT64_MIN})));
  CHECK_THAT(remainder(a, b), equals(longs({1, 1, -1, -1, 0, 0, 0})));
  CHECK_THAT(remainder(values({254}, uint8), 255), equals(values({254}, uint8)));
  CHECK_THAT(pow(longs({3, -2, 0, 2, 1, -1, -1}), longs({39, 3, 0, -1, -5, -3, -2})),
             equals(longs({4'052'555'153'018'976'267, -8, 1, 0, 1, -1, 1})));
}

TEST_CASE(
    "A number outside an integer dtype is compared by value, and refused where it would wrap") {
  const Tensor bytes = values({0, 44, 255}, uint8);
  CHECK_THAT(bytes == 300, equals(flags({0, 0, 0})));
  CHECK_THAT(bytes > -1, equals(flags({1, 1, 1})));
  CHECK_THAT(bytes < values({300}, Shape{}, int64), equals(flags({1, 1, 1})));
  CHECK_THAT(values({5}, uint64) > -1, equals(flags({1})));
  CHECK_THAT(longs({-1}) < UINT64_MAX, equals(flags({1})));
  CHECK_THROWS_WITH(clamp(bytes, -1, 100), mentions({"clamp", "-1", "uint8"}));
  CHECK_THROWS_WITH(minimum(bytes, 300), mentions({"minimum", "300", "uint8"}));
  CHECK_THROWS_WITH(remainder(bytes, 256), mentions({"remainder", "256", "uint8"}));
}

TEST_CASE("A tensor equals the number that it was filled with") {
  for (const DType dtype : {float16, bfloat16, float32, float64}) {
    CHECK_THAT(values({0.1}, dtype) == 0.1, equals(flags({1})));
  }
}

TEST_CASE("where") {
  const Tensor mask = values({1, 0, 0, 1, 1, 0}, {2, 3}, boolean);
  check_op({.op = [](const Tensors& x) { return where(x[0], x[1], x[2]); },
            .inputs = {mask, normal({3}), normal({2, 2, 1})},
            .reference = pointwise([](double c, double a, double b) { return c != 0 ? a : b; })});
  check_op({.op = [](const Tensors& x) { return x[0] * x[1] + where(x[0], 2, x[1]); },
            .inputs = {mask, normal({3})},
            .reference = pointwise([](double c, double x) { return c != 0 ? x + 2 : x; })});
  CHECK_THAT(where(flags({1, 0}), 1, 2), equals(longs({1, 2})));
  CHECK_THAT(where(flags({1, 0}), 1, -inf), equals(values({1, -inf}, float32)));
  CHECK_THAT(where(flags({1, 0}), values({1, nan}), values({inf, 2})), equals(values({1, 2})));
  CHECK_THROWS_WITH(where(values({1}), 1, 2), mentions({"where", "boolean", "float64"}));
}

TEST_CASE("clamp") {
  const auto clamped = [](double x, double low, double high) {
    return std::min(std::max(x, low), high);
  };
  check_op({.op = [](const Tensors& x) { return clamp(x[0], x[1], x[2]); },
            .inputs = {distinct({2, 4}), values({-1, 0, -0.5, 1.5}), values({1, 0.5}, {2, 1})},
            .reference = pointwise(clamped)});
  check_op({.op = [](const Tensors& x) { return clamp(x[0], -1, 0.5); },
            .inputs = {distinct({8})},
            .reference = pointwise([&](double x) { return clamped(x, -1, 0.5); })});

  const Tensor x = leaf({-inf, 0, 1, inf, nan});
  CHECK_THAT(clamp(x, 0, 1), equals(values({0, 0, 1, 1, nan})));
  CHECK_THAT(grad(sum(clamp(x, 0, 1)), {x})[0], equals(values({0, 1, 1, 0, 0})));
  CHECK_THAT(clamp(values({1}), nan, 2), equals(values({nan})));
  CHECK_THAT(clamp(longs({0, 5}), 0.5, inf), equals(values({0.5, 5}, float32)));
}

TEST_CASE("Operands must be set and on one device, and one must be a tensor") {
  const Tensor x = values({1});
  CHECK_THROWS_WITH(x + Tensor(), mentions({"add", "operand 1", "unset"}));
  CHECK_THROWS_WITH(Tensor() > x, mentions({"greater", "operand 0", "unset"}));
  CHECK_THROWS_WITH(where(Tensor(), x, x), mentions({"where", "operand 0", "unset"}));
  CHECK_THROWS_WITH(multiply(2, 3), mentions({"multiply", "tensor"}));
  if (!device().is_cpu()) CHECK_THROWS_WITH(x - ones({}), mentions({"subtract", "cuda:0", "cpu"}));
}

TEST_CASE("In-place arithmetic writes through views, and broadcasts and converts its operand") {
  const Tensor x = values({1, 2, 3, 4, 5, 6}, {2, 3}, float32);
  x += values({10, 20, 30});
  select(x, 1, 1) *= 2;
  transpose(x) -= longs({1, 2});
  slice(x, 0, 1) /= 2;
  CHECK_THAT(x, equals(values({10, 43, 32, 6, 24, 17}, {2, 3}, float32)));

  const Tensor halves = values({1, 2}, float16);
  halves *= halves;
  CHECK_THAT(halves, equals(values({1, 4}, float16)));
  CHECK((normal({0, 3}) += values({1, 2, 3})).shape() == Shape{0, 3});
}

TEST_CASE("An operand that overlaps the destination is read before the write") {
  const Tensor x = values({1, 2, 3, 4, 5, 6, 7, 8, 9}, {3, 3});
  const Tensor before = clone(x);
  const Tensor flat = flatten(x);
  SECTION("shifted") {
    slice(flat, 0, 1) += slice(flat, 0, 0, -1);
    CHECK_THAT(flat, equals(values({1, 3, 5, 7, 9, 11, 13, 15, 17})));
  }
  SECTION("transposed") { CHECK_THAT(x += transpose(x), equals(before + transpose(before))); }
  SECTION("broadcast") { CHECK_THAT(x -= select(x, 0, 0), equals(before - select(before, 0, 0))); }
  SECTION("assigned") { CHECK_THAT(assign(x, transpose(x)), equals(transpose(before))); }
}

TEST_CASE("assign converts, broadcasts and crosses devices") {
  const Tensor x = values({0, 0, 0, 0}, {2, 2}, int32);
  assign(x, tensor({1.9, -2.9}));
  assign(diagonal(x), 7);
  CHECK_THAT(x, equals(values({7, -2, 1, 7}, {2, 2}, int32)));
  CHECK_THAT(assign(transpose(empty({2, 2})), x), equals(astype(x, float32)));
}

TEST_CASE("In-place writes refuse what they cannot do, and leave the destination alone") {
  const Tensor x = longs({1, 2});
  CHECK_THROWS_WITH(x += 0.5, mentions({"operator+=", "float32", "int64"}));
  CHECK_THROWS_WITH(x /= 2, mentions({"operator/=", "float32", "int64"}));
  CHECK_THROWS_WITH(x *= reshape(x, {2, 1}), mentions({"operator*=", "[2, 1]", "[2]"}));
  CHECK_THROWS_WITH(broadcast_to(x, {3, 2}) -= 1, mentions({"operator-=", "broadcast", "axis 0"}));
  CHECK_THROWS_WITH(assign(x, Tensor()), mentions({"assign", "unset"}));
  CHECK_THAT(x, equals(longs({1, 2})));
}

TEST_CASE("In-place writes never corrupt a gradient", "[in-place]") {
  const Tensor x = leaf({1, 2});
  const Tensor h = x * 1;
  const Tensor y = sum(h * h);
  CHECK_THROWS_WITH(x += 1, mentions({"operator+=", "a = a + b", "NoGrad"}));
  CHECK_THROWS_WITH(select(h, 0, 0) += 10, mentions({"operator+=", "slice_update"}));
  CHECK_THROWS_WITH(assign(values({0, 0}), x), mentions({"assign", "operand", "gradient"}));
  CHECK_THAT(grad(y, {x}, {.retain_graph = true})[0], equals(values({2, 4})));

  Tensor first;
  {
    const NoGrad unrecorded;
    first = select(h, 0, 0);
    first += 10;
  }
  CHECK_THROWS_WITH(first += 1, mentions({"operator+=", "view"}));
  CHECK_THROWS_WITH(backward(y), mentions({"multiply", "changed in place"}));
}

TEST_CASE("A product saves only the factor that its gradient needs") {
  const Tensor x = leaf({1, 2});
  const Tensor y = sum(x * values({3, 4}));
  assign(detach(x), 0);
  CHECK_THAT(grad(y, {x})[0], equals(values({3, 4})));
}

TEST_CASE("long rows of 16-bit floats are rounded once, up to their last element") {
  const DType dtype = GENERATE(float16, bfloat16);
  const std::int64_t count = GENERATE(64, 65, 200'003);
  const Tensor a = slice(normal({count + 1}, dtype), 0, 1, count + 1);
  const Tensor b = normal({count}, dtype);
  const Tensor expected = astype(astype(a, float32) - astype(b, float32), dtype);
  CHECK_THAT(a - b, equals(expected));
  CHECK_THAT(a -= b, equals(expected));
}

}  // namespace
}  // namespace spool::test
