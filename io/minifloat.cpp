#include <spool/io/minifloat.h>

#include <cmath>

namespace spool::detail {
namespace {

/// A sign bit, an exponent and a mantissa, with subnormals and no special values.
float decode_finite(std::uint8_t code, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const bool is_negative = (code >> (mantissa_bits + exponent_bits)) % 2 != 0;
  const int significand = exponent == 0 ? 2 * mantissa : mantissa + (1 << mantissa_bits);
  const float magnitude =
      std::ldexp(static_cast<float>(significand), exponent - bias - mantissa_bits);
  return is_negative ? -magnitude : magnitude;
}

constexpr std::uint8_t sign_bit = 0x80;

}  // namespace

float decode_e4m3(std::uint8_t code) {
  return code % sign_bit == 0x7f ? NAN : decode_finite(code, 4, 3, 7);
}

float decode_e5m2(std::uint8_t code) {
  constexpr std::uint8_t infinity = 0x7c;
  if (code % sign_bit > infinity) return NAN;
  const float value = decode_finite(code, 5, 2, 15);
  return code % sign_bit == infinity ? std::copysign(INFINITY, value) : value;
}

float decode_e4m3_fnuz(std::uint8_t code) {
  return code == sign_bit ? NAN : decode_finite(code, 4, 3, 8);
}

float decode_e5m2_fnuz(std::uint8_t code) {
  return code == sign_bit ? NAN : decode_finite(code, 5, 2, 16);
}

float decode_e8m0(std::uint8_t code) { return code == 0xff ? NAN : std::ldexp(1.0F, code - 127); }

float decode_e2m1(std::uint8_t code) { return decode_finite(code, 2, 1, 1); }

}  // namespace spool::detail
