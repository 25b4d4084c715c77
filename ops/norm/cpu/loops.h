// The vectorised loops of normalisation on the CPU. Sums are taken in double.
#pragma once

#include <cstdint>
#include <tuple>

#include <spool/core/numbers.h>
#include <spool/ops/norm/detail/formulas.h>

namespace spool::detail::cpu {

/// An optional array without its first `count` elements.
template <class T>
T* skip(T* array, std::int64_t count) {
  return array == nullptr ? array : array + count;
}

/// `rows` rows of `width` elements of x, and of the gradient g unless that is null.
template <class T>
struct Rows {
  const T* x;
  const T* grad;
  std::int64_t rows;
  std::int64_t width;

  Rows part(std::int64_t begin, std::int64_t end) const {
    return {x + begin * width, skip(grad, begin * width), end - begin, width};
  }
};

/// `count` maps, as an array for each member of Affine.
template <class T>
struct Maps {
  T* members;
  std::int64_t count;

  T* member(std::int64_t index) const { return members + index * count; }
  Affine<T> get(std::int64_t i) const {
    return {member(0)[i], member(1)[i], member(2)[i], member(3)[i], member(4)[i]};
  }
  void set(std::int64_t i, const Affine<T>& map) const {
    member(0)[i] = map.center;
    member(1)[i] = map.scale;
    member(2)[i] = map.shift;
    member(3)[i] = map.grad_weight;
    member(4)[i] = map.grad_scale;
  }
};

/// The sums that become the gradients of a bias and a weight. Both are null if neither is wanted.
struct ParameterSums {
  double* for_bias;
  double* for_weight;

  ParameterSums from(std::int64_t i) const { return {skip(for_bias, i), skip(for_weight, i)}; }
  void add(std::int64_t i, Sums sums) const {
    if (for_bias == nullptr) return;
    for_bias[i] += sums.first;
    for_weight[i] += sums.second;
  }
};

/// For tensors of S. The 16-bit floats are converted in registers.
template <class S>
struct NormLoops {
  using T = Compute<S>;

  /// Row i belongs to channel (first + i) % channels. Adds to sums[channel] and, for Sums::second,
  /// to sums[channels + channel].
  void (*sum_rows)(Rows<S> in, std::int64_t first, std::int64_t channels, const double* pivots,
                   double* sums);
  void (*map_rows)(Rows<S> in, std::int64_t first, Maps<T> maps, S* out);
  /// The same with a pivot, two sums and a map for each column.
  void (*sum_columns)(Rows<S> in, const double* pivots, double* sums);
  void (*map_columns)(Rows<S> in, Maps<T> maps, S* out);

  /// Row i is the whole of group first + i, which needs split.sample.outer to be 1. With
  /// one group in a sample and one element in a channel, this is layer_norm.
  void (*group_norm)(Rows<S> in, std::int64_t first, GroupSplit split, GroupForward<T> forward,
                     S* y);
  /// `x_grad` may be null.
  void (*group_norm_backward)(Rows<S> in, std::int64_t first, GroupSplit split,
                              GroupBackward<T> backward, ParameterSums sums, S* x_grad);
};

using AllNormLoops =
    std::tuple<NormLoops<float>, NormLoops<double>, NormLoops<Float16>, NormLoops<BFloat16>>;

/// The loops for the best instruction set that this processor has.
AllNormLoops norm_loops();

}  // namespace spool::detail::cpu
