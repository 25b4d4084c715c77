// A GPU that is full, and tensors with more elements than an int can count. Nothing else may use
// the GPU while these run.
#include <spool/core/raw.h>
#include <spool/spool.h>

#include "cuda/memory.h"
#include "support/testing.h"

namespace spool::test {
namespace {

/// Takes all that tensors may have, to within a mebibyte.
Tensors take_all_memory() {
  Tensors blocks;
  for (auto bytes = std::int64_t{1} << 34; bytes >= mebibyte;) {
    try {
      blocks.push_back(block_of(bytes));
    } catch (const OutOfMemory&) {
      bytes /= 2;
    }
  }
  return blocks;
}

/// A float16 matrix of just over 2^31 elements, or a small one on the emulator. Its entries are
/// whole numbers that repeat with periods prime to 2, so that an index that wraps is noticed.
class Huge : public FreshCache {
 protected:
  /// The last rows, which lie past 2^31, on the CPU in float64.
  static Tensor end_of(const Tensor& y) {
    return astype(to(slice(y, 0, -4), Device::cpu()), DType::float64);
  }
  static Tensor half_on_device(const Tensor& y) { return to(astype(y, DType::float16), device()); }

  static Tensor cycle(std::int64_t length, std::int64_t period) {
    std::vector<double> entries(length);
    for (std::int64_t i = 0; i < length; ++i) entries[i] = static_cast<double>(i % period);
    return tensor(entries);
  }

  const std::int64_t side = is_emulated() ? 70 : 46'350;
  const Tensor down = unsqueeze(cycle(side, 7), 1);
  const Tensor across = unsqueeze(cycle(side, 5), 0);
  const Tensor x = half_on_device(down) + half_on_device(across);
  const Tensor end = end_of(down) + across;
};

}  // namespace

TEST_CASE_METHOD(FreshCache, "a full GPU throws, and works again once memory is freed") {
  const Tensor kept = values({1, 2, 3});
  Tensors blocks = take_all_memory();
  CHECK(memory_stats(device()).live_bytes > total_memory() / 2);
  CHECK_THROWS_AS(block_of(64 * mebibyte), OutOfMemory);

  const std::int64_t largest = blocks.front().numel();
  blocks.clear();
  REQUIRE(memory_stats(device()).cached_bytes > total_memory() / 2);
  // No cached block is large enough to be split for this.
  const Tensor new_size = block_of(largest + mebibyte);
  CHECK(memory_stats(device()).cached_bytes < total_memory() - new_size.numel());
  CHECK_THAT(kept * 2, equals(values({2, 4, 6})));
}

TEST_CASE_METHOD(FreshCache, "kernels and libraries start on a GPU that is full of cache") {
  const Tensor x = to(ones({1, 1, 4, 256}), device());
  const auto when_full = [](std::int64_t elements, const auto& op) {
    // The result finds a block in the cache, so that it is not what releases it.
    Tensor for_result = empty({elements}, {.device = device()});
    take_all_memory();
    for_result = {};
    return op();
  };
  CHECK_THAT(when_full(x.numel(), [&] { return sqrt(x); }), equals(x));
  CHECK_THAT(when_full(16, [&] { return matmul(x, transpose(x)); }),
             equals(full({1, 1, 4, 4}, 256)));
  CHECK_THAT(when_full(1, [&] { return conv(x, x, {}); }), close_to(full({1, 1, 1, 1}, 1024)));
}

TEST_CASE_METHOD(Huge, "copies and casts reach past 2^31 elements") {
  CHECK_THAT(end_of(full_like(x, 3)), equals(full_like(end, 3)));
  CHECK_THAT(end_of(contiguous(transpose(x))), equals(end_of(transpose(across)) + transpose(down)));
  CHECK_THAT(end_of(astype(x, DType::float32)), equals(end));
  CHECK_THAT(end_of(astype(x, DType::uint8)), equals(end));
  CHECK_THAT(end_of(flip(x, 1)), equals(flip(end, 1)));
}

TEST_CASE_METHOD(Huge, "elementwise ops reach past 2^31 elements") {
  CHECK_THAT(end_of(x), equals(end));
  CHECK_THAT(end_of(x * x), equals(end * end));
  CHECK_THAT(end_of(x - transpose(x)), equals(end - (end_of(transpose(across)) + transpose(down))));
}

TEST_CASE_METHOD(Huge, "reductions reach past 2^31 elements") {
  CHECK_THAT(end_of(mean(x, {.axes = 1})), close_to(mean(end, {.axes = 1}), 1e-3));
  CHECK_THAT(end_of(cumsum(astype(x, DType::float32), 1)), equals(cumsum(end, 1)));
  assign(select(select(x, 0, -1), 0, -2), half_on_device(full({}, 99)));
  CHECK(argmax(x).item<std::int64_t>() == side * side - 2);
  CHECK(select(argmax(x, {.axes = 0}), 0, -2).item<std::int64_t>() == side - 1);
}

TEST_CASE_METHOD(Huge, "row-wise ops reach past 2^31 elements") {
  CHECK_THAT(end_of(log_softmax(x)), close_to(log_softmax(end), 2e-3));
  CHECK_THAT(end_of(layer_norm(x)), close_to(layer_norm(end), 2e-3));
  CHECK_THAT(end_of(gather(x, arange(side, {.device = device()}))), equals(end));
  const Tensor weights = down / 1024;
  CHECK_THAT(end_of(matmul(x, half_on_device(weights))), close_to(matmul(end, weights), 2e-3));
}

TEST_CASE_METHOD(Huge, "concat and pooling reach past 2^31 elements") {
  CHECK_THAT(end_of(concat({x, half_on_device(down)}, 1)), equals(concat({end, end_of(down)}, 1)));
  const auto pooled = [](const Tensor& y) {
    return squeeze(max_pool(unsqueeze(y, 1), {.kernel = 2, .stride = 1}), 1);
  };
  CHECK_THAT(end_of(pooled(x)), equals(pooled(end)));
}

}  // namespace spool::test
