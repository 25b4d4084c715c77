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
  Shape shape = window.each(size);
  shape.insert(0, window.batch);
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

void WindowAxis::pad_same() {
  const std::int64_t total = std::max<std::int64_t>((output - 1) * stride + extent() - input, 0);
  before = total / 2;
  after = total - before;
}

Shape WindowGeometry::each(std::int64_t WindowAxis::* field) const {
  Shape values;
  for (std::int64_t i = 0; i < rank; ++i) values.push_back(spatial(i).*field);
  return values;
}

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
    WindowAxis& axis = window.spatial(i);
    axis.input = axis.output = input[i + (first ? 2 : 1)];
  }
  return window;
}

void set_window(std::string_view op, WindowGeometry& window, const WindowRequest& request) {
  const auto set = [&](std::int64_t WindowAxis::* field, const char* name, const Shape& given,
                       std::int64_t least) {
    const Shape values = per_axis(op, name, given, window.rank, least);
    for (std::int64_t i = 0; i < window.rank; ++i) window.spatial(i).*field = values[i];
  };
  set(&WindowAxis::kernel, "the kernel", request.kernel, 1);
  set(&WindowAxis::stride, "the stride", request.stride, 1);
  set(&WindowAxis::dilation, "the dilation", request.dilation, 1);
  set(&WindowAxis::before, "the padding", request.padding.before(), 0);
  set(&WindowAxis::after, "the padding", request.padding.after(), 0);
}

WindowGeometry resolve_window(std::string_view op, const Shape& input,
                              const WindowRequest& request) {
  WindowGeometry window = describe_input(op, input, request.layout);
  set_window(op, window, request);
  for (std::int64_t i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.spatial(i);
    if (request.padding.is_same()) {
      axis.output = ceil_div(axis.input, axis.stride);
      axis.pad_same();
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
