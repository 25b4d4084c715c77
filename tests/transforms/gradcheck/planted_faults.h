// Functions and networks with a known fault in their gradient, for measuring gradcheck.
#pragma once

#include <cstdint>
#include <string_view>

#include <spool/core/device.h>
#include <spool/transforms/gradcheck.h>

namespace spool::test {

enum class Fault : std::uint8_t {
  none,
  zero,
  sign,
  half,
  nine_tenths,
  off_by_one,   ///< A mean's gradient divides by n - 1.
  one_element,  ///< One element's gradient is doubled.
  strides,      ///< Backward reads its gradient as if that were contiguous.
};
inline constexpr Fault wrong_gradients[] = {
    Fault::zero,       Fault::sign,        Fault::half,   Fault::nine_tenths,
    Fault::off_by_one, Fault::one_element, Fault::strides};
std::string_view name_of(Fault fault);

/// The identity, with that fault in its backward.
Tensor with_fault(const Tensor& x, Fault fault, std::int64_t element = 0);

struct Trial {
  Fault fault = Fault::none;
  DType dtype = DType::float32;
  bool fast = false;
  std::uint64_t seed = 0;
  Device device = Device::cpu();
};

struct Outcome {
  GradcheckResult result;
  /// Whether the planted error is below the resolution that the result states.
  bool is_below_resolution = false;
};

/// Checks scale * mean((x - y)^2) for an even seed, and scale * mean(y * tanh(x)) for an odd one,
/// where x and y have `size` normal elements.
Outcome check_mean(const Trial& trial, std::int64_t size, double scale);

enum class Network : std::uint8_t { relu_mlp, convolutional, transformer, lstm };
inline constexpr Network networks[] = {Network::relu_mlp, Network::convolutional,
                                       Network::transformer, Network::lstm};
std::string_view name_of(Network network);

/// Checks a classifier's loss for all its parameters. The fault lies before the last layer.
GradcheckResult check_network(const Trial& trial, Network network);

}  // namespace spool::test
