// One pooling, described once: as a call of spool, and as a plain list of each window's cells.
#pragma once

#include <algorithm>
#include <cmath>
#include <ostream>
#include <random>

#include <spool/ops/pool/pool.h>

#include "support/testing.h"

namespace spool::test {

using std::int64_t;

inline constexpr Layout layouts[] = {Layout::channels_first, Layout::channels_last};

/// `spatial` with a batch and channels around it.
inline Shape full_shape(int64_t batch, int64_t channels, Shape spatial, Layout layout) {
  spatial.insert(layout == Layout::channels_first ? 0 : spatial.rank(), channels);
  spatial.insert(0, batch);
  return spatial;
}

struct PoolCase {
  int64_t batch = 1;
  int64_t channels = 1;
  Shape size = Shape();
  Ints kernel = 1;
  Ints stride = 1;
  Padding padding = Padding::valid();
  Ints dilation = 1;
  bool ceil_mode = false;
  bool count_include_pad = false;
  /// If set, the pooling is adaptive and the window's fields are unused.
  Ints output_size = Ints();
  Layout layout = Layout::channels_first;

  Shape shape() const { return full_shape(batch, channels, size, layout); }

  Tensor max(const Tensor& x) const {
    if (!output_size.empty()) return adaptive_max_pool(x, output_size, {.layout = layout});
    return max_pool(x, max_options());
  }
  MaxPoolResult max_with_indices(const Tensor& x) const {
    if (output_size.empty()) return max_pool_with_indices(x, max_options());
    return adaptive_max_pool_with_indices(x, output_size, {.layout = layout});
  }
  Tensor average(const Tensor& x) const {
    if (!output_size.empty()) return adaptive_avg_pool(x, output_size, {.layout = layout});
    return avg_pool(
        x, {ByName(), kernel, stride, padding, dilation, ceil_mode, count_include_pad, layout});
  }
  MaxPoolOptions max_options() const {
    return {ByName(), kernel, stride, padding, dilation, ceil_mode, layout};
  }

  friend std::ostream& operator<<(std::ostream& out, const PoolCase& pool) {
    out << pool.shape() << (pool.layout == Layout::channels_first ? " first" : " last");
    if (!pool.output_size.empty()) return out << " to " << pool.output_size;
    return out << " kernel " << pool.kernel << " stride " << pool.stride << " padding "
               << pool.padding.before() << pool.padding.after() << " same "
               << pool.padding.is_same() << " dilation " << pool.dilation << " ceil "
               << pool.ceil_mode << " counting " << pool.count_include_pad;
  }
};

/// The definition of pooling, with nothing shared with the library.
class PoolReference {
 public:
  explicit PoolReference(const PoolCase& pool) : pool_(pool) {
    for (int64_t axis = 0; axis < pool.size.rank(); ++axis) {
      const std::vector<Window> line = pool.output_size.empty() ? sliding(axis) : adaptive(axis);
      output_size_.push_back(std::ssize(line));
      extend(line, pool.size[axis]);
    }
  }

  /// Whether there are windows, and each has a real cell.
  bool is_valid() const {
    return !windows_.empty() && std::none_of(windows_.begin(), windows_.end(),
                                             [](const Window& w) { return w.cells.empty(); });
  }
  Shape output_shape() const {
    return full_shape(pool_.batch, pool_.channels, output_size_, pool_.layout);
  }

  /// A linear map from cells to windows, as a list of its terms.
  struct Term {
    int64_t window;
    int64_t cell;
    double divisor;
  };
  using Map = std::vector<Term>;

  Map average() const {
    Map map;
    for_each_window([&](int64_t position, const Window& window, int64_t plane) {
      for (const int64_t cell : window.cells) {
        map.push_back({position, locate(plane, cell, pool_.size), window.divisor});
      }
    });
    return map;
  }

  struct Selection {
    Map map;
    Tensor indices;
  };
  Selection select(const Tensor& x) const {
    const std::vector<double> cells = x.to_vector<double>();
    std::vector<int64_t> indices(output_shape().numel());
    Map map;
    for_each_window([&](int64_t position, const Window& window, int64_t plane) {
      const auto value = [&](int64_t cell) { return cells[locate(plane, cell, pool_.size)]; };
      int64_t best = window.cells[0];
      for (const int64_t cell : window.cells) {
        if (std::isnan(value(best))) break;
        if (std::isnan(value(cell)) || value(cell) > value(best)) best = cell;
      }
      indices[position] = best;
      map.push_back({position, locate(plane, best, pool_.size), 1});
    });
    return {map, tensor(indices, output_shape())};
  }

  Tensor apply(const Map& map, const Tensor& cells) const {
    return add_up(map, cells, &Term::cell, &Term::window, output_shape());
  }
  Tensor apply_adjoint(const Map& map, const Tensor& windows) const {
    return add_up(map, windows, &Term::window, &Term::cell, pool_.shape());
  }

 private:
  struct Window {
    std::vector<int64_t> cells;
    double divisor = 0;
  };

  static int64_t on_axis(const Ints& field, int64_t axis) {
    return field[field.rank() == 1 ? 0 : axis];
  }

  std::vector<Window> sliding(int64_t axis) const {
    const int64_t size = pool_.size[axis];
    const int64_t stride = on_axis(pool_.stride, axis);
    const int64_t dilation = on_axis(pool_.dilation, axis);
    const int64_t extent = (on_axis(pool_.kernel, axis) - 1) * dilation + 1;
    int64_t before = on_axis(pool_.padding.before(), axis);
    int64_t end = size + on_axis(pool_.padding.after(), axis);
    if (pool_.padding.is_same()) {
      const int64_t total = std::max<int64_t>((size - 1) / stride * stride + extent - size, 0);
      before = total / 2;
      end = size + total - before;
    }
    std::vector<int64_t> starts;
    for (int64_t start = -before; start + extent <= end; start += stride) starts.push_back(start);
    if (pool_.ceil_mode && !pool_.padding.is_same() && !starts.empty()) {
      if (starts.back() + extent < end) starts.push_back(starts.back() + stride);
      if (starts.back() >= size) starts.pop_back();
    }
    std::vector<Window> line;
    for (const int64_t start : starts) {
      Window& window = line.emplace_back();
      for (int64_t cell = start; cell < std::min(start + extent, end); cell += dilation) {
        const bool is_real = cell >= 0 && cell < size;
        if (is_real) window.cells.push_back(cell);
        if (is_real || pool_.count_include_pad) ++window.divisor;
      }
    }
    return line;
  }

  std::vector<Window> adaptive(int64_t axis) const {
    const int64_t size = pool_.size[axis];
    const int64_t count = on_axis(pool_.output_size, axis);
    std::vector<Window> line(count);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t cell = i * size / count; cell * count < (i + 1) * size; ++cell) {
        line[i].cells.push_back(cell);
        ++line[i].divisor;
      }
    }
    return line;
  }

  /// Gives the windows one more axis.
  void extend(const std::vector<Window>& line, int64_t size) {
    for (const Window& outer : std::exchange(windows_, {})) {
      for (const Window& inner : line) {
        Window& window = windows_.emplace_back();
        window.divisor = outer.divisor * inner.divisor;
        for (const int64_t row : outer.cells) {
          for (const int64_t cell : inner.cells) window.cells.push_back(row * size + cell);
        }
      }
    }
  }

  /// Where a cell of one sample's channel lies in a tensor with these spatial sizes.
  int64_t locate(int64_t plane, int64_t cell, const Shape& size) const {
    if (pool_.layout == Layout::channels_first) return plane * size.numel() + cell;
    return (plane / pool_.channels * size.numel() + cell) * pool_.channels + plane % pool_.channels;
  }

  template <class Body>
  void for_each_window(const Body& body) const {
    for (int64_t plane = 0; plane < pool_.batch * pool_.channels; ++plane) {
      for (int64_t i = 0; i < std::ssize(windows_); ++i) {
        body(locate(plane, i, output_size_), windows_[i], plane);
      }
    }
  }

  static Tensor add_up(const Map& map, const Tensor& x, int64_t Term::* from, int64_t Term::* to,
                       const Shape& shape) {
    const std::vector<double> in = x.to_vector<double>();
    std::vector<double> out(shape.numel());
    for (const Term& term : map) out[term.*to] += in[term.*from] / term.divisor;
    return tensor(out, shape, {.dtype = x.dtype()});
  }

  PoolCase pool_;
  Shape output_size_;
  std::vector<Window> windows_ = {{{0}, 1}};
};

/// A few small integers, so that ties are common, among some NaNs and infinities.
inline Tensor awkward_values(const Shape& shape, DType dtype) {
  std::vector<double> elements = randint(0, 60, shape).to_vector<double>();
  for (double& element : elements) {
    element = element == 0   ? nan
              : element == 1 ? inf
              : element < 12 ? -inf
                             : std::floor(-element / 8);
  }
  return values(elements, shape, dtype);
}

/// Without NaNs, which kernels may treat apart: mostly -inf, so that whole windows are, and ties.
inline Tensor tied_values(const Shape& shape, DType dtype) {
  std::vector<double> elements = randint(0, 20, shape).to_vector<double>();
  for (double& element : elements) element = element < 3 ? -element : -inf;
  return values(elements, shape, dtype);
}

/// Compares `op`, its gradient and that gradient's derivative for the seed with a linear map.
template <class Op>
void check_linear_map(const Op& op, const Tensor& x, const PoolReference& reference,
                      const PoolReference::Map& map, double tolerance) {
  const auto integers = [&](const Shape& shape) {
    return to(astype(randint(-3, 4, shape), x.dtype()), device());
  };
  const Tensor input = detach(x).set_requires_grad(true);
  const Tensor seed = integers(reference.output_shape()).set_requires_grad(true);
  const Tensor cotangent = integers(x.shape());
  const Tensor y = op(input);
  REQUIRE_THAT(y, close_to(reference.apply(map, x), tolerance));
  const Tensor gradient = grad(y, {input}, {.seed = seed, .create_graph = true})[0];
  CHECK_THAT(gradient, close_to(reference.apply_adjoint(map, seed), tolerance));
  CHECK_THAT(grad(gradient, {seed}, {.seed = cotangent})[0],
             close_to(reference.apply(map, cotangent), tolerance));
}

/// Runs every kernel on the case, in both layouts. Max pooling must be exact.
inline void check_kernels(PoolCase pool, DType dtype = DType::float32) {
  for (const Layout layout : layouts) {
    pool.layout = layout;
    INFO(dtype << pool);
    const PoolReference reference(pool);
    REQUIRE(reference.is_valid());
    for (const Tensor& x : {awkward_values(pool.shape(), dtype), tied_values(pool.shape(), dtype),
                            normal(pool.shape(), dtype)}) {
      const auto [map, indices] = reference.select(x);
      CHECK_THAT(pool.max_with_indices(x).indices, equals(indices));
      CHECK_THAT(pool.max(x), equals(reference.apply(map, x)));
      check_linear_map([&](const Tensor& in) { return pool.max(in); }, x, reference, map, 0);
    }
    const double tolerance = dtype == DType::float64   ? 1e-12
                             : dtype == DType::float32 ? 2e-6
                             : dtype == DType::float16 ? 1e-3
                                                       : 8e-3;
    check_linear_map([&](const Tensor& in) { return pool.average(in); },
                     normal(pool.shape(), dtype), reference, reference.average(), tolerance);
  }
}

/// Small poolings with every option drawn at random. Not all are valid.
class RandomPools {
 public:
  PoolCase next() {
    const int64_t rank = between(1, 3);
    const auto each = [&](int64_t least, int64_t most) {
      Shape numbers;
      while (numbers.rank() < rank) numbers.push_back(between(least, most));
      return numbers;
    };
    constexpr int64_t longest[] = {40, 11, 5};
    constexpr int64_t channels[] = {1, 2, 3, 4, 5, 8, 16, 19};
    PoolCase pool{.batch = between(1, 2),
                  .channels = channels[between(0, 7)],
                  .size = each(1, longest[rank - 1]),
                  .kernel = each(1, 4),
                  .stride = each(1, 3),
                  .padding = Padding::uneven(each(0, 2), each(0, 2)),
                  .dilation = each(1, between(0, 2) == 0 ? 3 : 1),
                  .ceil_mode = between(0, 1) == 1,
                  .count_include_pad = between(0, 1) == 1};
    if (between(0, 4) == 0) pool.padding = Padding::same();
    if (between(0, 9) == 0) pool.output_size = each(1, 7);
    return pool;
  }

 private:
  int64_t between(int64_t least, int64_t most) { return least + bits_() % (most - least + 1); }

  std::mt19937 bits_;
};

}  // namespace spool::test
