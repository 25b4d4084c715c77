// One call of attention, as the kernels of any device see it.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include <spool/core/philox.h>
#include <spool/core/portable.h>
#include <spool/core/raw.h>

namespace spool::detail::attention {

/// Where each member of a batch lies in one tensor.
struct MemberLayout {
  static constexpr int most_axes = 8;

  int rank = 0;
  std::int64_t sizes[most_axes] = {};
  std::int64_t strides[most_axes] = {};

  SPOOL_HOST_DEVICE std::int64_t offset(std::int64_t member) const {
    std::int64_t total = 0;
    for (int axis = rank - 1; axis > 0; --axis) {
      total += member % sizes[axis] * strides[axis];
      member /= sizes[axis];
    }
    return total + member * strides[0];
  }
};

/// `data` is null for a tensor that is unset. A stride is 0 where it is broadcast.
template <class T>
struct Matrix {
  T* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  SPOOL_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  SPOOL_HOST_DEVICE T* row(std::int64_t i) const { return data + i * row_stride; }
  SPOOL_HOST_DEVICE T& operator()(std::int64_t i, std::int64_t j) const {
    return row(i)[j * column_stride];
  }
};

template <class T>
struct Matrices {
  Matrix<T> first;
  MemberLayout layout;

  SPOOL_HOST_DEVICE Matrix<T> operator[](std::int64_t member) const {
    return {first.data + layout.offset(member), first.row_stride, first.column_stride};
  }
};

/// Numbers the members of a batch so that those which share their keys and values are neighbours.
class Batch {
 public:
  /// `of_keys` has the rank of `all`, to which it broadcasts. At most MemberLayout::most_axes of
  /// those axes are longer than 1.
  Batch(const Shape& all, const Shape& of_keys)
      : members(all.numel()), sharing(members / of_keys.numel()) {
    for (const bool is_shared : {false, true}) {
      for (std::int64_t axis = 0; axis < all.rank(); ++axis) {
        if (all[axis] == 1 || (of_keys[axis] == 1) != is_shared) continue;
        sizes_.push_back(all[axis]);
        places_.push_back(all.rank() + 1 - axis);
      }
    }
  }

  /// For matrices that broadcast to the batch.
  MemberLayout layout(const Shape& shape, const Strides& strides) const {
    MemberLayout result{static_cast<int>(sizes_.rank())};
    for (int axis = 0; axis < result.rank; ++axis) {
      result.sizes[axis] = sizes_[axis];
      result.strides[axis] = stride_at(shape, strides, places_[axis]);
    }
    return result;
  }

  template <class T>
  Matrices<T> of(const Tensor& x) const {
    if (!x.defined()) return {};
    return {{data_or_null<T>(x), stride_at(x.shape(), x.strides(), 1),
             stride_at(x.shape(), x.strides(), 0)},
            layout(x.shape(), x.strides())};
  }

  std::int64_t members;
  std::int64_t sharing;  ///< The size of each group of such neighbours.

 private:
  /// `place` counts axes from the last.
  static std::int64_t stride_at(const Shape& shape, const Strides& strides, std::int64_t place) {
    const std::int64_t axis = shape.rank() - 1 - place;
    return axis >= 0 && shape[axis] > 1 ? strides[axis] : 0;
  }

  Shape sizes_;
  Shape places_;
};

/// No size is 0. The rows of the first three are contiguous, and the bias has their dtype or their
/// compute dtype.
struct Problem {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor allowed;
  Tensor bias;
  Batch batch;
  double scale;
  /// Query i sees the keys up to i + lead. That is all of them if attention is not causal.
  std::int64_t lead;
  /// Its elements multiply the weights. `draws` says where those of each member start.
  std::optional<RandomDraw> dropout;
  MemberLayout draws;
  bool is_recorded;
};

/// A query's weight for a key is exp(score - maximum) * inverse_sum. Their logarithm would lose the
/// second term beside a large bias.
template <class T>
struct Normalizer {
  T maximum;
  T inverse_sum;  ///< The largest weight, or 0 if the query sees nothing.

  /// A query's score gradients add up to 0. Where one weight is nearly 1, the usual formula for its
  /// gradient cancels, so it is taken as minus the sum of the others. That is the weight above
  /// this.
  SPOOL_HOST_DEVICE T dominance() const { return inverse_sum > T(0.9) ? T(0.5) : T(2); }
};

inline bool has_half_bias(const Problem& p) { return p.bias.defined() && is_half(p.bias.dtype()); }

/// A Problem whose inputs have elements of type `Stored`.
template <class Stored>
struct Inputs {
  using T = Compute<Stored>;

  explicit Inputs(const Problem& p)
      : query(p.batch.of<const Stored>(p.query)),
        key(p.batch.of<const Stored>(p.key)),
        value(p.batch.of<const Stored>(p.value)),
        allowed(p.batch.of<const bool>(p.allowed)),
        bias(p.batch.of<const T>(has_half_bias(p) ? Tensor() : p.bias)),
        half_bias(p.batch.of<const Stored>(has_half_bias(p) ? p.bias : Tensor())),
        members(p.batch.members),
        sharing(p.batch.sharing),
        queries(p.query.size(-2)),
        keys(p.key.size(-2)),
        features(p.query.size(-1)),
        value_features(p.value.size(-1)),
        scale(static_cast<T>(p.scale)),
        lead(p.lead),
        drops(p.dropout.has_value()),
        dropout(p.dropout.value_or(RandomDraw())),
        draws(p.draws) {}

  /// The end of the keys that causality leaves to the queries before `end`.
  SPOOL_HOST_DEVICE std::int64_t keys_for(std::int64_t end) const {
    return end + lead < keys ? end + lead : keys;
  }

  Matrices<const Stored> query;
  Matrices<const Stored> key;
  Matrices<const Stored> value;
  Matrices<const bool> allowed;
  /// At most one of these is set.
  Matrices<const T> bias;
  Matrices<const Stored> half_bias;
  std::int64_t members;
  std::int64_t sharing;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t features;
  std::int64_t value_features;
  T scale;
  std::int64_t lead;
  bool drops;
  RandomDraw dropout;
  MemberLayout draws;
};

/// These are contiguous, have the whole batch's axes and are in the compute dtype.
struct Solution {
  Tensor output;       ///< [..., L, V]
  Tensor normalizers;  ///< [..., L, 2]
};

/// These are contiguous and in the compute dtype, and are unset if they are not wanted.
struct Gradients {
  Tensor query;  ///< With the whole batch's axes.
  /// With one member for each group that shares them.
  Tensor key;
  Tensor value;
  Tensor bias;  ///< [..., L or 1, S], with the whole batch's axes. It starts as zeros.
};

template <class T>
struct Outputs {
  Outputs(const Batch& batch, const Solution& solution)
      : output(batch.of<T>(solution.output)), normalizers(batch.of<T>(solution.normalizers)) {}

  SPOOL_HOST_DEVICE Normalizer<T>* normalizers_of(std::int64_t member) const {
    return reinterpret_cast<Normalizer<T>*>(normalizers[member].data);
  }

  Matrices<T> output;
  Matrices<T> normalizers;
};

template <class T>
struct Slopes {
  Slopes(const Batch& batch, const Tensor& of_output, const Gradients& gradients)
      : output(batch.of<const T>(of_output)),
        query(batch.of<T>(gradients.query)),
        key(batch.of<T>(gradients.key)),
        value(batch.of<T>(gradients.value)),
        bias(batch.of<T>(gradients.bias)) {}

  Matrices<const T> output;
  Matrices<T> query;
  Matrices<T> key;
  Matrices<T> value;
  Matrices<T> bias;
};

/// The weight of a hidden key, and its score's gradient. Products pass over it, since 0 times the
/// NaN that such a key may hold is NaN.
template <class T>
inline constexpr T hidden_weight = T(-0.0);

template <class T>
SPOOL_HOST_DEVICE bool is_hidden(T weight) {
  return weight == 0 && std::signbit(weight);
}

}  // namespace spool::detail::attention
