#include <dlpack/dlpack.h>

#include <spool/autograd/hooks.h>
#include <spool/core/stream.h>
#include <spool/core/wrap.h>
#include <spool/io/dlpack.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

/// Another way to the same memory, which knows nothing of the first.
Tensor wrapped(const Tensor& owner, const Shape& shape, const Strides& strides, int offset = 0) {
  return wrap(owner.data<double>() + offset, shape, {.strides = strides, .device = owner.device()});
}

TEST_CASE("a wrapped buffer is shared both ways, and released after its last view") {
  std::vector<float> buffer{1, 2, 3, 4, 5, 6};
  int releases = 0;
  const std::int64_t live = memory_stats().live_bytes;
  Tensor x = wrap(buffer.data(), {2, 3}, {.release = [&] { ++releases; }});
  CHECK(memory_stats().live_bytes == live);
  buffer[0] = 10;
  CHECK(sum(x).item<float>() == 30);

  Tensor row = select(x, 0, 1);
  x = {};
  row *= 2;
  CHECK(buffer == std::vector<float>{10, 2, 3, 8, 10, 12});
  CHECK(releases == 0);
  row = {};
  CHECK(releases == 1);

  CHECK(wrap(nullptr, DType::int32, {0, 3}, {.release = [&] { ++releases; }}).numel() == 0);
  CHECK(releases == 2);
  CHECK(memory_stats().live_bytes == live);
}

TEST_CASE("a wrapped buffer is released only after the device has read it") {
  const Tensor owner = values({1, 2, 3});
  const Stream other = Stream::create(device());
  const auto overwrite = [&] {
    const StreamGuard guard(other);
    assign(owner, 0);
    other.synchronize();
  };
  synchronize(device());
  const Tensor y = wrap(owner.data<double>(), {3}, {.device = device(), .release = overwrite}) * 2;
  CHECK_THAT(y, equals(values({2, 4, 6})));
}

TEST_CASE("wrapped strides may leave gaps, overlap or repeat") {
  const Tensor owner = values({1, 2, 3, 4, 5, 6});
  CHECK_THAT(wrapped(owner, {2, 2}, {1, 3}), equals(values({1, 4, 2, 5}, {2, 2})));
  CHECK_THAT(wrapped(owner, {1, 2}, {-7, 0}, 5), equals(values({6, 6}, {1, 2})));
  const Tensor windows = wrapped(owner, {4, 3}, {1, 1});
  CHECK_THAT(sum(windows, {.axes = 1}), equals(values({6, 9, 12, 15})));
  CHECK_THAT(matmul(windows, transpose(windows)),
             equals(matmul(clone(windows), transpose(clone(windows)))));
}

TEST_CASE("two wraps of one buffer are seen to overlap") {
  const Tensor owner = astype(arange(1000, {.device = device()}), DType::float64);
  const Tensor expected = slice(owner, 0, 1, 1000) + slice(owner, 0, 0, 999);
  wrapped(owner, {999}, {1}, 1) += wrapped(owner, {999}, {1});
  CHECK_THAT(slice(owner, 0, 1, 1000), equals(expected));
}

TEST_CASE("the tape neither overwrites nor keeps a wrapped buffer") {
  const Tensor owner = values({1, 2});
  const Tensor x = leaf({3, 4});
  for (int pass = 0; pass < 2; ++pass) {
    const Tensor y = x + 1;
    // The pass then holds the only handle, as it does to a gradient that is its own to reuse.
    register_hook(y, [&](const Tensor&) { return wrapped(owner, {2}, {1}); });
    backward(sum(y));
  }
  CHECK_THAT(x.grad(), equals(values({2, 4})));
  CHECK_THAT(owner, equals(values({1, 2})));

  const Tensor w = wrapped(owner, {2}, {1}).set_requires_grad(true);
  backward(sum(w * w));
  CHECK_THAT(w.grad(), equals(values({2, 4})));
}

TEST_CASE("wrap refuses what it cannot describe, and then releases nothing") {
  double buffer[4] = {};
  int releases = 0;
  const auto with = [&](const Strides& strides) {
    return WrapOptions{.strides = strides, .release = [&] { ++releases; }};
  };
  CHECK_THROWS_WITH(wrap(buffer, {2, -2}, with({2, 1})), mentions({"wrap", "-2"}));
  CHECK_THROWS_WITH(wrap(buffer, {2, 2}, with({1})), mentions({"wrap", "one for each axis"}));
  CHECK_THROWS_WITH(wrap(buffer, {2, 2}, with({-2, 1})), mentions({"wrap", "negative"}));
  CHECK_THROWS_WITH(wrap(buffer, {3}, with({INT64_MAX})), mentions({"wrap", "2^63"}));
  CHECK_THROWS_WITH(wrap(nullptr, DType::uint8, {2}, with({1})), mentions({"wrap", "null"}));
  CHECK_THROWS_WITH(wrap(reinterpret_cast<char*>(buffer) + 2, DType::float32, {2}, with({1})),
                    mentions({"wrap", "aligned to 4"}));
  CHECK_THROWS_AS(wrap(buffer, {1}, {.device = Device::cuda(63)}), DeviceError);
  CHECK(releases == 0);
}

TEST_CASE("every dtype goes out through DLPack with its code, and comes back") {
  const std::pair<DType, int> codes[] = {
      {DType::boolean, 6},   {DType::uint8, 1},   {DType::int16, 0},   {DType::int32, 0},
      {DType::int64, 0},     {DType::uint32, 1},  {DType::uint64, 1},  {DType::float16, 2},
      {DType::bfloat16, 4},  {DType::float32, 2}, {DType::float64, 2}, {DType::complex64, 5},
      {DType::complex128, 5}};
  for (const auto& [dtype, code] : codes) {
    const Tensor x = scrambled(values({0, 1, 2, 3, 4, 5}, {2, 3}, dtype));
    DLManagedTensor* managed = to_dlpack(x);
    const DLTensor& out = managed->dl_tensor;
    CHECK(out.dtype.code == code);
    CHECK(out.dtype.bits == 8 * size_of(dtype));
    CHECK(out.device.device_type == (device().is_cpu() ? kDLCPU : kDLCUDA));
    CHECK(Shape(std::span(out.shape, out.ndim)) == x.shape());
    CHECK(Shape(std::span(out.strides, out.ndim)) == x.strides());
    const Tensor back = from_dlpack(managed);
    CHECK(back.raw_data() == x.raw_data());
    CHECK_THAT(back, equals(x));
  }
  for (const Shape& shape : {Shape{}, Shape{2, 0}, Shape::filled(8, 2)}) {
    const Tensor x = normal(shape);
    CHECK_THAT(from_dlpack(to_dlpack(x)), equals(x));
  }
}

TEST_CASE("DLPack's receiver keeps the memory, but not the graph, and may read on any stream") {
  const Tensor w = leaf({1, 2});
  const std::int64_t live = memory_stats(device()).live_bytes;
  DLManagedTensor* managed = to_dlpack(exp(w) * 0 + w);
  CHECK(memory_stats(device()).live_bytes == live + 16);
  {
    const StreamGuard guard(Stream::create(device()));
    const Tensor received = from_dlpack(managed);
    CHECK_FALSE(received.requires_grad());
    CHECK(received.to_vector<double>() == std::vector<double>{1, 2});
  }
  CHECK(memory_stats(device()).live_bytes == live);
}

TEST_CASE("from_dlpack reads another library's struct, and leaves a bad one with its owner") {
  std::int32_t buffer[] = {9, 1, 2, 3, 4};
  std::int64_t shape[] = {2, 2};
  std::int64_t backwards[] = {-2, 1};
  int deletions = 0;
  const DLManagedTensor sound{
      .dl_tensor = {buffer, {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape, nullptr, sizeof(std::int32_t)},
      .manager_ctx = &deletions,
      .deleter = [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
  DLManagedTensor given = sound;
  CHECK_THAT(from_dlpack(&given), equals(values({1, 2, 3, 4}, {2, 2}, DType::int32)));
  CHECK(deletions == 1);
  given.deleter = nullptr;
  CHECK(sum(from_dlpack(&given)).item<int>() == 10);

  const auto refuses = [&](const char* phrase, const std::function<void(DLTensor&)>& spoil) {
    given = sound;
    spoil(given.dl_tensor);
    CHECK_THROWS_WITH(from_dlpack(&given), mentions({"from_dlpack", phrase}));
  };
  refuses("8 bits", [](DLTensor& t) { t.dtype.bits = 8; });
  refuses("4 lanes", [](DLTensor& t) { t.dtype.lanes = 4; });
  refuses("device type is 8", [](DLTensor& t) { t.device.device_type = kDLMetal; });
  refuses("ndim is -1", [](DLTensor& t) { t.ndim = -1; });
  refuses("shape is null", [](DLTensor& t) { t.shape = nullptr; });
  refuses("pointer is null", [](DLTensor& t) { t.data = nullptr; });
  refuses("negative", [&](DLTensor& t) { t.strides = backwards; });
  CHECK_THROWS_WITH(from_dlpack(nullptr), mentions({"from_dlpack", "null"}));
  CHECK(deletions == 1);
}

TEST_CASE("a write through strides that overlap is refused") {
  const Tensor owner = zeros({13}, {.dtype = DType::float64, .device = device()});
  CHECK_THROWS_WITH(wrapped(owner, {4, 3}, {1, 1}) += 1, mentions({"[1, 1]", "one address"}));
  CHECK_THROWS_WITH(wrapped(owner, {4, 3}, {2, 3}) += 1, mentions({"[2, 3]", "one address"}));
  wrapped(owner, {3, 2}, {2, 3}) += 1;
  CHECK_THAT(slice(owner, 0, 0, 8), equals(values({1, 0, 1, 1, 1, 1, 0, 1})));
}

TEST_CASE("backward refuses a saved tensor that other code has changed") {
  const Tensor owner = values({1, 2, 3});
  const Tensor w = leaf({1, 1, 1});
  const bool is_exported = GENERATE(false, true);
  const Tensor theirs = is_exported ? from_dlpack(to_dlpack(owner)) : owner;
  const Tensor ours = is_exported ? owner : wrapped(owner, {3}, {1});
  const Tensor loss = sum(w * ours);
  CHECK_THAT(grad(loss, {w}, {.retain_graph = true})[0], equals(values({1, 2, 3})));
  select(theirs, 0, 2) += 1;
  CHECK_THROWS_WITH(grad(loss, {w}), mentions({"multiply", "other code"}));
}

TEST_CASE("backward refuses a result that was exported after it was saved, and then changed") {
  const Tensor w = leaf({0, 0, 0});
  const Tensor y = exp(w);
  const Tensor theirs = from_dlpack(to_dlpack(slice(y, 0, 1, 3)));
  CHECK_THAT(grad(sum(y), {w}, {.retain_graph = true})[0], equals(values({1, 1, 1})));
  select(theirs, 0, 1) += 1;
  CHECK_THROWS_WITH(grad(sum(y), {w}), mentions({"exp", "other code"}));
}

}  // namespace
}  // namespace spool::test
