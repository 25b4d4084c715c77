// The floats of 8 bits and fewer that quantised models are stored in. bfloat16 holds all of their
// values exactly.
#pragma once

#include <cstdint>

namespace spool::detail {

/// The encodings of the OCP's 8-bit and microscaling specifications, and the FNUZ variants, which
/// have no infinities and put their one NaN in the place of negative zero.
float decode_e4m3(std::uint8_t code);
float decode_e5m2(std::uint8_t code);
float decode_e4m3_fnuz(std::uint8_t code);
float decode_e5m2_fnuz(std::uint8_t code);
float decode_e8m0(std::uint8_t code);
/// Of the low four bits.
float decode_e2m1(std::uint8_t code);

}  // namespace spool::detail
