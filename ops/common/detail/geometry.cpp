#include <spool/ops/common/detail/geometry.h>

#include <algorithm>

#include <spool/core/check.h>
#include <spool/core/layout.h>

namespace spool::detail {
namespace {

/// Keeps products of two window fields far from overflow.
constexpr std::int64_t largest_field = INT32_MAX;

Shape shape_of(const WindowGeometry& window, std::int64_t channels,
               std::int64_t WindowAxis::* size) {
  Shape shape{window.batch};
  for (std::int64_t i = 3 - window.rank; i < 3; ++i) shape.push_back(window.axes[i].*size);
  shape.insert(window.layout == Layout::channels_first ? 1 : shape.rank(), channels);
  return shape;
}

std::int64_t count_windows(const WindowAxis& axis, bool ceil_mode) {
  const std::int64_t slack = axis.input + axis.before + axis.after - axis.extent();
  if (!ceil_mode) return slack / axis.stride + 1;
  const std::int64_t last = ceil_div(slack, axis.stride);
  const bool last_starts_in_padding = last * axis.stride >= axis.input + axis.before;
  return last_starts_in_padding ? last : last + 1;
}

}  // namespace

Shape WindowGeometry::input_shape() const { return shape_of(*this, channels, &WindowAxis::input); }

Shape WindowGeometry::output_shape(std::int64_t output_channels) const {
  return shape_of(*this, output_channels, &WindowAxis::output);
}

Shape per_axis(std::string_view op, std::string_view name, const Shape& values, std::int64_t rank,
               std::int64_t least) {
  if (values.rank() != 1 && values.rank() != rank) {
    fail("{}: {} is {}, but the input has {} spatial axes; give one value, or one for each", op,
         name, values, rank);
  }
  for (const std::int64_t value : values) {
    if (value < least || value > largest_field) {
      fail("{}: {} is {}, but must be at least {} and below 2^31", op, name, values, least);
    }
  }
  return values.rank() == rank ? values : Shape::filled(rank, values[0]);
}

WindowGeometry describe_input(std::string_view op, const Shape& input, Layout layout) {
  if (input.rank() < 3 || input.rank() > 5) {
    fail(
        "{}: the input has shape {}, but needs a batch axis, a channel axis and 1 to 3 spatial "
        "axes",
        op, input);
  }
  const bool first = layout == Layout::channels_first;
  WindowGeometry window{layout, input[0], first ? input[1] : input.back(), input.rank() - 2, {}};
  for (std::int64_t i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.axes[3 - window.rank + i];
    axis.input = axis.output = input[i + (first ? 2 : 1)];
  }
  return window;
}

WindowGeometry resolve_window(std::string_view op, const Shape& input,
                              const WindowRequest& request) {
  WindowGeometry window = describe_input(op, input, request.layout);
  const Shape kernel = per_axis(op, "the kernel", request.kernel, window.rank, 1);
  const Shape stride = per_axis(op, "the stride", request.stride, window.rank, 1);
  const Shape dilation = per_axis(op, "the dilation", request.dilation, window.rank, 1);
  const Shape before = per_axis(op, "the padding", request.padding.before(), window.rank, 0);
  const Shape after = per_axis(op, "the padding", request.padding.after(), window.rank, 0);
  for (std::int64_t i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.axes[3 - window.rank + i];
    axis = {axis.input, 0, kernel[i], stride[i], dilation[i], before[i], after[i]};
    if (request.padding.is_same()) {
      const std::int64_t covered =
          (ceil_div(axis.input, axis.stride) - 1) * axis.stride + axis.extent();
      const std::int64_t total = std::max<std::int64_t>(covered - axis.input, 0);
      axis.before = total / 2;
      axis.after = total - axis.before;
    }
    if (axis.extent() > axis.input + axis.before + axis.after) {
      fail(
          "{}: the window spans {} cells on spatial axis {}, but the input {} has only {} there, "
          "and {} of padding",
          op, axis.extent(), i, input, axis.input, axis.before + axis.after);
    }
    axis.output = count_windows(axis, request.ceil_mode && !request.padding.is_same());
  }
  return window;
}

}  // namespace spool::detail
