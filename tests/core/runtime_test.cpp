// What lies around tensors: devices and random numbers.
#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include <spool/core/philox.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using enum DType;

TEST_CASE("devices are named and parsed") {
  CHECK(Device::parse("cpu") == Device::cpu());
  CHECK(Device::parse("cuda") == Device::cuda(0));
  CHECK(to_string(Device::parse("cuda:12")) == "cuda:12");
  for (const char* text : {"", "gpu", "cuda:", "cuda:1x", "cuda:-1", "cuda:99999999999"}) {
    CHECK_THROWS_AS(Device::parse(text), InvalidArgument);
  }
  CHECK_FALSE(device_name(device()).empty());
}

TEST_CASE("asking for a GPU that is not there says why") {
  const Device absent = Device::cuda(cuda_device_count());
  CHECK_THROWS_AS(zeros({1}, {.device = absent}), DeviceError);
  CHECK_THROWS_WITH(zeros({1}, {.device = absent}),
                    mentions({to_string(absent), "not available:"}));
  CHECK(Device::best().is_cuda() == (cuda_device_count() > 0 && !is_emulated()));
}

TEST_CASE("the generator is Philox 4x32-10") {
  // The known answers for a counter and key of all zeros, and of all ones.
  const auto words = [](std::uint64_t all) {
    const detail::RandomBits bits = detail::philox(all, all, all);
    return std::vector<std::uint32_t>(bits.word, bits.word + 4);
  };
  CHECK(words(0) == std::vector<std::uint32_t>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(words(UINT64_MAX) ==
        std::vector<std::uint32_t>{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
}

TEST_CASE("every device and thread count draws the same numbers") {
  const std::int64_t count = is_emulated() ? 1003 : 100'003;
  const auto draw = [&](Device where, int threads, DType dtype) {
    const Threads guard(threads);
    manual_seed(7);
    return Tensors{rand({count}, {.dtype = dtype, .device = where}),
                   randint(-5, 200, {count}, {.device = where}),
                   randn({count}, {.dtype = dtype, .device = where})};
  };
  for (const DType dtype : {float32, float64, complex64}) {
    const Tensors expected = draw(Device::cpu(), 1, dtype);
    const Tensors actual = draw(device(), 3, dtype);
    CHECK_THAT(actual[0], equals(expected[0]));
    CHECK_THAT(actual[1], equals(expected[1]));
    CHECK_THAT(actual[2], close_to(expected[2], dtype == float64 ? 1e-13 : 1e-5));
  }
}

TEST_CASE("draws have the moments and range of their distribution") {
  constexpr std::int64_t count = 40'000;
  const auto moment = [](const std::vector<double>& x, int power) {
    double sum = 0;
    for (const double value : x) sum += std::pow(value, power);
    return sum / static_cast<double>(x.size());
  };
  // Each margin is at least four standard errors.
  for (const DType dtype : {bfloat16, float16, float32, float64}) {
    INFO(dtype);
    const TensorOptions options{.dtype = dtype, .device = device()};
    const std::vector<double> uniform = rand({count}, options).to_vector<double>();
    CHECK(*std::min_element(uniform.begin(), uniform.end()) >= 0);
    CHECK(*std::max_element(uniform.begin(), uniform.end()) < 1);
    CHECK(std::abs(moment(uniform, 1) - 0.5) < 0.008);
    const std::vector<double> normal = randn({count}, options).to_vector<double>();
    CHECK(std::abs(moment(normal, 1)) < 0.02);
    CHECK(std::abs(moment(normal, 2) - 1) < 0.03);
    CHECK(std::abs(moment(normal, 4) - 3) < 0.2);
  }
  const std::vector<int> dice = randint(1, 7, {count}, {.device = device()}).to_vector<int>();
  for (int face = 1; face <= 6; ++face) {
    CHECK(std::abs(std::count(dice.begin(), dice.end(), face) - count / 6) < 300);
  }
}

TEST_CASE("randperm holds each index once") {
  std::vector<int> order = randperm(100, {.device = device()}).to_vector<int>();
  CHECK_FALSE(std::is_sorted(order.begin(), order.end()));
  std::sort(order.begin(), order.end());
  CHECK(order == arange(100).to_vector<int>());
}

TEST_CASE("the random state can be replayed, and scoped") {
  const RandomState start = random_state();
  const Tensor first = rand({4});
  CHECK_THAT(rand({4}), !equals(first));
  const RandomState later = random_state();
  {
    const RandomScope scope(start);
    CHECK_THAT(rand({4}), equals(first));
  }
  CHECK(random_state() == later);
  set_random_state(start);
  CHECK_THAT(rand({4}), equals(first));
}

TEST_CASE("impossible draws are refused") {
  CHECK_THROWS_WITH(rand({1}, {.dtype = int32}), mentions({"rand", "int32"}));
  CHECK_THROWS_WITH(randint(3, 3, {1}), mentions({"randint", "low"}));
  CHECK_THROWS_WITH(randint(0, 257, {1}, {.dtype = uint8}), mentions({"uint8", "256"}));
}

}  // namespace
}  // namespace spool::test
