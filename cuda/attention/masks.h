// What is done to a tile of scores besides its product: the scale, the bias, masks and dropout.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <numbers>

#include <spool/core/philox.h>
#include <spool/cuda/attention/products.h>

namespace spool::detail::cuda::flash {

/// What to subtract from the scores. A query that has seen nothing so far must not get NaN.
template <class T>
__device__ T shift_for(T maximum) {
  return maximum == -INFINITY ? 0 : maximum;
}

/// e^x for x up to 0, with an absolute error of float32's.
__device__ inline float weight_for(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }
__device__ inline double weight_for(double x) { return exp(x); }

/// Never fused with what follows, so that every pass finds the same scores.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

/// Whether dropout keeps each of 32 elements of its draw, from `first` on.
template <class T>
__device__ __attribute__((noinline)) unsigned kept_bits(std::uint64_t seed, std::uint64_t draw,
                                                        int64_t first, T probability) {
  constexpr int per_block = values_per_block<T>;
  const int skipped = static_cast<int>(first % per_block);
  std::uint64_t kept = 0;
#pragma unroll 1
  for (int at = 0; at < skipped + warp_size; at += per_block) {
    const RandomBits bits = philox(seed, draw, (first + at) / per_block);
#pragma unroll
    for (int i = 0; i < per_block; ++i)
      kept |= std::uint64_t{unit_value<T>(bits, i) < probability} << (at + i);
  }
  return static_cast<unsigned>(kept >> skipped);
}

/// For the tiles of one member. The owned rows are queries, or else `is_mirrored`.
template <class Tiling, bool is_mirrored = false>
class Masks {
 public:
  using Stored = typename Tiling::Stored;
  using T = typename Tiling::T;
  using Scores = Fragment<T, streamed>;
  static_assert(streamed == warp_size, "the streamed keys fill one word of bits");
  static constexpr int queries = is_mirrored ? streamed : owned;
  static constexpr int keys = is_mirrored ? owned : streamed;

  /// A word for each query and 32 keys.
  using Bits = unsigned[keys / warp_size][queries];
  struct Shared {
    Bits visible;
    Bits kept;
  };

  __device__ Masks(Shared& shared, const attention::Inputs<Stored>& in, int64_t member)
      : shared_(shared),
        in_(in),
        allowed_(member_of(in.allowed, member)),
        bias_(member_of(in.bias, member)),
        half_bias_(member_of(in.half_bias, member)),
        first_draw_(in.drops ? offset_of(in.draws, member) : 0) {}

  /// Turns to the tile that starts there, and says whether any of it is visible. The whole block
  /// must call it.
  __device__ bool move_to(int64_t first_query, int64_t first_key) {
    first_query_ = first_query;
    first_key_ = first_key;
    is_plain_ = !has_masks() && !in_.drops && first_query + queries <= in_.queries &&
                first_key + keys <= in_.keys_for(first_query + 1);
    if (is_plain_) return true;

    __syncthreads();  // All have read the last tile's bits.
    const int query = static_cast<int>(threadIdx.x) % queries;
    const int word = static_cast<int>(threadIdx.x) / queries;
    unsigned visible = 0;
    if (word < keys / warp_size) {
      const int64_t i = first_query + query;
      const int64_t j = first_key + int64_t{word} * warp_size;
      const int64_t seen = i < in_.queries ? in_.keys_for(i + 1) - j : 0;
      visible = seen <= 0 ? 0 : seen >= warp_size ? whole_warp : (1U << seen) - 1;
      if (has_masks()) visible &= unmasked_bits(i - lane(), j);
      shared_.visible[word][query] = visible;
      if (in_.drops) {
        shared_.kept[word][query] =
            visible == 0
                ? 0
                : kept_bits(in_.dropout.seed, in_.dropout.index, first_draw_ + i * in_.keys + j,
                            static_cast<T>(in_.dropout.probability));
      }
    }
    return __syncthreads_or(visible != 0) != 0;
  }

  /// Makes scores of the products of queries and keys. A hidden one is -inf.
  __device__ void score(Scores& x) const {
    Scores::for_each([&](int i, int j) { x(i, j) = rounded_product(x(i, j), in_.scale); });
    if (bias_) add(x, bias_);
    if (HalfPrecision<Stored> && half_bias_) add(x, half_bias_);
    hide(x, -INFINITY);
  }

  __device__ void drop(Scores& x) const {
    if (!in_.drops) return;
    const auto scale = static_cast<T>(in_.dropout.scale);
    Scores::for_each([&](int i, int j) { x(i, j) *= bit(shared_.kept, i, j) ? scale : 0; });
  }

  __device__ void hide(Scores& x, T hidden = attention::hidden_weight<T>) const {
    if (is_plain_) return;
    Scores::for_each(
        [&](int i, int j) { x(i, j) = bit(shared_.visible, i, j) ? x(i, j) : hidden; });
  }

 private:
  __device__ static int query_at(int i, int j) {
    return is_mirrored ? Scores::column(j) : Scores::row(i);
  }
  __device__ static int key_at(int i, int j) {
    return is_mirrored ? Scores::row(i) : Scores::column(j);
  }

  __device__ static bool bit(const Bits& bits, int i, int j) {
    const auto key = static_cast<unsigned>(key_at(i, j));
    const unsigned word = is_mirrored ? key / warp_size : 0;
    return (bits[word][query_at(i, j)] >> key % warp_size & 1) != 0;
  }

  __device__ bool has_masks() const { return allowed_ || bias_ || half_bias_; }

  /// The warp reads 32 queries' masks for 32 keys, and each lane gets those of one query.
  __device__ unsigned unmasked_bits(int64_t first_query, int64_t first_key) const {
    const int64_t j = first_key + lane();
    const auto bits_of = [&](int64_t i) {
      bool is_open = i < in_.queries && j < in_.keys;
      if (allowed_) is_open = is_open && allowed_(i, j);
      if (bias_) is_open = is_open && bias_(i, j) != -INFINITY;
      if (half_bias_) is_open = is_open && static_cast<T>(half_bias_(i, j)) != -INFINITY;
      return __ballot_sync(whole_warp, is_open);
    };
    if ((allowed_.row_stride | bias_.row_stride | half_bias_.row_stride) == 0) return bits_of(0);
    unsigned own = 0;
#pragma unroll 8
    for (int query = 0; query < warp_size; ++query) {
      const unsigned bits = bits_of(first_query + query);
      if (query == lane()) own = bits;
    }
    return own;
  }

  template <class Element>
  __device__ void add(Scores& x, Matrix<const Element> bias) const {
    bias.data = &bias(first_query_, first_key_);
    Scores::for_each([&](int i, int j) {
      if (bit(shared_.visible, i, j)) x(i, j) += static_cast<T>(bias(query_at(i, j), key_at(i, j)));
    });
  }

  Shared& shared_;
  const attention::Inputs<Stored>& in_;
  Matrix<const bool> allowed_;
  Matrix<const T> bias_;
  Matrix<const Stored> half_bias_;
  int64_t first_draw_;
  int64_t first_query_ = 0;
  int64_t first_key_ = 0;
  bool is_plain_ = false;  ///< Whether the tile is whole, and has nothing but its scale.
};

}  // namespace spool::detail::cuda::flash
