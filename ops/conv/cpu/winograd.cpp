// Convolution by Winograd's method. The output is cut into tiles of 2 x 2. Once a block of them
// is transformed, each of the 16 planes is one matrix product that sums over the channels.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/gemm/methods.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/conv/cpu/volumes.h>
#include <spool/ops/conv/cpu/weight_sums.h>
#include <spool/ops/conv/cpu/winograd_accuracy.h>
#include <spool/ops/conv/cpu/winograd_transforms.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;
using winograd::Cells;

constexpr int planes = 16;

/// A matrix for each plane.
class Stack {
 public:
  Stack(int64_t rows, int64_t columns)
      : Stack(allocate({planes, staggered_pitch(rows * columns, DType::float32)}, DType::float32,
                       Device::cpu()),
              columns) {}
  /// Wraps a tensor that has the shape of another Stack's storage().
  Stack(Tensor storage, int64_t columns)
      : columns_(columns),
        pitch_(storage.size(1)),
        storage_(std::move(storage)),
        data_(storage_.data<float>()) {}

  const Tensor& storage() const { return storage_; }

  float* plane(int index) const { return data_ + index * pitch_; }
  winograd::Planes at(int64_t offset) const { return {data_ + offset, pitch_}; }
  winograd::Planes row(int64_t index) const { return at(index * columns_); }

 private:
  int64_t columns_;
  int64_t pitch_;
  Tensor storage_;
  float* data_;
};

/// Some consecutive channels.
struct Range {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
  /// One of `parts` parts of `total` channels, cut at multiples of `unit`. It may be empty.
  static Range part_of(int64_t total, int64_t unit, int64_t part, int64_t parts) {
    const auto start_of = [&](int64_t i) {
      return std::min(ceil_div(total, unit) * i / parts * unit, total);
    };
    return {start_of(part), start_of(part + 1) - start_of(part)};
  }
};

/// Finds the tiles in contiguous images, [batch, 1, height, width, channels]. All cells beyond
/// their edges are one spare cell, which starts as zeros.
class Tiles {
 public:
  /// The first tile starts `top` rows and `left` columns outside the image.
  Tiles(const Tensor& images, Range channels, const WindowGeometry& window, int64_t top = 0,
        int64_t left = 0)
      : data_(images.data<float>() + channels.first),
        pitch_(images.shape()[4]),
        height_(images.shape()[2]),
        width_(images.shape()[3]),
        down_(ceil_div(window.axes[1].output, 2)),
        across_(ceil_div(window.axes[2].output, 2)),
        top_(top),
        left_(left),
        spare_(channels.count) {}

  /// Calls `body(i, cells)` for `count` tiles, with i counting from 0 at the tile `first`.
  template <int Side, class Body>
  void for_each(int64_t first, int64_t count, const Body& body) {
    int64_t column = first % across_;
    int64_t row = first / across_ % down_;
    int64_t image = first / across_ / down_;
    for (int64_t i = 0; i < count; ++i) {
      body(i, cells_at<Side>(image, 2 * row - top_, 2 * column - left_));
      if (++column < across_) continue;
      column = 0;
      if (++row < down_) continue;
      row = 0;
      ++image;
    }
  }

 private:
  template <int Side>
  Cells<Side> cells_at(int64_t image, int64_t top, int64_t left) {
    Cells<Side> cells;
    auto cell = cells.begin();
    for (int64_t y = top; y < top + Side; ++y) {
      for (int64_t x = left; x < left + Side; ++x) {
        const bool is_inside = y >= 0 && y < height_ && x >= 0 && x < width_;
        *cell++ = is_inside ? data_ + ((image * height_ + y) * width_ + x) * pitch_ : spare_.data();
      }
    }
    return cells;
  }

  float* data_;
  int64_t pitch_;
  int64_t height_;
  int64_t width_;
  int64_t down_;
  int64_t across_;
  int64_t top_;
  int64_t left_;
  std::vector<float> spare_;
};

/// `correlate` and `weight_gradient` return whether their result is finite.
class Winograd {
 public:
  /// The tensors must be contiguous, and the weight [channels, taps, filters].
  explicit Winograd(Correlation job)
      : job_(std::move(job)),
        channels_(job_.weight.shape()[0]),
        filters_(job_.weight.shape()[2]),
        tiles_(job_.window.batch * ceil_div(job_.window.axes[1].output, 2) *
               ceil_div(job_.window.axes[2].output, 2)) {}

  bool correlate(const float* bias) const {
    const Stack weights = transformed_weight();
    // A thread reads all of its filters for each block. With few blocks, threads split the filters.
    const int64_t threads = threads_for(tiles_ * tile_cost());
    const int64_t slices = std::min(ceil_div(threads, std::max<int64_t>(tiles_ / block, 1)),
                                    ceil_div(filters_, panel_));
    const int64_t parts = std::min(threads / slices, tiles_);
    std::atomic<bool> is_finite = true;
    parallel_for_each(parts * slices, work_per_thread, [&](int64_t i) {
      const int64_t part = i / slices;
      const Range filters = Range::part_of(filters_, panel_, i % slices, slices);
      if (!correlate(tiles_ * part / parts, tiles_ * (part + 1) / parts, filters, weights, bias))
        is_finite = false;
    });
    return is_finite;
  }

  bool weight_gradient() const {
    const Stack total(channels_, filters_);
    const WeightSum sum{tiles_, tiles_ * tile_cost(), job_.input.numel() + job_.output.numel()};
    sum_in_shares(total.storage(), sum, [&](const WeightShare& share) { sum_tiles(share); });

    std::atomic<bool> is_finite = true;
    parallel_for_each(channels_, planes * filters_, [&](int64_t c) {
      if (!transforms_.to_taps(taps(c, 0), total.row(c), filters_)) is_finite = false;
    });
    return is_finite;
  }

 private:
  /// This many tiles fit in the L2 cache, and are enough to amortise reading the weights.
  static constexpr int64_t block = 96;

  int64_t tile_cost() const { return planes * channels_ * filters_ / products_per_operation; }

  Cells<3> taps(int64_t channel, int64_t filter) const {
    Cells<3> cells;
    float* const first =
        job_.weight.data<float>() + channel * std::ssize(cells) * filters_ + filter;
    for (int64_t tap = 0; tap < std::ssize(cells); ++tap) cells[tap] = first + tap * filters_;
    return cells;
  }

  /// Each plane is packed as the products read it: a [channels, filters] matrix for each panel.
  Stack transformed_weight() const {
    Stack weights(channels_, filters_);
    parallel_for_each(channels_, planes * filters_, [&](int64_t c) {
      for (int64_t f = 0; f < filters_; f += panel_) {
        const int64_t width = std::min(panel_, filters_ - f);
        transforms_.from_taps(weights.at(f * channels_ + c * width), taps(c, f), width);
      }
    });
    return weights;
  }

  /// Some whole panels of filters, for the tiles [begin, end).
  bool correlate(int64_t begin, int64_t end, Range filters, const Stack& weights,
                 const float* bias) const {
    if (bias != nullptr) bias += filters.first;
    const Stack products(block, filters.count);
    Tiles output(job_.output, filters, job_.window);
    bool is_finite = true;
    const auto write_block = [&](int64_t first, int64_t count, const Stack& inputs) {
      for (int i = 0; i < planes; ++i) {
        for (int64_t f = filters.first; f < filters.end(); f += panel_) {
          const int64_t width = std::min(panel_, filters.end() - f);
          tiled_gemm(Gemm<float>{count,
                                 width,
                                 channels_,
                                 {inputs.plane(i), channels_},
                                 {weights.plane(i) + f * channels_, width},
                                 products.plane(i) + (f - filters.first),
                                 filters.count});
        }
      }
      output.for_each<2>(first, count, [&](int64_t i, const Cells<2>& cells) {
        is_finite &= transforms_.to_results(cells, products.row(i), bias, filters.count);
      });
    };
    for_each_block(begin, end, {0, channels_}, write_block);
    return is_finite;
  }

  /// Calls `body(first, count, transformed inputs)` on blocks that cover the tiles [begin, end).
  void for_each_block(int64_t begin, int64_t end, Range channels,
                      FunctionRef<void(int64_t, int64_t, const Stack&)> body) const {
    const Stack inputs(block, channels.count);
    Tiles input(job_.input, channels, job_.window, job_.window.axes[1].before,
                job_.window.axes[2].before);
    // The blocks are even, and in multiples of the rows that tiled_gemm takes at once.
    constexpr int64_t unit = 6;
    const int64_t step = ceil_div(end - begin, unit * ceil_div(end - begin, block)) * unit;
    for (int64_t first = begin; first < end; first += step) {
      const int64_t count = std::min(step, end - first);
      input.for_each<4>(first, count, [&](int64_t i, const Cells<4>& cells) {
        transforms_.from_inputs(inputs.row(i), cells, channels.count);
      });
      body(first, count, inputs);
    }
  }

  /// The slices of a weight form a grid of channels by filters. Each transforms its own of both, so
  /// the squarest grid repeats the least. This gives its number of columns.
  int64_t slices_across(int64_t slices) const {
    const auto transformed = [&](int64_t across) {
      return channels_ * across + filters_ * (slices / across);
    };
    int64_t best = 1;
    for (int64_t across = 2; across <= slices; ++across) {
      if (slices % across == 0 && transformed(across) < transformed(best)) best = across;
    }
    return best;
  }

  /// A share of the transformed weight's gradient.
  void sum_tiles(const WeightShare& share) const {
    // The gaps between the planes are summed too.
    const int64_t used = channels_ * filters_;
    if (share.slice == 0) fill(narrow_view(share.sums, 1, used, share.sums.size(1) - used), 0);
    constexpr int64_t unit = winograd::channel_unit;
    const int64_t across = slices_across(share.slices);
    const Range channels =
        Range::part_of(channels_, unit, share.slice / across, share.slices / across);
    const Range filters = Range::part_of(filters_, unit, share.slice % across, across);
    if (channels.count == 0 || filters.count == 0) return;

    const Stack sums(share.sums, filters_);
    const Stack results(block, filters.count);
    Tiles output(job_.output, filters, job_.window);
    const auto add_block = [&](int64_t first, int64_t count, const Stack& inputs) {
      output.for_each<2>(first, count, [&](int64_t i, const Cells<2>& cells) {
        transforms_.from_results(results.row(i), cells, filters.count);
      });
      for (int i = 0; i < planes; ++i) {
        float* const out = sums.plane(i) + channels.first * filters_ + filters.first;
        tiled_gemm(Gemm<float>{channels.count,
                               filters.count,
                               count,
                               {inputs.plane(i), channels.count, Transform::transpose},
                               {results.plane(i), filters.count},
                               out,
                               filters_,
                               first == share.begin ? nullptr : out,
                               filters_});
      }
    };
    for_each_block(share.begin, share.end, channels, add_block);
  }

  Correlation job_;
  winograd::Transforms transforms_ = winograd_transforms();
  /// The filters that a product takes at once.
  int64_t panel_ =
      std::max<int64_t>(tiled_gemms().row_bytes / sizeof(float), winograd::channel_unit);
  int64_t channels_;
  int64_t filters_;
  int64_t tiles_;
};

}  // namespace

bool fits_winograd(const Convolution& conv) {
  const auto fits = [](const WindowAxis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  return conv.groups == 1 && conv.window.rank == 2 && fits(conv.window.axes[1]) &&
         fits(conv.window.axes[2]) && conv.window.channels % winograd::channel_unit == 0 &&
         conv.filters % winograd::channel_unit == 0;
}

bool convolve_by_winograd(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  Correlation job = as_correlation(pass, conv, tensors);
  // In this order the weight is a plain transpose of the user's, which is quick to copy.
  job.weight = permuted_view(job.weight, {1, 0, 2});
  const bool finds_weight = pass == ConvPass::weight_gradient;
  Tensor& result = finds_weight ? job.weight : job.output;
  const Tensor target = result;
  if (!result.is_contiguous()) result = allocate(result.shape(), result);
  job.weight = packed(job.weight);
  if (!finds_weight && !winograd::is_safe_to_transform(job.weight)) return false;
  job.input = packed(job.input);
  job.output = packed(job.output);
  const Winograd method(job);
  const float* const bias = data_or_null<float>(tensors.bias);
  if (!(finds_weight ? method.weight_gradient() : method.correlate(bias))) return false;
  if (finds_weight && !winograd::repair_small_taps(job)) return false;
  if (!result.is(target)) copy(target, result);
  return true;
}

}  // namespace spool::detail::cpu
