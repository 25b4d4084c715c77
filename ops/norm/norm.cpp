#include <spool/ops/norm/norm.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/autograd/recompute.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/core/kernel_call.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/norm/detail/formulas.h>
#include <spool/ops/norm/detail/kernels.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

/// The parameters of any normalisation.
struct Normalization {
  using Parameters = Normalization;
  static constexpr bool is_transparent = true;
  enum class Over : std::uint8_t {
    batch,    ///< The outer and inner axes of `split`.
    running,  ///< The statistics of each channel are given.
    layer,    ///< The middle axis.
    group,    ///< The outer and inner axes, and each `run` of the middle one.
  };

  const char* name;
  /// The shape of each of x's `samples`, split at the axis that the weight indexes.
  AxisSplit split;
  Over over;
  double eps;
  /// If false, the mean is taken as zero.
  bool centers = true;
  /// Only groups have more than 1 of these.
  std::int64_t samples = 1;
  std::int64_t run = 1;

  // The shapes of x, the statistics and a parameter, for ops that broadcast them together.
  Shape whole_shape() const { return {samples, split.outer, split.size / run, run, split.inner}; }
  Shape statistics_shape() const {
    if (over == Over::layer) return {1, split.outer, 1, 1, 1};
    return {samples, 1, split.size / run, 1, 1};
  }
  Shape parameter_shape() const { return {split.size / run, run, 1}; }
  /// The axes of whole_shape that are normalised together.
  Ints axes() const { return over == Over::layer ? Ints{2, 3, 4} : Ints{1, 3, 4}; }
};

struct LayerNormKernel {
  static constexpr std::size_t outputs = 2;
  std::int64_t size;
  bool centers;
  double eps;

  void operator()(const Tensor& y, const Tensor& statistics, const Tensor& x, const Tensor& weight,
                  const Tensor& bias) const {
    backend(x.device()).norm.layer_norm(size, centers, {x, weight, bias, eps, y, statistics});
  }
  std::array<Cut, 5> cuts(const Tensor& y, const auto&... /*others*/) const {
    const Cut rows = y.numel() > size ? cut_anywhere(y.shape()) : Cut::never;
    return {rows, cut_along(0), rows, Cut::whole, Cut::whole};
  }
};

struct LayerNormBackwardKernel {
  static constexpr std::size_t outputs = 3;
  std::int64_t size;
  bool centers;

  void operator()(const Tensor& x_grad, const Tensor& weight_grad, const Tensor& bias_grad,
                  const Tensor& y_grad, const Tensor& x, const Tensor& weight,
                  const Tensor& statistics) const {
    backend(x.device())
        .norm.layer_norm_backward(size, centers,
                                  {y_grad, x, weight, statistics, x_grad, weight_grad, bias_grad});
  }
  std::array<Cut, 7> cuts(const Tensor& /*x_grad*/, const Tensor& /*weight_grad*/,
                          const Tensor& /*bias_grad*/, const Tensor& y_grad,
                          const auto&... /*others*/) const {
    const Cut rows = y_grad.numel() > size ? cut_anywhere(y_grad.shape()) : Cut::never;
    return {rows, Cut::sum, Cut::sum, rows, rows, Cut::whole, cut_along(0)};
  }
};

/// What group_norm's kernels share. A tile is a number of whole samples.
struct Samples {
  AxisSplit sample;
  std::int64_t run;

  std::int64_t count_in(const Tensor& x) const {
    return x.numel() / (sample.outer * sample.size * sample.inner);
  }
  GroupSplit split_of(const Tensor& x) const { return {count_in(x), sample, run}; }
  Cut cut_of(const Tensor& x) const { return count_in(x) > 1 ? cut_along(0) : Cut::never; }
};

struct GroupNormKernel {
  static constexpr std::size_t outputs = 2;
  Samples samples;
  bool centers;
  double eps;

  void operator()(const Tensor& y, const Tensor& statistics, const Tensor& x, const Tensor& weight,
                  const Tensor& bias) const {
    backend(x.device())
        .norm.group_norm(samples.split_of(x), centers, {x, weight, bias, eps, y, statistics});
  }
  std::array<Cut, 5> cuts(const Tensor& y, const auto&... /*others*/) const {
    const Cut cut = samples.cut_of(y);
    return {cut, cut, cut, Cut::whole, Cut::whole};
  }
};

struct GroupNormBackwardKernel {
  static constexpr std::size_t outputs = 3;
  Samples samples;
  bool centers;

  void operator()(const Tensor& x_grad, const Tensor& weight_grad, const Tensor& bias_grad,
                  const Tensor& y_grad, const Tensor& x, const Tensor& weight,
                  const Tensor& statistics) const {
    backend(x.device())
        .norm.group_norm_backward(samples.split_of(x), centers,
                                  {y_grad, x, weight, statistics, x_grad, weight_grad, bias_grad});
  }
  std::array<Cut, 7> cuts(const Tensor& /*x_grad*/, const Tensor& /*weight_grad*/,
                          const Tensor& /*bias_grad*/, const Tensor& y_grad,
                          const auto&... /*others*/) const {
    const Cut cut = samples.cut_of(y_grad);
    return {cut, Cut::sum, Cut::sum, cut, cut, Cut::whole, cut};
  }
};

using Over = Normalization::Over;

/// An optional parameter, contiguous and in x's compute dtype.
Tensor for_kernel(const Tensor& parameter, const Tensor& x) {
  return parameter.defined() ? packed(parameter, compute_dtype(x.dtype())) : parameter;
}

void store(const Tensor& running, const Tensor& updated) {
  if (!updated.is(running)) copy(running, updated);
  mark_written(running);
}

Tensor allocate_maps(const AxisSplit& split, const Tensor& x) {
  return allocate({split.size, affine_members}, compute_dtype(x.dtype()), x.device());
}

/// Gives the statistics and the maps. Its sums are over the whole batch, and so have no tiles.
struct MeasureChannelsOp {
  const char* name;
  AxisSplit split;
  bool from_batch;
  double eps;

  std::array<Tensor, 2> forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                const RunningStatistics& running) const {
    const Tensor statistics = allocate({split.size, 2}, DType::float64, x.device());
    const Tensor maps = allocate_maps(split, x);
    const RunningStatistics own{for_kernel(running.mean, x), for_kernel(running.variance, x),
                                running.momentum};
    backend(x.device())
        .norm.measure_channels(split, from_batch, {x, weight, bias, eps, {}, statistics}, own,
                               maps);
    if (from_batch && running.mean.defined()) {
      store(running.mean, own.mean);
      store(running.variance, own.variance);
    }
    return {statistics, maps};
  }
};

struct MeasureChannelsBackwardKernel {
  static constexpr std::size_t outputs = 3;
  AxisSplit split;
  bool from_batch;

  void operator()(const Tensor& maps, const Tensor& weight_grad, const Tensor& bias_grad,
                  const Tensor& y_grad, const Tensor& x, const Tensor& weight,
                  const Tensor& statistics) const {
    backend(x.device())
        .norm.measure_channels_backward(
            split, from_batch, {y_grad, x, weight, statistics, {}, weight_grad, bias_grad}, maps);
  }
  static auto cuts(const auto&... all) {
    return std::array{(static_cast<void>(all), Cut::never)...};
  }
};

struct MapChannelsKernel {
  static constexpr std::size_t outputs = 1;
  static constexpr bool tiles_exactly = true;
  static constexpr std::uint32_t may_overwrite = 0b110;
  std::int64_t channels;
  std::int64_t inner;

  void operator()(const Tensor& out, const Tensor& x, const Tensor& grad,
                  const Tensor& maps) const {
    const AxisSplit split{out.numel() / (channels * inner), channels, inner};
    backend(x.device()).norm.map_channels(split, x, grad, maps, out);
  }
  std::array<Cut, 4> cuts(const Tensor& out, const auto&... /*others*/) const {
    const Cut rows = out.numel() > channels * inner ? cut_anywhere(out.shape()) : Cut::never;
    return {rows, rows, rows, Cut::whole};
  }
};

/// The gradients of x, the weight and the bias, in any shapes and floating dtypes.
struct NormBackwardOp : Normalization {
  using Gradients = std::array<Tensor, 3>;
  std::array<bool, 3> needs;

  auto fields() const { return std::tie(static_cast<const Normalization&>(*this), needs); }

  Gradients forward(const Tensor& g, const Tensor& x, const Tensor& weight,
                    const Tensor& statistics) const {
    const auto parameter_room = [&](bool is_needed) {
      return is_needed ? allocate({split.size}, compute_dtype(x.dtype()), x.device()) : Tensor();
    };
    const NormBackward tensors{.y_grad = packed(g),
                               .x = packed(x),
                               .weight = for_kernel(weight, x),
                               .statistics = statistics,
                               .x_grad = needs[0] ? allocate(x.shape(), x) : Tensor(),
                               .weight_grad = parameter_room(needs[1]),
                               .bias_grad = parameter_room(needs[2])};
    const auto run_alone = [&](const auto& kernel) {
      run_kernel(name, kernel, tensors.x_grad, tensors.weight_grad, tensors.bias_grad,
                 tensors.y_grad, tensors.x, tensors.weight, statistics);
    };
    if (over == Over::layer) {
      run_alone(LayerNormBackwardKernel{split.size, centers});
    } else if (over == Over::group) {
      run_alone(GroupNormBackwardKernel{{split, run}, centers});
    } else {
      const bool from_batch = over == Over::batch;
      const Tensor maps = allocate_maps(split, x);
      run_kernel(name, MeasureChannelsBackwardKernel{split, from_batch}, maps, tensors.weight_grad,
                 tensors.bias_grad, tensors.y_grad, tensors.x, tensors.weight, statistics);
      if (needs[0]) {
        run_kernel(name, MapChannelsKernel{split.size, split.inner}, tensors.x_grad,
                   from_batch ? tensors.x : tensors.y_grad, from_batch ? tensors.y_grad : Tensor(),
                   maps);
      }
    }
    return {tensors.x_grad, tensors.weight_grad, tensors.bias_grad};
  }

  Gradients composite(const Tensor& g, const Tensor& input, const Tensor& weight,
                      const Tensor& statistics) const {
    const DType wide = compute_dtype(g.dtype());
    const Tensor x = reshape(widened(input), whole_shape());
    const Tensor grad = reshape(widened(g), x.shape());
    const auto statistic = [&](std::int64_t which) {
      return reshape(select(statistics, 1, which), statistics_shape());
    };
    const auto average = [&](const Tensor& values) {
      return mean(values, {.axes = axes(), .keepdims = true});
    };
    const auto without_mean = [&](const Tensor& values) {
      return centers ? values - average(values) : values;
    };

    // The saved statistics are constants on the tape. So x is normalised by them, and then again by
    // the statistics of the result. That gives the full derivative, is as accurate as the forward
    // pass, and squares no value that could overflow or underflow.
    const bool depends_on_x = over != Over::running;
    const Tensor scale = astype(statistic(1), wide);
    Tensor normalized = (x - astype(statistic(0), wide)) * scale;
    Tensor rescale;
    if (depends_on_x) {
      const Tensor centered = without_mean(normalized);
      const Tensor scaled_eps = astype(statistic(1) * eps * statistic(1), wide);
      rescale = rsqrt(average(square(centered)) + scaled_eps);
      normalized = centered * rescale;
    }

    Gradients gradients;
    if (needs[0]) {
      Tensor dx = weight.defined() ? grad * reshape(widened(weight), parameter_shape()) : grad;
      if (depends_on_x) {
        dx = (without_mean(dx) - normalized * average(dx * normalized)) * rescale;
      }
      gradients[0] = dx * scale;
    }
    if (needs[1]) gradients[1] = sum_to(grad * normalized, parameter_shape());
    if (needs[2]) gradients[2] = sum_to(grad, parameter_shape());
    return gradients;
  }
};

/// Gives y and the statistics. The weight and the bias may be unset. Running statistics, if they
/// are set, are updated where those of the batch are used.
struct NormOp : Normalization {
  static constexpr std::size_t by_products = 1;
  using Results = std::array<Tensor, 2>;

  Results forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const RunningStatistics& running) const {
    const Tensor y = allocate(x.shape(), x);
    if (x.numel() == 0) return {y, allocate({0, 2}, DType::float64, x.device())};

    const auto run_alone = [&](const auto& kernel, std::int64_t rows) {
      const Tensor statistics = allocate({rows, 2}, DType::float64, x.device());
      run_kernel(name, kernel, y, statistics, packed(x), for_kernel(weight, x),
                 for_kernel(bias, x));
      return Results{y, statistics};
    };
    if (over == Over::layer)
      return run_alone(LayerNormKernel{split.size, centers, eps}, split.outer);
    if (over == Over::group) {
      return run_alone(GroupNormKernel{{split, run}, centers, eps}, samples * split.size / run);
    }
    const Tensor values = packed(x);
    const MeasureChannelsOp measure{name, split, over == Over::batch, eps};
    const auto [statistics, maps] =
        run_forward(measure, values, for_kernel(weight, x), for_kernel(bias, x), running);
    run_kernel(name, MapChannelsKernel{split.size, split.inner}, y, values, Tensor(), maps);
    return {y, statistics};
  }

  static void save(Node& node, const Results& results, const Tensor& x, const Tensor& weight,
                   const Tensor& /*bias*/, const RunningStatistics& /*running*/) {
    node.save(x, weight, results[1]);
  }

  void vjp(Backward& tape) const {
    if (tape.grad().numel() == 0) return;
    const NormBackwardOp backward{*this, {tape.needs(0), tape.needs(1), tape.needs(2)}};
    auto gradients = apply(backward, tape.grad(), tape.saved(0), tape.saved(1), tape.saved(2));
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!tape.needs(i)) continue;
      const TensorType& type = tape.input(i);
      if (gradients[i].shape() != type.shape) gradients[i] = reshape(gradients[i], type.shape);
      tape.set(i, astype(gradients[i], type.dtype));
    }
  }

  void sparsity(Sparsity& pattern) const {
    const auto add = [&](const Tensor& sets) {
      pattern.add(reshape(broadcast_to(sets, whole_shape()), pattern.output(0).shape));
    };
    if (pattern.has_tangent(0)) {
      const Tensor sets = reshape(pattern.tangent(0), whole_shape());
      add(over == Over::running ? sets : pattern.unite(sets, statistics_shape()));
    }
    for (const std::size_t input : {1, 2}) {
      if (pattern.has_tangent(input)) add(reshape(pattern.tangent(input), parameter_shape()));
    }
  }
};

void check_input(std::string_view op, const Tensor& x, double eps) {
  check_floating(op, "the input", x);
  check_not_negative(op, "eps", eps);
}

void check_parameter(std::string_view op, std::string_view name, const Tensor& given,
                     const Tensor& x, const Shape& shape) {
  if (!given.defined()) return;
  check_same_device(op, name, given, "the input", x);
  if (given.dtype() != compute_dtype(x.dtype())) check_same_type(op, name, given, "the input", x);
  if (given.shape() != shape) {
    fail("{}: {} has shape {}, but the input {} needs {}", op, name, given.shape(), x.shape(),
         shape);
  }
}

void check_running(const Tensor& mean, const Tensor& variance, const BatchNormOptions& options) {
  check_fraction("batch_norm", "momentum", options.momentum);
  if (mean.defined() != variance.defined()) {
    fail("batch_norm: running_{} is an unset tensor; give both running statistics, or neither",
         mean.defined() ? "var" : "mean");
  }
  if (mean.requires_grad() || variance.requires_grad()) {
    fail("batch_norm: running_{} needs a gradient, but running statistics have none; detach it",
         mean.requires_grad() ? "mean" : "var");
  }
  if (mean.defined() && options.training) {
    if (is_half(mean.dtype()) || is_half(variance.dtype())) {
      fail(
          "batch_norm: running_mean is {} and running_var is {}, but in 16 bits their updates "
          "would stall or overflow; make them float32, and in a module list them with "
          "members.statistic",
          mean.dtype(), variance.dtype());
    }
    check_writable("batch_norm", mean);
    check_writable("batch_norm", variance);
    if (mean.numel() > 0 && body_of(mean).data == body_of(variance).data) {
      fail("batch_norm: running_mean and running_var are the same memory, but both are written");
    }
  }
}

Tensor normalize_layers(const char* op, bool centers, const Tensor& x, const Tensor& weight,
                        const Tensor& bias, const LayerNormOptions& options) {
  if (const Autocaster cast{op})
    return normalize_layers(op, centers, cast(x), cast(weight), cast(bias), options);
  check_input(op, x, options.eps);
  if (options.normalized_rank < 1 || options.normalized_rank > x.rank()) {
    fail("{}: normalized_rank is {}, but must be from 1 to the rank of the input {}", op,
         options.normalized_rank, x.shape());
  }
  const std::int64_t first_axis = x.rank() - options.normalized_rank;
  const Shape layer = x.shape().sub(first_axis, x.rank());
  const AxisSplit split{x.shape().sub(0, first_axis).numel(), layer.numel(), 1};
  check_parameter(op, "the weight", weight, x, layer);
  check_parameter(op, "the bias", bias, x, layer);
  return apply(NormOp{{op, split, Over::layer, options.eps, centers}}, x, weight, bias,
               RunningStatistics())[0];
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const Tensor& running_mean, const Tensor& running_var,
                  const BatchNormOptions& options) {
  if (options.training && running_mean.defined() && is_recomputing()) {
    return batch_norm(x, weight, bias, {}, {}, options);  // The first call counted this batch.
  }
  constexpr const char* op = "batch_norm";
  check_input(op, x, options.eps);
  if (x.rank() < 2 || x.rank() > 5) {
    fail(
        "batch_norm: the input has shape {}, but needs a batch axis, a channel axis and at most 3 "
        "others",
        x.shape());
  }
  check_running(running_mean, running_var, options);
  const bool from_batch = options.training || !running_mean.defined();
  const AxisSplit split =
      split_at(x.shape(), options.layout == Layout::channels_first ? 1 : x.rank() - 1);
  if (from_batch && split.outer * split.inner == 1) {
    fail(
        "batch_norm: the input {} has one value in each channel, but the batch's statistics need "
        "more",
        x.shape());
  }
  const Shape channels{split.size};
  check_parameter(op, "the weight", weight, x, channels);
  check_parameter(op, "the bias", bias, x, channels);
  check_parameter(op, "running_mean", running_mean, x, channels);
  check_parameter(op, "running_var", running_var, x, channels);

  const NormOp normalize{{op, split, from_batch ? Over::batch : Over::running, options.eps}};
  const RunningStatistics running{running_mean, running_var, options.momentum};
  return compose(op, {x, weight, bias, running_mean, running_var},
                 [&] { return apply(normalize, x, weight, bias, running)[0]; });
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const LayerNormOptions& options) {
  return normalize_layers("layer_norm", true, x, weight, bias, options);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, const RmsNormOptions& options) {
  check_defined("rms_norm", "the input", x);
  const double eps = options.eps.value_or(x.dtype() == DType::float64 ? DBL_EPSILON : FLT_EPSILON);
  return normalize_layers("rms_norm", false, x, weight, {},
                          {.normalized_rank = options.normalized_rank, .eps = eps});
}

Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias,
                  const GroupNormOptions& options) {
  constexpr const char* op = "group_norm";
  if (const Autocaster cast{op})
    return group_norm(cast(x), groups, cast(weight), cast(bias), options);
  check_input(op, x, options.eps);
  if (x.rank() < 2) {
    fail("{}: the input has shape {}, but needs a batch axis and a channel axis", op, x.shape());
  }
  const bool is_last = options.layout == Layout::channels_last;
  const std::int64_t channels = x.size(is_last ? -1 : 1);
  if (groups < 1 || channels % groups != 0) {
    fail("{}: groups is {}, but must be positive and divide the {} channels of the input {}", op,
         groups, channels, x.shape());
  }
  check_parameter(op, "the weight", weight, x, {channels});
  check_parameter(op, "the bias", bias, x, {channels});

  const AxisSplit sample = split_at(x.shape().sub(1, x.rank()), is_last ? x.rank() - 2 : 0);
  const std::int64_t run = std::max<std::int64_t>(channels / groups, 1);
  const NormOp normalize{{op, sample, Over::group, options.eps, true, x.size(0), run}};
  return apply(normalize, x, weight, bias, RunningStatistics())[0];
}

Tensor weight_norm(const Tensor& v, const Tensor& g) {
  constexpr const char* op = "weight_norm";
  check_floating(op, "v", v);
  check_defined(op, "g", g);
  // The axis that g indexes is the first on which it does not have size 1.
  const std::int64_t axis =
      std::ranges::find_if(g.shape(), [](std::int64_t size) { return size != 1; }) -
      g.shape().begin();
  const bool is_scalar = axis == g.rank();
  const bool fits =
      g.rank() == 0 || (g.rank() == v.rank() &&
                        (is_scalar || (g.size(axis) == v.size(axis) && g.numel() == v.size(axis))));
  if (!fits) {
    fail(
        "{}: g has shape {}, but must be a scalar, or have the size of v {} on one axis and size 1 "
        "on the others",
        op, g.shape(), v.shape());
  }
  check_parameter(op, "g", g, v, g.shape());

  // The norm is the root mean square times the root of the count.
  const AxisSplit split = is_scalar ? AxisSplit{1, 1, v.numel()} : split_at(v.shape(), axis);
  const auto count = static_cast<double>(std::max<std::int64_t>(split.outer * split.inner, 1));
  const NormOp normalize{
      {.name = op, .split = split, .over = Over::group, .eps = 0, .centers = false}};
  return compose(op, {v, g}, [&] {
    return apply(normalize, v, widened(g) / std::sqrt(count), Tensor(), RunningStatistics())[0];
  });
}

}  // namespace spool
