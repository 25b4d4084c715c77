#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <ranges>
#include <span>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/core/threads.h>
#include <spool/ops/norm/cpu/loops.h>

namespace spool::detail::cpu {
namespace {

/// The cost of a row's square root and divisions, in simple operations.
constexpr std::int64_t row_cost = 32;
/// The cost of gathering a channel's sums and making its map.
constexpr std::int64_t channel_cost = 16;

template <class T>
Tensor scratch(std::int64_t count) {
  return allocate({count}, dtype_of<T>, Device::cpu());
}

/// Shares out rows that cost `cost` each, gives each thread zeroed sums to add to, and writes their
/// totals.
void sum_in_parts(std::int64_t rows, std::int64_t cost, std::span<double> totals,
                  FunctionRef<void(std::int64_t, std::int64_t, double*)> add_rows) {
  const std::int64_t parts = std::min(rows, threads_for(rows * cost));
  const std::int64_t count = std::ssize(totals);
  std::ranges::fill(totals, 0);
  if (parts == 1) return add_rows(0, rows, totals.data());

  // The gap keeps the threads, and their prefetchers, off each other's cache lines.
  const std::int64_t pitch = ceil_div(count, 8) * 8 + 512;
  const Tensor memory = scratch<double>(parts * pitch);
  auto* const all = memory.data<double>();
  for_each_part(parts, rows, [&](std::int64_t part, std::int64_t begin, std::int64_t end) {
    std::fill_n(all + part * pitch, count, 0);
    add_rows(begin, end, all + part * pitch);
  });
  parallel_for(count, parts, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t part = 0; part < parts; ++part) {
      for (std::int64_t i = begin; i < end; ++i) totals[i] += all[part * pitch + i];
    }
  });
}

/// Writes those gradients of the weight and the bias that are wanted. `add_rows` finds their sums,
/// as in sum_in_parts.
template <class T>
void sum_parameter_gradients(
    const NormBackward& args, std::int64_t size, std::int64_t rows, std::int64_t cost,
    FunctionRef<void(std::int64_t, std::int64_t, ParameterSums)> add_rows) {
  const bool has_sums = args.weight_grad.defined() || args.bias_grad.defined();
  const Tensor memory = scratch<double>(has_sums ? 2 * size : 0);
  auto* const total = memory.data<double>();
  sum_in_parts(rows, cost, {total, static_cast<std::size_t>(memory.numel())},
               [&](std::int64_t begin, std::int64_t end, double* sums) {
                 add_rows(begin, end,
                          has_sums ? ParameterSums{sums, sums + size} : ParameterSums{});
               });
  if (args.bias_grad.defined()) std::copy_n(total, size, args.bias_grad.data<T>());
  if (args.weight_grad.defined()) std::copy_n(total + size, size, args.weight_grad.data<T>());
}

/// The two passes over the channels of a tensor, which it sees as a matrix. Where a channel's
/// elements come in long runs, each run is a row. Otherwise a row holds all the channels, and each
/// column belongs to one. A slot holds the pivot, the sums and the map of one channel in the first
/// case, and of one column in the second. Between the passes, channel i has those in slot i.
template <class S>
class Channels {
 public:
  using T = Compute<S>;

  explicit Channels(const AxisSplit& split)
      : count_(split.size), by_rows_(split.inner >= 32), run_(by_rows_ ? 1 : split.inner) {
    width_ = by_rows_ ? split.inner : split.size * split.inner;
    // Several short rows make one that is a whole number of vectors.
    if (!by_rows_ && width_ < 128) width_ *= std::gcd(split.outer, 16 / std::gcd(width_, 16));
    rows_ = split.outer * split.size * split.inner / width_;
    slots_ = by_rows_ ? count_ : width_;
    doubles_ = scratch<double>(3 * slots_);
    members_ = scratch<T>(affine_members * slots_);
    pivots_ = doubles_.data<double>();
    sums_ = pivots_ + slots_;
    maps_ = {members_.data<T>(), slots_};
  }

  void set_pivot(std::int64_t channel, double pivot) { pivots_[channel] = pivot; }

  /// Sums each channel about its pivot, which must be set anew for each call.
  void measure(const S* x, const S* grad) {
    spread(pivots_);
    const auto add_rows = [&](std::int64_t begin, std::int64_t end, double* sums) {
      const Rows<S> in = Rows<S>{x, grad, rows_, width_}.part(begin, end);
      if (by_rows_) return loops_.sum_rows(in, begin, count_, pivots_, sums);
      loops_.sum_columns(in, pivots_, sums);
    };
    sum_in_parts(rows_, width_, {sums_, static_cast<std::size_t>(2 * slots_)}, add_rows);
    gather(sums_);
    gather(sums_ + slots_);
  }

  Sums sums(std::int64_t channel) const { return {sums_[channel], sums_[slots_ + channel]}; }

  void set_map(std::int64_t channel, const Affine<T>& map) { maps_.set(channel, map); }

  /// Applies the maps, which must be set anew for each call.
  void map(const S* x, const S* grad, S* out) {
    for (std::int64_t i = 0; i < affine_members; ++i) spread(maps_.member(i));
    parallel_for(rows_, width_, [&](std::int64_t begin, std::int64_t end) {
      const Rows<S> in = Rows<S>{x, grad, rows_, width_}.part(begin, end);
      if (by_rows_) return loops_.map_rows(in, begin, maps_, out + begin * width_);
      loops_.map_columns(in, maps_, out + begin * width_);
    });
  }

 private:
  /// Copies each channel's value to all its slots.
  template <class Value>
  void spread(Value* values) const {
    if (run_ > 1) {
      for (std::int64_t i = count_ - 1; i >= 0; --i) {
        std::fill_n(values + i * run_, run_, Value{values[i]});
      }
    }
    for (std::int64_t i = count_ * run_; i < slots_; ++i) values[i] = values[i - count_ * run_];
  }

  /// Adds up the slots of each channel.
  void gather(double* sums) const {
    for (std::int64_t i = slots_ - 1; i >= count_ * run_; --i) sums[i - count_ * run_] += sums[i];
    if (run_ == 1) return;
    for (std::int64_t i = 0; i < count_; ++i) {
      sums[i] = std::accumulate(sums + i * run_, sums + (i + 1) * run_, 0.0);
    }
  }

  NormLoops<S> loops_ = std::get<NormLoops<S>>(norm_loops());
  std::int64_t count_;
  bool by_rows_;
  std::int64_t run_;  ///< How many neighbouring slots belong to one channel.
  std::int64_t width_;
  std::int64_t rows_;
  std::int64_t slots_;
  Tensor doubles_;
  Tensor members_;
  double* pivots_;
  double* sums_;  ///< [2, slots]
  Maps<T> maps_;
};

/// The pieces into which group_norm cuts a tensor. Both passes run on one piece before the next, so
/// that the second finds it in the cache. A piece is a group where that is contiguous, and
/// otherwise a sample. Threads take whole pieces, unless those are large, or too few to share out
/// evenly.
struct Pieces {
  explicit Pieces(const GroupSplit& split)
      : are_groups(split.sample.outer == 1 &&
                   (split.sample.inner == 1 || are_enough(split.groups(), split.group_size()))),
        count(are_groups ? split.groups() : split.samples),
        size(are_groups ? split.group_size() : split.sample_size()),
        cost(are_groups || are_enough(count, size) ? size + overhead(split) : 0) {}

  /// The cache would not hold a larger piece for each thread.
  static constexpr std::int64_t largest_unshared = 1 << 20;

  static bool are_enough(std::int64_t count, std::int64_t size) {
    const std::int64_t threads = threads_for(size);
    if (threads > 1 && size > largest_unshared) return false;
    return count % threads == 0 || count >= 4 * threads;
  }

  /// The cost of the steps between a piece's two passes.
  std::int64_t overhead(const GroupSplit& split) const {
    if (are_groups) return row_cost;
    return split.groups_per_sample() * row_cost + split.sample.size * channel_cost;
  }

  /// The pieces from `begin` to `end`.
  template <class S>
  Rows<S> rows(const Tensor& x, const Tensor& grad, std::int64_t begin, std::int64_t end) const {
    return Rows<S>{data_or_null<S>(x), data_or_null<S>(grad), count, size}.part(begin, end);
  }

  bool are_groups;
  std::int64_t count;
  std::int64_t size;
  /// Of one piece, for sharing them out. It is 0 if the threads share each piece instead.
  std::int64_t cost;
};

/// The channels of a sample's g-th group.
auto channels_of(std::int64_t g, const GroupSplit& split) {
  return std::views::iota(g * split.run, (g + 1) * split.run);
}

/// NormLoops::group_norm for rows that are samples.
template <class S, class T = Compute<S>>
void normalize_samples(Rows<S> in, std::int64_t first, GroupSplit split, GroupForward<T> forward,
                       S* y) {
  Channels<S> channels(split.sample);
  const std::int64_t groups = split.groups_per_sample();
  for (std::int64_t i = 0; i < in.rows; ++i) {
    const S* const x = in.x + i * in.width;
    const std::int64_t first_group = (first + i) * groups;
    const auto pivot = [&](std::int64_t g) {
      return forward.pivot(static_cast<T>(x[g * split.run * split.sample.inner]));
    };
    for (std::int64_t g = 0; g < groups; ++g) {
      for (const std::int64_t c : channels_of(g, split)) channels.set_pivot(c, pivot(g));
    }
    channels.measure(x, nullptr);
    for (std::int64_t g = 0; g < groups; ++g) {
      Sums of_group{0, 0};
      for (const std::int64_t c : channels_of(g, split)) of_group = of_group + channels.sums(c);
      forward.finalize(first_group + g, of_group, pivot(g));
    }
    // In a loop of their own, the maps do not wait for each square root.
    for (std::int64_t g = 0; g < groups; ++g) {
      for (const std::int64_t c : channels_of(g, split)) {
        channels.set_map(c, forward.map(first_group + g, c));
      }
    }
    channels.map(x, nullptr, y + i * in.width);
  }
}

/// NormLoops::group_norm_backward for rows that are samples.
template <class S, class T = Compute<S>>
void differentiate_samples(Rows<S> in, std::int64_t first, GroupSplit split,
                           GroupBackward<T> backward, ParameterSums parameters, S* x_grad) {
  Channels<S> channels(split.sample);
  const std::int64_t groups = split.groups_per_sample();
  for (std::int64_t i = 0; i < in.rows; ++i) {
    const Rows<S> sample = in.part(i, i + 1);
    const std::int64_t first_group = (first + i) * groups;
    for (std::int64_t g = 0; g < groups; ++g) {
      const double pivot = backward.pivot(first_group + g);
      for (const std::int64_t c : channels_of(g, split)) channels.set_pivot(c, pivot);
    }
    channels.measure(sample.x, sample.grad);
    for (std::int64_t g = 0; g < groups; ++g) {
      Sums of_group{0, 0};
      for (const std::int64_t c : channels_of(g, split)) {
        const Sums own = channels.sums(c);
        parameters.add(c, backward.for_parameters(first_group + g, own));
        of_group = of_group + backward.for_group(c, own);
      }
      const Affine<T> map = backward.group_map(first_group + g, of_group);
      for (const std::int64_t c : channels_of(g, split)) {
        channels.set_map(c, backward.channel_map(map, c));
      }
    }
    if (x_grad != nullptr) channels.map(sample.x, sample.grad, x_grad + i * in.width);
  }
}

/// A row of layer_norm is a sample with one group, and a channel for each element.
GroupSplit as_groups(const Tensor& x, std::int64_t size) {
  return {x.numel() / size, {1, size, 1}, size};
}

struct CpuNorm final : NormKernels {
  void measure_channels(const AxisSplit& split, bool from_batch, const NormForward& args,
                        const RunningStatistics& running, const Tensor& maps) const override {
    dispatch<Floats>(args.x.dtype(), [&]<class S>() {
      using T = Compute<S>;
      const ChannelForward<T> forward(split, args, running);
      Affine<T>* const found = data_or_null<Affine<T>>(maps);
      if (!from_batch) {
        for (std::int64_t i = 0; i < split.size; ++i) found[i] = forward.from_running(i);
        return;
      }
      const S* const x = data_or_null<S>(args.x);
      const auto pivot = [&](std::int64_t i) { return static_cast<T>(x[i * split.inner]); };
      Channels<S> channels(split);
      for (std::int64_t i = 0; i < split.size; ++i) channels.set_pivot(i, pivot(i));
      channels.measure(x, nullptr);
      for (std::int64_t i = 0; i < split.size; ++i) {
        found[i] = forward.from_batch(i, channels.sums(i), pivot(i));
      }
    });
  }

  void measure_channels_backward(const AxisSplit& split, bool from_batch, const NormBackward& args,
                                 const Tensor& maps) const override {
    dispatch<Floats>(args.x.dtype(), [&]<class S>() {
      using T = Compute<S>;
      const ChannelBackward<T> backward(split, from_batch, args);
      Affine<T>* const found = data_or_null<Affine<T>>(maps);
      if (!backward.needs_sums()) {
        for (std::int64_t i = 0; i < split.size; ++i) found[i] = backward(i, {0, 0});
        return;
      }
      Channels<S> channels(split);
      for (std::int64_t i = 0; i < split.size; ++i) channels.set_pivot(i, backward.pivot(i));
      channels.measure(data_or_null<S>(args.x), data_or_null<S>(args.y_grad));
      for (std::int64_t i = 0; i < split.size; ++i) found[i] = backward(i, channels.sums(i));
    });
  }

  void map_channels(const AxisSplit& split, const Tensor& x, const Tensor& grad, const Tensor& maps,
                    const Tensor& out) const override {
    dispatch<Floats>(x.dtype(), [&]<class S>() {
      const auto* const given = data_or_null<Affine<Compute<S>>>(maps);
      Channels<S> channels(split);
      for (std::int64_t i = 0; i < split.size; ++i) channels.set_map(i, given[i]);
      channels.map(data_or_null<S>(x), data_or_null<S>(grad), data_or_null<S>(out));
    });
  }

  void layer_norm(std::int64_t size, bool centers, const NormForward& args) const override {
    group_norm(as_groups(args.x, size), centers, args);
  }

  void layer_norm_backward(std::int64_t size, bool centers,
                           const NormBackward& args) const override {
    group_norm_backward(as_groups(args.x, size), centers, args);
  }

  void group_norm(const GroupSplit& split, bool centers, const NormForward& args) const override {
    const Pieces pieces(split);
    dispatch<Floats>(args.x.dtype(), [&]<class S>() {
      const GroupForward<Compute<S>> forward(split, centers, args);
      const auto loop = pieces.are_groups ? std::get<NormLoops<S>>(norm_loops()).group_norm
                                          : normalize_samples<S>;
      parallel_for(pieces.count, pieces.cost, [&](std::int64_t begin, std::int64_t end) {
        loop(pieces.rows<S>(args.x, {}, begin, end), begin, split, forward,
             data_or_null<S>(args.y) + begin * pieces.size);
      });
    });
  }

  void group_norm_backward(const GroupSplit& split, bool centers,
                           const NormBackward& args) const override {
    const Pieces pieces(split);
    dispatch<Floats>(args.x.dtype(), [&]<class S>() {
      using T = Compute<S>;
      const GroupBackward<T> backward(split, centers, args);
      const auto loop = pieces.are_groups ? std::get<NormLoops<S>>(norm_loops()).group_norm_backward
                                          : differentiate_samples<S>;
      const auto add_pieces = [&](std::int64_t begin, std::int64_t end, ParameterSums sums) {
        loop(pieces.rows<S>(args.x, args.y_grad, begin, end), begin, split, backward, sums,
             skip(data_or_null<S>(args.x_grad), begin * pieces.size));
      };
      sum_parameter_gradients<T>(args, split.sample.size, pieces.count, pieces.cost, add_pieces);
    });
  }
};

}  // namespace

const NormKernels& norm_kernels() { return immortal<CpuNorm>(); }

}  // namespace spool::detail::cpu
