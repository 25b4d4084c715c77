// Making, converting and batching sparse matrices, and what their patterns remember.
#include <complex>
#include <future>

#include <spool/core/stream.h>
#include <spool/ops/concat/concat.h>

#include "sparse_support.h"

namespace spool::test {
namespace {

bool shares_structure(const CsrPattern& a, const CsrPattern& b) {
  return &detail::structure_of(a) == &detail::structure_of(b);
}

std::int64_t live_bytes() { return memory_stats(device()).live_bytes; }

TEST_CASE("coordinates become standard CSR", "[tf:testSparseTensorConversion]") {
  const Tensor indices = integers({0, 0, 2, 3, 2, 4, 3, 0}, {4, 2});
  const CsrMatrix s = csr_from_coo(indices, values({1, 5, 0, -2}), {5, 6});
  CHECK(listed(s.pattern().row_offsets()) == Integers{0, 1, 1, 3, 4, 4});
  CHECK(listed(s.pattern().column_indices()) == Integers{0, 3, 4, 0});
  CHECK(listed(s.pattern().row_indices()) == Integers{0, 2, 2, 3});
  const Coo coo = to_coo(s);
  CHECK_THAT(coo.indices, equals(indices));
  CHECK_THAT(coo.values, equals(values({1, 5, 0, -2})));
  CHECK(coo.shape == Shape{5, 6});
}

TEST_CASE("a batch may have an empty member", "[tf:testBatchSparseTensorConversion]") {
  const Tensor indices = integers({0, 0, 0, 0, 2, 3, 2, 0, 1}, {3, 3});
  const CsrMatrix s = csr_from_coo(indices, values({1, 5, 6}), {3, 5, 6});
  CHECK_THAT(s.pattern().row_offsets(),
             equals(integers({0, 1, 1, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1}, {3, 6})));
  CHECK(Integers{s.nnz(0), s.nnz(1), s.nnz(2)} == Integers{2, 0, 1});
  CHECK(listed(s.pattern().member_indices()) == Integers{0, 0, 2});
  CHECK_THAT(to_coo(s).indices, equals(indices));
}

TEST_CASE("dense tensors convert exactly",
          "[tf:testDenseConversion][tf:testBatchDenseConversion]") {
  const Tensor first = random_twin({5, 6}).dense;
  const Tensor batch = stack({first, zeros_like(first), random_twin({5, 6}).dense, first * 0}, 0);
  for (const Tensor& dense : {first, batch}) {
    check_matches(csr_from_dense(scrambled(to(dense, device()))), dense, dense != 0, 0);
  }
  const CsrMatrix odd = sparse({nan, -0.0, inf, 1e-320}, {2, 2});
  CHECK_THAT(odd.values(), equals(values({nan, inf, 1e-320})));
  CHECK_THAT(csr_from_dense(values({0, 2, 3, 4}, {2, 2}), odd.pattern()).values(),
             equals(values({0, 3, 4})));
}

TEST_CASE("large batches convert on two threads at once",
          "[tf:testLargeBatchSparseTensorConversion][tf:testLargeBatchDenseConversion]") {
  const Twin twins[] = {random_twin({many(), 65, 127}, DType::float32),
                        random_twin({many(), 65, 127}, DType::float32)};
  const auto convert = [](const Twin& twin) {
    const Coo coo = to_coo(csr_from_dense(to(twin.dense, device())));
    return csr_from_coo(coo.indices, coo.values, coo.shape);
  };
  auto other = std::async(std::launch::async, convert, twins[1]);
  const CsrMatrix results[] = {convert(twins[0]), other.get()};
  for (const int i : {0, 1}) {
    check_matches(results[i], twins[i]);
    Integers counts;
    for (std::int64_t b = 0; b < many(); ++b) counts.push_back(results[i].nnz(b));
    CHECK(counts == listed(sum(twins[i].stored, {.axes = {1, 2}})));
  }
}

TEST_CASE("coordinates may be unsorted and repeated", "[duplicates]") {
  const Tensor given = leaf({1, 5, 2});
  const CsrMatrix s = csr_from_coo(integers({0, 2, 0, 0, 0, 2}, {3, 2}), given, {1, 3});
  CHECK_THAT(to_dense(s), equals(values({5, 0, 3}, {1, 3})));
  CHECK_THAT(to_dense(s * s), equals(values({25, 0, 9}, {1, 3})));
  CHECK_THAT(softmax(s).values(), close_to(values({.880797, .119203})));
  const Tensor y = matmul(s, values({1, 10, 100}));
  CHECK_THAT(y, equals(values({305})));
  CHECK_THAT(grad(sum(y), {given})[0], equals(values({100, 1, 100})));
  CHECK_THROWS_WITH(csr_from_components(integers({0, 3}), integers({2, 0, 2}), given, {1, 3}),
                    mentions({"csr_from_components", "row 0", "column 0 after column 2"}));
}

TEST_CASE("random matrices survive every conversion") {
  for (int round = 0; round < (device().is_cpu() ? 120 : 24); ++round) {
    const Twin twin = any_twin(any_batch(any_size(), any_size()), four_dtypes[round % 4]);
    const CsrMatrix& s = twin.s;
    const CsrPattern& pattern = s.pattern();
    INFO("round " << round << ": " << s);
    check_matches(s, twin);
    check_matches(csr_from_components(astype(pattern.row_offsets(), DType::int32),
                                      scrambled(pattern.column_indices()), s.values(), s.shape()),
                  twin);
    check_matches(csr_from_dense(to(twin.dense, device()), pattern), twin);
    CHECK(to(pattern, Device::cpu()) == csr_from_dense(twin.dense).pattern());

    // Every entry twice, in reverse and then in order.
    const Tensor indices = concat({flip(pattern.indices(), 0), pattern.indices()});
    const Tensor halves = concat({flip(s.values(), 0), s.values()}) / 2;
    check_matches(csr_from_coo(scrambled(indices), scrambled(halves), s.shape()), twin);

    if (s.rank() == 2 || s.size(0) == 0) continue;
    const Matrices members = unstack(s);
    check_matches(stack(members), twin);
    check_matches(member(s, -1), select(twin.dense, 0, -1), select(twin.stored, 0, -1), 0);
    const auto spread_out = [&](const Tensor& x) {
      const Tensor same = reshape(eye(s.size(0)) != 0, {s.size(0), 1, s.size(0), 1});
      return reshape(where(same, unsqueeze(x, 2), zeros({}, {.dtype = x.dtype()})),
                     {s.size(0) * s.size(1), s.size(0) * s.size(2)});
    };
    check_matches(block_diagonal(s), spread_out(twin.dense), spread_out(twin.stored), 0);
    CHECK(block_diagonal(members).pattern() == block_diagonal(s).pattern());
  }
}

TEST_CASE("any dtype is stored and converted") {
  const DType dtype = GENERATE(DType::boolean, DType::uint8, DType::int16, DType::int32,
                               DType::int64, DType::float16, DType::bfloat16);
  const CsrMatrix s =
      csr_from_coo(integers({1, 0, 0, 1, 1, 0, 1, 1}, {4, 2}), values({1, 4, 2, 0}, dtype), {2, 2});
  CHECK(s.nnz() == 3);
  CHECK_THAT(to_dense(s), equals(values({0, 4, 3, 0}, {2, 2}, dtype)));
  CHECK_THAT(to_dense(transpose(s)), equals(values({0, 3, 4, 0}, {2, 2}, dtype)));
  CHECK(csr_from_dense(to_dense(s)).nnz() == 2);
}

TEST_CASE("special matrices", "[tf:testCSRZeros][tf:testLargeBatchZerosLike]") {
  for (const DType dtype : four_dtypes) {
    const TensorOptions options{.dtype = dtype, .device = device()};
    for (const Shape& shape : {Shape{7, 6}, Shape{5, 7, 6}}) {
      CHECK_THAT(to_dense(csr_zeros(shape, options)), equals(zeros(shape, options)));
    }
    const CsrMatrix none = zeros_like(random_twin({many(), 128, 67}, dtype, 0.1).s);
    CHECK_THAT(none.values(), equals(zeros({0}, options)));
    CHECK(none.device() == device());
    CHECK_THAT(none.pattern().row_offsets(), equals(zeros({many(), 129}, {.dtype = DType::int64})));

    CHECK_THAT(to_dense(csr_eye(3, options)), equals(eye(3, options)));
    const Tensor diagonals = normal({2, 3}, dtype);
    CHECK_THAT(to_dense(csr_from_diagonal(diagonals)), equals(diag_embed(diagonals)));
  }
  CHECK_THAT(to_dense(block_diagonal({sparse({1, 2}, {1, 2}), sparse({0, 3}, {2, 1})})),
             equals(values({1, 2, 0, 0, 0, 0, 0, 0, 3}, {3, 3})));
}

TEST_CASE("a matrix is held as a parameter", "[tf:testCSRSparseMatrixResourceVariable]") {
  CsrMatrix w;
  CHECK_FALSE(w.defined());
  CHECK_THROWS_WITH(w.shape(), mentions({"unset"}));
  CHECK_THROWS_WITH(to_dense(w), mentions({"to_dense", "unset"}));
  w = sparse({1, 0, 0, 2, 3, 0}, {2, 3}).set_requires_grad(true);
  const CsrMatrix& same = w;
  w = same;
  CHECK(w.shape() == Shape{2, 3});

  backward(sum(matmul(w, values({1, 10, 100}))));
  CHECK(w.grad().pattern() == w.pattern());
  const NoGrad unrecorded;
  w.values() -= w.grad().values();
  CHECK_THAT(w.values(), equals(values({0, 1, -7})));
  w.zero_grad();
  CHECK_FALSE(w.has_grad());
}

TEST_CASE("conversions and batches have gradients") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const CsrMatrix a = random_twin({3, 4}, dtype).s;
  const CsrMatrix b = random_twin({3, 4}, dtype).s;
  // Squares give the second order something to check.
  const auto dense_square = [](const CsrMatrix& s) { return square(to_dense(s)); };
  check_gradients(
      [&](const CsrMatrix& p, const CsrMatrix& q) {
        const CsrMatrix both = stack({p, q});
        return Tensors{dense_square(both),
                       dense_square(member(both, 1)),
                       dense_square(unstack(both)[0]),
                       dense_square(repeat(p, 2)),
                       dense_square(block_diagonal(both)),
                       dense_square(block_diagonal({p, q}))};
      },
      a, b);
  const CooPlan plan = analyze_coo(integers({1, 1, 0, 2, 1, 1, 0, 0}, {4, 2}), {2, 3});
  check_gradients(
      [&](const Tensor& x, const Tensor& dense) {
        return Tensors{dense_square(csr_from_coo(plan, x)), dense_square(csr_from_diagonal(x)),
                       dense_square(csr_from_dense(dense)),
                       dense_square(csr_from_dense(dense, plan.pattern())),
                       to(dense_square(to(csr_from_dense(dense), Device::cpu())), device())};
      },
      normal({4}, dtype), normal({2, 3}, dtype));
}

TEST_CASE("gradcheck takes sparse inputs in every form, and locates a wrong entry") {
  const CsrMatrix s = sparse({0, 2, 0, 0, 0, 3}, {2, 3});
  CHECK_THAT(gradcheck([](const Matrices& x) { return x[0] * x[1]; }, {s, clone(s)}),
             testing::passes());
  CHECK_THAT(gradcheck([&] { return s * s; }, {s}), testing::passes());
  CHECK_FALSE(s.requires_grad());

  const GradcheckResult wrong =
      gradcheck([](const Matrices& x) { return x[0] * detach(x[0]); }, {s});
  CHECK_FALSE(wrong);
  CHECK_THAT(wrong.report(), mentions({"input 0 is sparse", "the entry at ["}));
  CHECK_THROWS_WITH(gradcheck([](const Tensors& x) { return csr_from_dense(x[0]); }, {to_dense(s)}),
                    mentions({"gradcheck", "pattern"}));
}

TEST_CASE("patterns compare by structure") {
  const CsrPattern one = sparse({1, 0, 0, 1}, {2, 2}).pattern();
  CHECK(one == csr_eye(2).pattern());
  CHECK(one != sparse({0, 1, 1, 0}, {2, 2}).pattern());
  CHECK(one != sparse({1, 0, 0, 0, 1, 0}, {2, 3}).pattern());
  CHECK(repeat(one, 2) == sparse({1, 0, 0, 1, 1, 0, 0, 1}, {2, 2, 2}).pattern());
  CHECK(repeat(one, 1) != one);
}

TEST_CASE("new values are not analysed again") {
  const CsrMatrix a = random_twin({6, 6}).s;
  const CsrMatrix b = random_twin({6, 6}).s;
  const CooPlan plan = analyze_coo(a.pattern().indices(), a.shape());
  const auto step = [&] {
    const CsrMatrix p = csr_from_coo(plan, normal({a.nnz()}));
    const CsrMatrix batch = stack({p, b});
    return Matrices{p,     transpose(p),     p + b,
                    p * b, matmul(p, b),     tril(p),
                    batch, member(batch, 0), add_diagonal(matmul(transpose(p), p), 1)};
  };
  const Matrices first = step();
  const Matrices second = step();
  for (std::size_t i = 0; i < first.size(); ++i) {
    INFO("result " << i);
    CHECK(shares_structure(first[i].pattern(), second[i].pattern()));
  }
  CHECK(shares_structure(transpose(transpose(a)).pattern(), a.pattern()));
  CHECK(stack({a, a * 2}).pattern().is_repeated());
  CHECK(shares_structure(softmax(repeat(a, 8)).pattern(), a.pattern()));
}

TEST_CASE("what patterns remember is bounded, and goes with them") {
  const std::int64_t at_start = live_bytes();
  {
    Matrices graphs;
    for (int i = 0; i < 8; ++i) graphs.push_back(random_twin({12, 12}).s);
    const auto epochs = [&](int count) {
      for (int epoch = 0; epoch < count; ++epoch) {
        Matrices shuffled;
        for (const std::int64_t i : listed(randperm(8))) shuffled.push_back(graphs[i]);
        transpose(stack(shuffled));
        transpose(graphs[0] + random_twin({12, 12}).s);
      }
      return live_bytes();
    };
    const std::int64_t after_one = epochs(1);
    CHECK(epochs(6) == after_one);

    // Each result's pattern is cached on the one before.
    CsrMatrix x = graphs[0];
    const auto powers = [&] {
      for (int i = 0; i < 12; ++i) x = matmul(x, graphs[1]);
      return live_bytes();
    };
    const std::int64_t after_twelve = powers();
    CHECK(powers() == after_twelve);
  }
  CHECK(live_bytes() == at_start);
}

TEST_CASE("threads and streams share a pattern") {
  const Twin twin = random_twin({9, 7});
  synchronize(device());
  const auto flip_twice = [&] {
    const StreamGuard guard(Stream::create(device()));
    return on_cpu(to_dense(transpose(twin.s + transpose(transpose(twin.s)))));
  };
  std::vector<std::future<Tensor>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, flip_twice);
  for (auto& result : results) CHECK_THAT(result.get(), equals(transpose(twin.dense) * 2));
}

TEST_CASE("matrices print their entries") {
  const CsrMatrix s = to(sparse({0, 2.5, -1, 0}, {2, 2}), Device::cpu());
  CHECK(to_string(s) == "CsrMatrix [2, 2] of float64 with 2 entries\n  [0, 1] 2.5\n  [1, 0] -1.");
  CHECK(to_string(s.pattern()) == "CsrPattern [2, 2] with 2 entries");
  CHECK_THAT(to_string(s * std::complex(1.0, 2.0)), mentions({"complex128", "[0, 1] 2.5+5"}));
  CHECK_THAT(to_string(csr_eye(100, {.device = device()})),
             mentions({"[9, 9] 1.\n  ...\n  [90, 90] 1."}));
  CHECK(to_string(CsrMatrix()) == "CsrMatrix, unset");
}

TEST_CASE("bad components are refused, with their row") {
  const auto make = [](const Integers& offsets, const Integers& columns) {
    csr_from_components(integers(offsets, {2, 3}), integers(columns), normal({columns.size()}),
                        {2, 2, 3});
  };
  CHECK_NOTHROW(make({0, 1, 1, 0, 0, 2}, {2, 0, 1}));
  CHECK_THROWS_WITH(make({0, 1, 1, 1, 1, 3}, {2, 0, 1}), mentions({"row 0 of member 1", "at 0"}));
  CHECK_THROWS_WITH(make({0, 2, 1, 0, 0, 2}, {0, 1, 2}),
                    mentions({"row 1 of member 0", "must not decrease"}));
  CHECK_THROWS_WITH(make({0, 1, 1, 0, 0, 3}, {2, 0, 1}), mentions({"row 1 of member 1", "only 2"}));
  CHECK_THROWS_WITH(make({0, 1, 1, 0, 0, 1}, {2, 0, 1}), mentions({"2 entries", "3 columns"}));
  CHECK_THROWS_WITH(make({0, 1, 1, 0, 0, 2}, {2, 0, 3}),
                    mentions({"row 1 of member 1", "column 3", "[0, 3)"}));
  CHECK_THROWS_WITH(make({0, 1, 1, 0, 0, 2}, {-1, 0, 1}), mentions({"row 0", "column -1"}));
  CHECK_THROWS_WITH(make({0, 1, 1, 0, 0, 2}, {2, 1, 1}), mentions({"row 1", "ascend strictly"}));
  CHECK_THROWS_WITH(csr_from_components(integers({0, 1}), integers({0}), values({1}), {2, 2}),
                    mentions({"row offsets", "[2]", "needs [3]"}));
}

TEST_CASE("other bad arguments are refused") {
  const Tensor indices = integers({0, 0, 1, 2}, {2, 2});
  const Tensor two = values({1, 2});
  CHECK_THROWS_WITH(csr_from_coo(indices, two, {2, 2}),
                    mentions({"csr_from_coo", "row 1", "[1, 2]", "[2, 2]"}));
  CHECK_THROWS_WITH(analyze_coo(-indices, {2, 3}), mentions({"analyze_coo", "[-1, -2]"}));
  CHECK_THROWS_WITH(csr_from_coo(indices, values({1}), {2, 3}), mentions({"[1]", "need [2]"}));
  CHECK_THROWS_WITH(csr_from_coo(indices, two, {2, 3, 3}), mentions({"[2, 2]", "[n, 3]"}));
  CHECK_THROWS_WITH(csr_from_coo(two, two, {2, 3}), mentions({"index", "float64"}));
  CHECK_THROWS_WITH(csr_from_coo(CooPlan(), two), mentions({"plan is unset"}));
  CHECK_THROWS_WITH(csr_from_dense(two), mentions({"csr_from_dense", "[2]", "[M, N]"}));
  CHECK_THROWS_WITH(csr_zeros({1, std::int64_t{1} << 31}), mentions({"csr_zeros", "2^31"}));

  const CsrMatrix s = csr_from_coo(indices, two, {2, 3});
  CHECK_THROWS_WITH(s.with_values(values({1})), mentions({"[1]", "need [2]"}));
  CHECK_THROWS_WITH(stack({s, transpose(s)}), mentions({"stack", "matrix 1", "[3, 2]", "[2, 3]"}));
  CHECK_THROWS_WITH(stack({s, astype(s, DType::float32)}), mentions({"stack", "float32"}));
  CHECK_THROWS_WITH(stack(Matrices()), mentions({"stack", "no matrices"}));
  CHECK_THROWS_WITH(member(s, 0), mentions({"member", "[B, M, N]"}));
  CHECK_THROWS_WITH(member(repeat(s, 2), 2), mentions({"member", "index 2", "batch of 2"}));
  CHECK_THROWS_WITH(repeat(s, -1), mentions({"repeat", "[-1, 2, 3]"}));
  if (!device().is_cpu()) {
    CHECK_THROWS_WITH(s.with_values(on_cpu(two)), mentions({"cpu", "cuda:0"}));
    CHECK_THROWS_WITH(s + to(s, Device::cpu()), mentions({"add", "cpu", "cuda:0"}));
  }
}

}  // namespace
}  // namespace spool::test
