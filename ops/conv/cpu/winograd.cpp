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
  winograd::Planes row(int64_t index) const { return {data_ + index * columns_, pitch_}; }

 private:
  int64_t columns_;
  int64_t pitch_;
  Tensor storage_;
  float* data_;
};

/// Finds the tiles in contiguous images, [batch, 1, height, width, channels]. All cells beyond
/// their edges are one spare cell, which starts as zeros.
class Tiles {
 public:
  /// The first tile starts `top` rows and `left` columns outside the image.
  Tiles(const Tensor& images, const WindowGeometry& window, int64_t top = 0, int64_t left = 0)
      : data_(images.data<float>()),
        height_(images.shape()[2]),
        width_(images.shape()[3]),
        down_(ceil_div(window.axes[1].output, 2)),
        across_(ceil_div(window.axes[2].output, 2)),
        top_(top),
        left_(left),
        spare_(images.shape()[4]) {}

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
    const int64_t channels = std::ssize(spare_);
    Cells<Side> cells;
    auto cell = cells.begin();
    for (int64_t y = top; y < top + Side; ++y) {
      for (int64_t x = left; x < left + Side; ++x) {
        const bool is_inside = y >= 0 && y < height_ && x >= 0 && x < width_;
        *cell++ =
            is_inside ? data_ + ((image * height_ + y) * width_ + x) * channels : spare_.data();
      }
    }
    return cells;
  }

  float* data_;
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
  /// The tensors must be contiguous.
  explicit Winograd(Correlation job)
      : job_(std::move(job)),
        channels_(job_.weight.shape()[1]),
        filters_(job_.weight.shape()[2]),
        tiles_(job_.window.batch * ceil_div(job_.window.axes[1].output, 2) *
               ceil_div(job_.window.axes[2].output, 2)) {}

  bool correlate(const float* bias) const {
    const Stack weights(channels_, filters_);
    parallel_for_each(channels_, planes * filters_,
                      [&](int64_t c) { transforms_.from_taps(weights.row(c), taps(c), filters_); });
    std::atomic<bool> is_finite = true;
    parallel_for(tiles_, tile_cost(), [&](int64_t begin, int64_t end) {
      const Stack products(block, filters_);
      Tiles output(job_.output, job_.window);
      for_each_block(begin, end, [&](int64_t first, int64_t count, const Stack& inputs) {
        for (int i = 0; i < planes; ++i) {
          tiled_gemm(Gemm<float>{count,
                                 filters_,
                                 channels_,
                                 {inputs.plane(i), channels_},
                                 {weights.plane(i), filters_},
                                 products.plane(i),
                                 filters_});
        }
        output.for_each<2>(first, count, [&](int64_t i, const Cells<2>& cells) {
          if (!transforms_.to_results(cells, products.row(i), bias, filters_)) is_finite = false;
        });
      });
    });
    return is_finite;
  }

  bool weight_gradient() const {
    const int64_t parts = std::min(ceil_div(tiles_, block), threads_for(tiles_ * tile_cost()));
    const Stack total(channels_, filters_);
    sum_in_parts(total.storage(), parts, [&](int64_t part, const Tensor& sums) {
      // The gaps between the planes are summed too.
      fill(narrow_view(sums, 1, channels_ * filters_, sums.size(1) - channels_ * filters_), 0);
      sum_tiles({sums, filters_}, tiles_ * part / parts, tiles_ * (part + 1) / parts);
    });

    std::atomic<bool> is_finite = true;
    parallel_for_each(channels_, planes * filters_, [&](int64_t c) {
      if (!transforms_.to_taps(taps(c), total.row(c), filters_)) is_finite = false;
    });
    return is_finite;
  }

 private:
  /// This many tiles fit in the L2 cache, and are enough to amortise reading the weights.
  static constexpr int64_t block = 96;

  int64_t tile_cost() const { return planes * channels_ * filters_ / products_per_operation; }

  Cells<3> taps(int64_t channel) const {
    Cells<3> cells;
    for (int64_t tap = 0; tap < std::ssize(cells); ++tap) {
      cells[tap] = job_.weight.data<float>() + (tap * channels_ + channel) * filters_;
    }
    return cells;
  }

  /// Calls `body(first, count, transformed inputs)` on blocks that cover the tiles [begin, end).
  void for_each_block(int64_t begin, int64_t end,
                      FunctionRef<void(int64_t, int64_t, const Stack&)> body) const {
    const Stack inputs(block, channels_);
    Tiles input(job_.input, job_.window, job_.window.axes[1].before, job_.window.axes[2].before);
    for (int64_t first = begin; first < end; first += block) {
      const int64_t count = std::min(block, end - first);
      input.for_each<4>(first, count, [&](int64_t i, const Cells<4>& cells) {
        transforms_.from_inputs(inputs.row(i), cells, channels_);
      });
      body(first, count, inputs);
    }
  }

  /// The transformed weight's gradient from the tiles [begin, end).
  void sum_tiles(const Stack& sums, int64_t begin, int64_t end) const {
    const Stack results(block, filters_);
    Tiles output(job_.output, job_.window);
    for_each_block(begin, end, [&](int64_t first, int64_t count, const Stack& inputs) {
      output.for_each<2>(first, count, [&](int64_t i, const Cells<2>& cells) {
        transforms_.from_results(results.row(i), cells, filters_);
      });
      for (int i = 0; i < planes; ++i) {
        tiled_gemm(Gemm<float>{channels_,
                               filters_,
                               count,
                               {inputs.plane(i), channels_, Transform::transpose},
                               {results.plane(i), filters_},
                               sums.plane(i),
                               filters_,
                               first == begin ? nullptr : sums.plane(i),
                               filters_});
      }
    });
  }

  Correlation job_;
  winograd::Transforms transforms_ = winograd_transforms();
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
