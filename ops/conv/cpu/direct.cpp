// Convolution as an implicit GEMM: the im2col matrix is never formed. In padded channels-last
// images, the address of each of its entries is an offset for the patch plus an offset for the
// entry.
#include <algorithm>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/gemm/methods.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/raw.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/conv/cpu/volumes.h>
#include <spool/ops/conv/cpu/weight_sums.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;
using Offsets = std::vector<int64_t>;

/// The volumes with their zero padding, contiguous. They are copied only if that is needed.
Tensor padded(const Tensor& volumes, const WindowGeometry& window) {
  Shape shape = volumes.shape();
  for (int i = 0; i < 3; ++i) shape[i + 1] += window.axes[i].before + window.axes[i].after;
  if (shape == volumes.shape()) return packed(volumes);
  Tensor whole = allocate(shape, volumes);
  Tensor inside = whole;
  for (int i = 0; i < 3; ++i) {
    const WindowAxis& axis = window.axes[i];
    fill(narrow_view(inside, i + 1, 0, axis.before), 0);
    fill(narrow_view(inside, i + 1, axis.before + axis.input, axis.after), 0);
    inside = narrow_view(inside, i + 1, axis.before, axis.input);
  }
  copy(inside, volumes);
  return whole;
}

/// The matrix with a row for each output cell, and a column for each tap and then channel.
class Patches {
 public:
  Patches(const Tensor& volumes, const WindowGeometry& window)
      : images_(padded(volumes, window)),
        cells_(grid(window, &WindowAxis::output, &WindowAxis::stride)) {
    for (const int64_t tap : grid(window, &WindowAxis::kernel, &WindowAxis::dilation)) {
      for (int64_t c = 0; c < volumes.shape().back(); ++c) entries_.push_back(tap + c);
    }
  }

  const float* data() const { return images_.data<float>(); }
  int64_t image_elements() const { return images_.numel(); }
  int64_t count() const { return images_.shape()[0] * std::ssize(cells_); }
  std::span<const int64_t> entries() const { return entries_; }

  /// Calls `body(first patch, offsets)` on blocks that cover the patches [begin, end).
  template <class Body>
  void for_each_block(int64_t begin, int64_t end, const Body& body) const {
    constexpr int64_t most = 240;  // A whole number of any tile.
    int64_t offsets[most];
    int64_t image = begin / std::ssize(cells_) * images_.strides()[0];
    int64_t cell = begin % std::ssize(cells_);
    for (; begin < end; begin += most) {
      const std::span<int64_t> block(offsets, std::min(most, end - begin));
      for (int64_t& offset : block) {
        offset = image + cells_[cell];
        if (++cell < std::ssize(cells_)) continue;
        cell = 0;
        image += images_.strides()[0];
      }
      body(begin, block);
    }
  }

 private:
  /// The offsets in an image of `count` cells along each axis, `step` apart.
  Offsets grid(const WindowGeometry& window, int64_t WindowAxis::* count,
               int64_t WindowAxis::* step) const {
    Offsets offsets = {0};
    for (int i = 0; i < 3; ++i) {
      const WindowAxis& axis = window.axes[i];
      Offsets finer;
      finer.reserve(offsets.size() * axis.*count);
      for (const int64_t start : offsets) {
        for (int64_t j = 0; j < axis.*count; ++j) {
          finer.push_back(start + j * axis.*step * images_.strides()[i + 1]);
        }
      }
      offsets = std::move(finer);
    }
    return offsets;
  }

  Tensor images_;
  Offsets cells_;
  Offsets entries_;
};

/// volumes = patches times `weight`, which is [taps, channels read, channels written], plus `bias`.
void correlate(const Tensor& volumes, const Patches& patches, const Tensor& weight,
               const Tensor& bias) {
  const Tensor b = packed(weight);
  const Tensor out = volumes.is_contiguous() ? volumes : allocate(volumes.shape(), volumes);
  const int64_t n = b.shape().back();
  parallel_for(
      patches.count(), n + b.numel() / products_per_operation, [&](int64_t begin, int64_t end) {
        patches.for_each_block(begin, end, [&](int64_t first, std::span<const int64_t> rows) {
          tiled_gemm(GatheredGemm{std::ssize(rows),
                                  n,
                                  std::ssize(patches.entries()),
                                  {patches.data(), rows.data(), patches.entries().data()},
                                  {b.data<float>(), n},
                                  out.data<float>() + first * n,
                                  n,
                                  data_or_null<float>(bias)});
        });
      });
  if (!out.is(volumes)) copy(volumes, out);
}

/// weight = the transposed patches times y.
void weight_gradient(const Tensor& weight, const Patches& patches, const Tensor& volumes) {
  const Tensor y = packed(volumes);
  const int64_t n = weight.shape().back();
  const int64_t height = std::ssize(patches.entries());
  const Tensor total = allocate(weight.shape(), weight);
  const int64_t count = patches.count();
  const WeightSum sum{count, count * n + count * n * height / products_per_operation,
                      patches.image_elements() + y.numel()};
  sum_in_shares(total, sum, [&](const WeightShare& share) {
    const int64_t top = height * share.slice / share.slices;
    const int64_t bottom = height * (share.slice + 1) / share.slices;
    if (top == bottom) return;
    float* const out = share.sums.data<float>() + top * n;
    patches.for_each_block(
        share.begin, share.end, [&](int64_t first, std::span<const int64_t> columns) {
          tiled_gemm(GatheredGemm{bottom - top,
                                  n,
                                  std::ssize(columns),
                                  {patches.data(), patches.entries().data() + top, columns.data()},
                                  {y.data<float>() + first * n, n},
                                  out,
                                  n,
                                  first == share.begin ? nullptr : out,
                                  n});
        });
  });
  copy(weight, total);
}

}  // namespace

bool fits_direct(ConvPass pass, const Convolution& conv) {
  // The channels that are written fill whole AVX2 vectors.
  constexpr int64_t column_unit = 8;
  if (pass != ConvPass::input_gradient) return conv.filters / conv.groups % column_unit == 0;
  return conv.window.channels / conv.groups % column_unit == 0 &&
         std::ranges::all_of(conv.window.axes, [](const WindowAxis& axis) {
           return axis.stride == 1 && std::max(axis.before, axis.after) < axis.extent();
         });
}

void convolve_directly(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  const int64_t products =
      tensors.y.numel() / conv.filters * (tensors.weight.numel() / conv.groups);
  // Groups that would leave half the threads idle run one at a time, each on all of them.
  const bool are_few = 2 * conv.groups <= available_threads();
  parallel_for_each(
      conv.groups, are_few ? 0 : products / products_per_operation, [&](int64_t group) {
        const Correlation job = as_correlation(pass, conv, tensors, group);
        const Patches patches(job.input, job.window);
        if (pass == ConvPass::weight_gradient)
          return weight_gradient(job.weight, patches, job.output);
        const int64_t written = job.output.size(-1);
        correlate(job.output, patches, job.weight,
                  tensors.bias.defined() ? narrow_view(tensors.bias, 0, group * written, written)
                                         : Tensor());
      });
}

}  // namespace spool::detail::cpu
