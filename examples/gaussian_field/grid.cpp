#include "grid.h"

#include <spool/spool.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>
#include <stdexcept>

using namespace spool;

namespace {

/// The shortest text that reads back as the value, in the precision in which it was stored.
std::string text_of(double value, DType stored) {
  char text[32];
  const auto written = stored == DType::float32
                           ? std::to_chars(text, std::end(text), static_cast<float>(value))
                           : std::to_chars(text, std::end(text), value);
  return {text, written.ptr};
}

/// Nines such as -9999 or 999.9, the ends of the integer types, and huge floats.
bool is_usual_marker(double value) {
  constexpr double ends[] = {127,   128,        255,        32767,     32768,
                             65535, 2147483647, 2147483648, 4294967295};
  const double whole = std::floor(std::abs(value));
  const bool is_nines = whole >= 99 && std::pow(10, std::round(std::log10(whole))) == whole + 1;
  return is_nines || whole >= 1e18 || std::ranges::count(ends, std::abs(value)) > 0;
}

/// The least or the greatest of the values, if it lies so far from the others that it is unlikely
/// to be a measurement.
std::optional<double> find_marker(const std::vector<double>& cells) {
  std::vector<double> levels = cells;
  std::erase_if(levels, [](double value) { return std::isnan(value); });
  std::ranges::sort(levels);
  levels.erase(std::unique(levels.begin(), levels.end()), levels.end());
  if (levels.size() < 3) return std::nullopt;

  for (const bool is_least : {true, false}) {
    const double value = is_least ? levels.front() : levels.back();
    const auto others = std::span(levels).subspan(is_least ? 1 : 0, levels.size() - 1);
    const double gap = is_least ? others.front() - value : value - others.back();
    // Without the outer tenths, a second marker does not hide the first.
    const std::size_t tenth = others.size() / 10;
    const double spread = others[others.size() - 1 - tenth] - others[tenth];
    const bool is_repeated = std::ranges::count(cells, value) > 1;
    const double widest_gap = is_usual_marker(value) ? 0.25 : is_repeated ? 3 : 100;
    if (gap > widest_gap * spread) return value;
  }
  return std::nullopt;
}

/// A raster of one band often comes with an axis for the bands.
Shape grid_shape(Shape shape) {
  if (shape.rank() == 3 && shape[0] == 1) shape.erase(0);
  if (shape.rank() == 3 && shape[2] == 1) shape.erase(2);
  return shape;
}

}  // namespace

Tensor read_grid(const std::string& path, const std::vector<double>& missing) {
  const Tensor stored = load_npy(path);
  const Shape shape = grid_shape(stored.shape());
  if (shape.rank() != 2 || is_complex(stored.dtype())) {
    throw std::runtime_error(path + " holds " + std::string(to_string(stored.dtype())) + " " +
                             to_string(stored.shape()) + ", but a grid is real [rows, columns]");
  }
  std::vector<double> cells = stored.to_vector<double>();
  for (double marker : missing) {
    // A float32 file holds -999.9 only as nearly as it can.
    if (is_floating(stored.dtype()))
      marker = astype(tensor({marker}), stored.dtype()).item<double>();
    std::ranges::replace(cells, marker, NAN);
  }

  const auto infinity = std::ranges::find_if(cells, [](double value) { return std::isinf(value); });
  if (infinity != cells.end()) {
    const std::int64_t cell = infinity - cells.begin();
    throw std::runtime_error(
        path + " has an infinity at " + to_string(Shape{cell / shape[1], cell % shape[1]}) +
        "; if it marks missing cells, pass --missing=" + text_of(*infinity, stored.dtype()));
  }
  const bool is_vouched_for = std::ranges::any_of(missing, [](double v) { return std::isnan(v); });
  if (const auto marker = is_vouched_for ? std::nullopt : find_marker(cells)) {
    const std::string value = text_of(*marker, stored.dtype());
    throw std::runtime_error(
        path + " has " + value + " in " + std::to_string(std::ranges::count(cells, *marker)) +
        " of its cells, far from all other values; if that marks missing cells, pass --missing " +
        value + ", and if it is a measurement, pass --missing nan");
  }
  return tensor(cells, shape);
}
