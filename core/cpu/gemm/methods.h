// spool's own matrix products, among which gemm chooses. They run on the calling thread.
#pragma once

#include <tuple>

#include <spool/core/cpu/gemm/gemm.h>

namespace spool::detail::cpu {

template <class T, class Left = GemmInput<T>>
using GemmMethod = void (*)(const Gemm<T, Left>& problem);
template <class T>
using BlockMethod = void (*)(const Gemm<T>& problem, T* scratch);

struct TiledGemms {
  std::tuple<GemmMethod<float>, GemmMethod<double>, GemmMethod<float, GatheredInput<float>>> any;
  /// For a b that fits the second-level cache, and many rows of a that are each contiguous.
  /// `scratch` has room for b.
  std::tuple<BlockMethod<float>, BlockMethod<double>> blocked;
  bool uses_avx2;
  /// The bytes in a row of a tile. tiled_gemm never copies a b whose rows are just that long.
  std::int64_t row_bytes;
};

template <class T>
struct ThinGemms {
  GemmMethod<T> by_dots;  ///< The rows of a and the columns of b must be contiguous.
  GemmMethod<T> by_rows;  ///< The rows of b must be contiguous.
};
using AllThinGemms = std::tuple<ThinGemms<float>, ThinGemms<double>>;

/// The methods for the best instruction set that this processor has.
const TiledGemms& tiled_gemms();
AllThinGemms thin_gemms();

/// For any problem. It needs no set-up, so it beats the libraries on small ones.
template <class T, class Left>
void tiled_gemm(const Gemm<T, Left>& problem) {
  std::get<GemmMethod<T, Left>>(tiled_gemms().any)(problem);
}

}  // namespace spool::detail::cpu
