// Convolution as matrix products whose patches are read where they lie. In padded images with the
// channels last, the position of a patch's entry is the sum of one offset for the patch and one
// for the entry.
#include <algorithm>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/gemm/gathered_gemm.h>
#include <spool/core/cpu/gemm/gemm.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/threads.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/conv/cpu/volumes.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;
using Offsets = std::vector<int64_t>;

/// A contiguous copy of the volumes among zeros, unless they are that already.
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
  int64_t count() const { return images_.shape()[0] * std::ssize(cells_); }
  std::span<const int64_t> entries() const { return entries_; }

  /// Calls `body(first patch, offsets)` on blocks that cover the patches [begin, end).
  template <class Body>
  void for_each_block(int64_t begin, int64_t end, const Body& body) const {
    constexpr int64_t most = 40 * GatheredGemm::row_unit;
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
          gathered_gemm({patches.data(), rows, patches.entries(), b.data<float>(), n,
                         out.data<float>() + first * n,
                         bias.defined() ? bias.data<float>() : nullptr});
        });
      });
  if (!out.is(volumes)) copy(volumes, out);
}

/// weight = the transposed patches times y.
void weight_gradient(const Tensor& weight, const Patches& patches, const Tensor& volumes) {
  const Tensor y = packed(volumes);
  const int64_t n = weight.shape().back();
  const int64_t size = weight.numel();
  // Threads share out the patches, unless adding up their sums would be much of the work.
  const bool shares_patches = patches.count() >= int64_t{256} * thread_count();
  const int64_t work = patches.count() * (n + size / products_per_operation);
  const int64_t parts = std::clamp<int64_t>(work / work_per_thread, 1, thread_count());
  const Tensor sums = allocate({shares_patches ? parts : 1, size}, weight);

  parallel_for(parts, work_per_thread, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const auto share = [&](int64_t count, bool is_shared) {
        return is_shared ? std::pair{count * part / parts, count * (part + 1) / parts}
                         : std::pair{int64_t{0}, count};
      };
      const auto cells = share(patches.count(), shares_patches);
      const auto [top, bottom] = share(size / n, !shares_patches);
      const auto rows = patches.entries().subspan(top, bottom - top);
      float* const out = sums.data<float>() + (shares_patches ? part * size : top * n);
      patches.for_each_block(
          cells.first, cells.second, [&](int64_t first, std::span<const int64_t> columns) {
            gathered_gemm({patches.data(), rows, columns, y.data<float>() + first * n, n, out,
                           first == cells.first ? nullptr : out, n});
          });
    }
  });
  float* const total = sums.data<float>();
  for (int64_t start = size; start < sums.numel(); start += size) {
    for (int64_t i = 0; i < size; ++i) total[i] += total[start + i];
  }
  copy(weight, view(sums, weight.shape(), contiguous_strides(weight.shape())));
}

}  // namespace

bool fits_direct(ConvPass pass, const Convolution& conv) {
  if (conv.groups > 1) return false;
  if (pass != ConvPass::input_gradient) return conv.filters % GatheredGemm::column_unit == 0;
  return conv.window.channels % GatheredGemm::column_unit == 0 &&
         std::ranges::all_of(conv.window.axes, [](const WindowAxis& axis) {
           return axis.stride == 1 && std::max(axis.before, axis.after) < axis.extent();
         });
}

void convolve_directly(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  const Correlation job = as_correlation(pass, conv, tensors);
  const Patches patches(job.input, job.window);
  if (pass == ConvPass::weight_gradient) return weight_gradient(job.weight, patches, job.output);
  correlate(job.output, patches, job.weight, tensors.bias);
}

}  // namespace spool::detail::cpu
