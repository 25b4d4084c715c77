// How gradients add up: in float32 for 16-bit floats, and at the cost of the part that was read.
#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

/// Past 2048, neither 16-bit type can add 1.
constexpr int many = 2304;

DType each_half() { return GENERATE(DType::float16, DType::bfloat16); }

Tensor ones_of(const Shape& shape, DType dtype) {
  return ones(shape, {.dtype = dtype, .device = device(), .requires_grad = true});
}

Tensor repeated(int count, const std::function<Tensor(int)>& term) {
  Tensors terms;
  for (int i = 0; i < count; ++i) terms.push_back(flatten(term(i)));
  return concat(terms);
}

Tensor total(const Tensor& x) { return sum(astype(x, DType::float64)); }

Tensor indices(const std::vector<double>& elements) { return values(elements, DType::int64); }

Tensor first_row(const Tensor& table) { return gather(table, indices({0}), {.sparse_grad = true}); }

TEST_CASE("a 16-bit gradient is summed in float32 within a pass") {
  const DType dtype = each_half();
  const Tensor w = ones_of({2}, dtype);
  const Tensor x = GENERATE(true, false) ? w : clone(w);
  const std::vector<std::function<Tensor(int)>> uses{
      [&](int) { return Tensor(x); }, [&](int) { return select(x, 0, 0); },
      [&](int) { return first_row(x); },
      [&](int i) { return i % 3 == 0   ? x
                          : i % 3 == 1 ? first_row(x)
                                       : gather(x, indices({0})); }};
  for (const auto& use : uses) {
    const Tensor loss = total(repeated(many, use));
    CHECK(select(grad(loss, {w}, {.retain_graph = true})[0], 0, 0).item<double>() == many);
    w.zero_grad();
    backward(loss);
    CHECK(w.grad().dtype() == dtype);
    CHECK(select(w.grad(), 0, 0).item<double>() == many);
  }
}

TEST_CASE("a 16-bit gradient is summed in float32 under create_graph") {
  const DType dtype = each_half();
  const Tensor w = ones_of({1}, dtype);
  const Tensor loss = total(square(repeated(many, [&](int) { return Tensor(w); }))) / 2;
  const Tensor slope = grad(loss, {w}, {.create_graph = true})[0];
  CHECK_THAT(slope, equals(values({many}, dtype)));
  CHECK_THAT(grad(total(slope), {w})[0], equals(values({many}, dtype)));
}

TEST_CASE("a float16 sum may pass its range on the way") {
  const Tensor w = ones_of({1}, DType::float16);
  backward(concat({w, w, w, w, w}), {.seed = values({6e4, 6e4, 2, -6e4, -6e4}, DType::float16)});
  CHECK_THAT(w.grad(), equals(values({2}, DType::float16)));
}

TEST_CASE("a 16-bit gradient is summed in float32 across passes") {
  const DType dtype = each_half();
  const Tensor w = ones_of({1}, dtype);
  const Tensor seed = values({1}, dtype);
  const bool is_sparse = GENERATE(false, true);
  const auto pass = [&] { backward(is_sparse ? first_row(w) : w, {.seed = seed}); };
  pass();
  const Tensor held = GENERATE(false, true) ? w.grad() : Tensor();
  for (int i = 1; i < many; ++i) {
    pass();
    if (i % 100 == 0) w.grad();
  }
  if (held.defined()) CHECK_THAT(held, equals(values({many}, dtype)));
  CHECK_THAT(w.grad(), equals(values({many}, dtype)));
  CHECK(w.has_sparse_grad() == is_sparse);
}

TEST_CASE("later passes add to what was written into a stored gradient") {
  const DType dtype = GENERATE(DType::bfloat16, DType::float32);
  const Tensor w = ones_of({2}, dtype);
  const auto pass = [&](double slope) { backward(w, {.seed = values({slope, slope}, dtype)}); };
  pass(256);
  pass(1);
  assign(w.grad(), values({0, 8}, dtype));
  pass(1);
  CHECK_THAT(w.grad(), equals(values({1, 9}, dtype)));

  // Through a pointer, as a user's own all-reduce writes.
  assign(wrap(w.grad().raw_data(), dtype, {1}, {.device = device()}), values({64}, dtype));
  pass(1);
  CHECK_THAT(w.grad(), equals(values({65, 10}, dtype)));

  w.zero_grad();
  backward(total(first_row(w)));
  CHECK_THAT(w.grad(), equals(values({1, 0}, dtype)));
  w.sparse_grad().values *= 3;
  CHECK_THAT(w.grad(), equals(values({3, 0}, dtype)));
}

using Read = std::function<Tensor(const Tensor& x, std::int64_t i)>;

/// Ways to read a little of a square matrix, for an i below its size.
std::vector<std::pair<std::string, Read>> small_reads() {
  using I = std::int64_t;
  const auto at = [](I i) { return indices({double(i), 0, double(i)}); };
  return {{"select", [](const Tensor& x, I i) { return select(x, 1, i); }},
          {"slice", [](const Tensor& x, I i) { return slice(x, 0, i, i + 3, 2); }},
          {"diagonal", [](const Tensor& x, I i) { return diagonal(x, i); }},
          {"select twice", [](const Tensor& x, I i) { return select(select(x, 0, i), 0, i); }},
          {"split", [](const Tensor& x, I i) { return split(x, {i, 1, x.size(0) - i - 1})[1]; }},
          {"unstack", [](const Tensor& x, I i) { return unstack(x, 1)[i]; }},
          {"gather", [=](const Tensor& x, I i) { return gather(x, at(i)); }},
          {"gather columns", [=](const Tensor& x, I i) { return gather(x, at(i), {.axis = 1}); }},
          {"take_along_axis",
           [=](const Tensor& x, I i) { return take_along_axis(x, unsqueeze(at(i), 1), 0); }},
          {"transpose", [](const Tensor& x, I i) { return select(transpose(x), 0, i); }},
          {"permute",
           [](const Tensor& x, I i) { return select(permute(unsqueeze(x, 0), {2, 0, 1}), 0, i); }},
          {"reshape", [](const Tensor& x, I i) { return slice(flatten(x), 0, i, i + 2); }},
          {"slice of a slice", [](const Tensor& x, I i) { return select(slice(x, 0, 1), 1, i); }},
          {"gather of a view", [=](const Tensor& x, I i) { return gather(transpose(x), at(i)); }},
          {"take_along_axis of a view", [=](const Tensor& x, I i) {
             return take_along_axis(transpose(x), unsqueeze(at(i), 0), 1);
           }}};
}

TEST_CASE("small reads give the values and derivatives of the same reads of a copy") {
  const std::int64_t size = GENERATE(3, 70);
  const Tensor x = normal({size, size}).set_requires_grad(true);
  const Tensor positions = reshape(arange(size * size, {.device = device()}), x.shape());
  const Tensor direction = normal(x.shape());
  for (const auto& named : small_reads()) {
    CAPTURE(named.first, size);
    const auto reads = [&](const Tensor& whole) {
      return repeated(9, [&](std::int64_t i) { return named.second(whole, i * 5 % size); });
    };
    const Tensor y = reads(x);
    const std::vector<std::int64_t> sources = reads(positions).to_vector<std::int64_t>();
    const std::vector<double> elements = x.to_vector<double>();
    std::vector<double> picked;
    std::vector<double> counts(x.numel());
    for (const std::int64_t source : sources) {
      picked.push_back(elements[source]);
      ++counts[source];
    }
    CHECK_THAT(y, equals(values(picked)));
    const Tensor uses = values(counts, x.shape());
    const Tensor slope = grad(sum(y * y) / 2, {x}, {.create_graph = true})[0];
    CHECK_THAT(slope, close_to(uses * x, 1e-12));
    CHECK_THAT(grad(slope, {x}, {.seed = direction, .retain_graph = true})[0],
               close_to(uses * direction, 1e-12));
    x.zero_grad();
    for (int pass = 0; pass < 2; ++pass) backward(sum(y), {.retain_graph = true});
    CHECK_THAT(x.grad(), equals(2 * uses));
  }
}

TEST_CASE("a gather from a large view takes the elements that one from a copy takes") {
  const Tensor table = scrambled(normal({3, 1, 400, 5}));
  const Tensor rows = indices({399, 0, 7});
  CHECK_THAT(gather(table, rows, {.axis = 2}), equals(gather(clone(table), rows, {.axis = 2})));
}

TEST_CASE("a small gradient passes through a reshape that its own layout does not allow") {
  const DType dtype = GENERATE(DType::float64, DType::bfloat16);
  const Tensor x = transpose(zeros({4, 3}, {.dtype = dtype, .device = device()}));
  x.set_requires_grad(true);
  const Tensor flat = flatten(transpose(x));
  const Tensor slope = grad(total(select(flat, 0, 1) + select(flat, 0, 3)), {x})[0];
  CHECK_THAT(slope, equals(values({0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0}, {3, 4}, dtype)));
}

TEST_CASE("a long chain of views needs no deep stack") {
  const Tensor x = leaf({1, 2, 3, 4, 5, 6});
  Tensor y = x;
  for (int i = 0; i < 100000; ++i) y = slice(y, 0, 0);
  backward(select(y, 0, 1));
  CHECK_THAT(x.grad(), equals(values({0, 1, 0, 0, 0, 0})));
}

/// The bytes of all the tensors that `work` allocates.
std::int64_t bytes_allocated(const std::function<void()>& work) {
  Profiler profiler;
  work();
  std::int64_t bytes = 0;
  for (const ProfileRow& row : profiler.stop().rows()) bytes += row.allocated_bytes;
  return bytes;
}

TEST_CASE("a loop of small reads allocates no whole gradient for each") {
  constexpr std::int64_t size = 512;
  constexpr int steps = 32;
  const DType dtype = GENERATE(DType::float32, DType::bfloat16);
  const Tensor x = ones_of({size, size}, dtype);
  const std::int64_t limit = 8 * x.numel() * size_of(DType::float32);
  for (const auto& named : small_reads()) {
    CAPTURE(named.first, dtype);
    const auto read = [&](int i) { return named.second(x, i); };
    CHECK(bytes_allocated([&] { backward(total(repeated(steps, read))); }) < limit);
    const auto one_pass_each = [&] {
      for (int i = 0; i < steps; ++i) backward(total(read(i)));
    };
    CHECK(bytes_allocated(one_pass_each) < limit);
    CHECK(bytes_allocated([&] {
            const Tensor loss = total(square(repeated(steps, read)));
            grad(sum(grad(loss, {x}, {.create_graph = true})[0]), {x});
          }) < 2 * limit);
  }
}

TEST_CASE("a loop over the members of a sparse batch allocates no whole gradient for each") {
  const CsrMatrix batch = csr_from_dense(ones({64, 16, 16}, {.device = device()}));
  batch.set_requires_grad(true);
  const Tensor loss = sum(repeated(64, [&](int i) { return member(batch, i).values(); }));
  CHECK(bytes_allocated([&] { backward(loss); }) < 4 * batch.nnz() * size_of(DType::float32));
  CHECK_THAT(batch.values().grad(), equals(ones_like(batch.values())));
}

TEST_CASE("a hook may write to its gradient, and may remove itself") {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({1, 2});
  HookId once;
  once = register_hook(a, [&](const Tensor& gradient) {
    gradient *= 10;
    remove_hook(a, once);
    for (int i = 0; i < 20; ++i) register_hook(a, [](const Tensor& /*gradient*/) {});
  });
  for (int pass = 0; pass < 2; ++pass) backward(a + b, {.seed = values({1, 2})});
  CHECK_THAT(a.grad(), equals(values({11, 22})));
  CHECK_THAT(b.grad(), equals(values({2, 4})));
}

}  // namespace
}  // namespace spool::test
