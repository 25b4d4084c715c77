// The transforms of Winograd's F(2 x 2, 3 x 3), named as by Lavin and Gray (2016). An output tile
// of 2 x 2 is Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A, for the 4 x 4 input cells x and the 3 x 3 taps w.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace spool::detail::cpu {
namespace winograd {

/// A transform takes any multiple of this many channels.
inline constexpr std::int64_t channel_unit = 8;

/// The first channel of each cell of a tile, row after row.
template <int Side>
using Cells = std::array<float*, std::size_t{Side} * Side>;

/// A transformed tile of 4 x 4, whose cells are `pitch` apart.
struct Planes {
  float* data;
  std::int64_t pitch;
};

struct Transforms {
  /// Bᵀ x B
  void (*from_inputs)(Planes to, const Cells<4>& x, std::int64_t channels);
  /// G w Gᵀ
  void (*from_taps)(Planes to, const Cells<3>& w, std::int64_t channels);
  /// A y Aᵀ
  void (*from_results)(Planes to, const Cells<2>& y, std::int64_t channels);
  /// Aᵀ m A + bias. These two return whether all that they wrote is finite.
  bool (*to_results)(const Cells<2>& y, Planes m, const float* bias, std::int64_t channels);
  /// Gᵀ m G
  bool (*to_taps)(const Cells<3>& w, Planes m, std::int64_t channels);
};

}  // namespace winograd

/// The transforms for the best instruction set that this processor has.
winograd::Transforms winograd_transforms();

}  // namespace spool::detail::cpu
