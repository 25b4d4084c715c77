// Convolution by im2col and GEMM. For one image and one group, the patch matrix has a row for each
// channel and kernel cell and a column for each output cell, so that y = weight * patches. It is
// formed a few columns at a time, to stay in the cache.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include <spool/core/cpu/gemm/gemm.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/conv/cpu/weight_sums.h>

namespace spool::detail::cpu {
namespace {

template <class T>
struct Matrix {
  T* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t pitch;
  bool is_column_major = false;

  Matrix transposed() const { return {data, columns, rows, pitch, !is_column_major}; }
  Matrix some_rows(std::int64_t first, std::int64_t count) const {
    return {data + first * (is_column_major ? 1 : pitch), count, columns, pitch, is_column_major};
  }
  GemmInput<T> input() const {
    return {data, pitch, is_column_major ? Transform::transpose : Transform::none};
  }
};

/// out = a b + addend, with the addend as in Gemm, laid out like `out`.
template <class T>
void multiply(const Matrix<T>& out, const Matrix<T>& a, const Matrix<T>& b,
              const T* addend = nullptr, std::int64_t addend_pitch = 0) {
  if (out.is_column_major) {
    return multiply(out.transposed(), b.transposed(), a.transposed(), addend, addend_pitch);
  }
  gemm<T>({out.rows, out.columns, a.columns, a.input(), b.input(), out.data, out.pitch, addend,
           addend_pitch});
}

bool is_padded(const WindowAxis& axis) { return axis.before > 0 || axis.after > 0; }

/// For the row of a small image, a call of memcpy would cost more than the copy.
template <class T>
void copy_run(T* to, const T* from, std::int64_t count) {
  constexpr std::int64_t piece = 32 / sizeof(T);
  if (count < piece || count > 8 * piece) {
    std::copy_n(from, count, to);
    return;
  }
  const auto move = [=](std::int64_t at) { std::memcpy(to + at, from + at, piece * sizeof(T)); };
  for (std::int64_t at = 0; at < count; at += piece) move(std::min(at, count - piece));
}

/// The output cells [begin, end) of one image and one group.
struct Block {
  std::int64_t image;
  std::int64_t group;
  std::int64_t begin;
  std::int64_t end;
};

template <class T>
class Im2col {
 public:
  Im2col(const Convolution& conv, const ConvTensors& tensors)
      : window_(conv.window),
        tensors_(tensors),
        groups_(conv.groups),
        channels_(window_.channels / groups_),
        filters_(conv.filters / groups_),
        patch_(tensors.weight.numel() / conv.filters),
        input_cells_(tensors.x.numel() / (window_.batch * window_.channels)),
        output_cells_(tensors.y.numel() / (window_.batch * conv.filters)),
        block_cells_(std::min(output_cells_, std::max<std::int64_t>((1 << 15) / patch_, 128))),
        blocks_per_image_(ceil_div(output_cells_, block_cells_)),
        block_cost_(block_cells_ * patch_ * (1 + filters_ / products_per_operation)),
        is_last_(window_.layout == Layout::channels_last),
        is_pointwise_(is_pointwise(window_)) {}

  void forward() const {
    parallel_for(block_count(), block_cost_, [&](std::int64_t begin, std::int64_t end) {
      const Tensor buffer = allocate_buffer();
      for (std::int64_t i = begin; i < end; ++i) forward(block_at(i), buffer);
    });
  }

  void input_gradient() const {
    if (!is_pointwise_) fill(tensors_.x, 0);
    // Blocks of one image add to the same cells, so they stay with one thread.
    const std::int64_t together = is_pointwise_ ? 1 : blocks_per_image_;
    parallel_for(block_count() / together, block_cost_ * together,
                 [&](std::int64_t begin, std::int64_t end) {
                   const Tensor buffer = allocate_buffer();
                   for (std::int64_t i = begin * together; i < end * together; ++i) {
                     const Block block = block_at(i);
                     const Matrix<T> patches = patches_of(block, buffer);
                     multiply(patches, weight_of(block, tensors_.weight.data<T>()).transposed(),
                              y_of(block));
                     if (!is_pointwise_) col2im(block, patches.data);
                   }
                 });
  }

  void weight_gradient() const {
    const std::int64_t blocks = block_count();
    const WeightSum sum{blocks, blocks * block_cost_, tensors_.x.numel() + tensors_.y.numel()};
    sum_in_shares(tensors_.weight, sum, [&](const WeightShare& share) {
      // A slice is some of each group's filters.
      const std::int64_t first = filters_ * share.slice / share.slices;
      const std::int64_t count = filters_ * (share.slice + 1) / share.slices - first;
      if (count == 0) return;
      const Tensor buffer = allocate_buffer();
      fill(narrow_view(view(share.sums, {groups_, filters_, patch_}), 1, first, count), 0);
      for (std::int64_t i = share.begin; i < share.end; ++i) {
        const Block block = block_at(i);
        const Matrix<T> out = weight_of(block, share.sums.data<T>()).some_rows(first, count);
        multiply(out, y_of(block).some_rows(first, count), im2col(block, buffer).transposed(),
                 out.data, out.pitch);
      }
    });
  }

 private:
  std::int64_t block_count() const { return window_.batch * groups_ * blocks_per_image_; }

  Block block_at(std::int64_t index) const {
    const std::int64_t plane = index / blocks_per_image_;
    const std::int64_t begin = index % blocks_per_image_ * block_cells_;
    return {plane / groups_, plane % groups_, begin, std::min(begin + block_cells_, output_cells_)};
  }

  Tensor allocate_buffer() const {
    return is_pointwise_ ? Tensor() : allocate({patch_, block_cells_}, tensors_.x);
  }

  /// The block's [channels, cells] part of a tensor that has `channels` in a group.
  Matrix<T> part_of(const Tensor& images, std::int64_t channels, std::int64_t image_cells,
                    const Block& block) const {
    const std::int64_t all_channels = groups_ * channels;
    const std::int64_t channel = block.group * channels;
    const std::int64_t offset =
        is_last_ ? block.begin * all_channels + channel : channel * image_cells + block.begin;
    return {images.data<T>() + block.image * all_channels * image_cells + offset, channels,
            block.end - block.begin, is_last_ ? all_channels : image_cells, is_last_};
  }

  Matrix<T> y_of(const Block& block) const {
    return part_of(tensors_.y, filters_, output_cells_, block);
  }

  Matrix<T> weight_of(const Block& block, T* weight) const {
    return {weight + block.group * filters_ * patch_, filters_, patch_, patch_};
  }

  /// A pointwise window's patches are the input itself.
  Matrix<T> patches_of(const Block& block, const Tensor& buffer) const {
    if (is_pointwise_) return part_of(tensors_.x, channels_, input_cells_, block);
    return {buffer.data<T>(), patch_, block.end - block.begin, block.end - block.begin};
  }

  void forward(const Block& block, const Tensor& buffer) const {
    const Matrix<T> y = y_of(block);
    const Matrix<T> weight = weight_of(block, tensors_.weight.data<T>());
    const Matrix<T> patches = im2col(block, buffer);
    if (!tensors_.bias.defined()) return multiply(y, weight, patches);
    const T* const bias = tensors_.bias.data<T>() + block.group * filters_;
    if (is_last_) return multiply(y, weight, patches, bias, 0);
    for (std::int64_t f = 0; f < filters_; ++f)
      std::fill_n(y.data + f * y.pitch, y.columns, bias[f]);
    multiply(y, weight, patches, y.data, y.pitch);
  }

  /// Calls `visit(entry, cell, step, count)` for each run of entries of the block's patch matrix
  /// that stand for real cells of x, which lie `step` apart from `cell` on.
  template <class Visit>
  void for_each_run(const Block block, T* patches, const Visit& visit) const {
    // Copies, so that the compiler knows that no store changes them.
    const auto [depth, height, width] = window_.axes;
    const std::int64_t channels = channels_;
    const Matrix<T> x =
        part_of(tensors_.x, channels_, input_cells_, {block.image, block.group, 0, 0});
    const std::int64_t channel_step = is_last_ ? 1 : x.pitch;
    const std::int64_t cell_step = is_last_ ? x.pitch : 1;
    const std::int64_t columns = block.end - block.begin;
    const std::int64_t taps = patch_ / channels_;
    const std::int64_t first_line = block.begin / width.output;

    for (std::int64_t tap = 0; tap < taps; ++tap) {
      // Output coordinate i reads input coordinate i * stride + shift.
      const auto shift = [](const WindowAxis& axis, std::int64_t index) {
        return index % axis.kernel * axis.dilation - axis.before;
      };
      const std::int64_t w_shift = shift(width, tap);
      const std::int64_t h_shift = shift(height, tap / width.kernel);
      const std::int64_t d_shift = shift(depth, tap / (width.kernel * height.kernel));
      const std::int64_t lowest = ceil_div(std::max<std::int64_t>(-w_shift, 0), width.stride);
      const std::int64_t limit =
          std::min(width.output, ceil_div(width.input - w_shift, width.stride));

      std::int64_t d = first_line / height.output;
      std::int64_t h = first_line % height.output;
      for (std::int64_t line = first_line * width.output; line < block.end; line += width.output) {
        const std::int64_t from = std::max(lowest, block.begin - line);
        const std::int64_t count = std::min(limit, block.end - line) - from;
        const std::int64_t x_d = d * depth.stride + d_shift;
        const std::int64_t x_h = h * height.stride + h_shift;
        if (++h == height.output) h = 0, ++d;
        if (count <= 0 || x_d < 0 || x_d >= depth.input || x_h < 0 || x_h >= height.input) continue;
        const std::int64_t cell =
            (x_d * height.input + x_h) * width.input + from * width.stride + w_shift;
        for (std::int64_t c = 0; c < channels; ++c) {
          visit(patches + (c * taps + tap) * columns + (line + from - block.begin),
                x.data + c * channel_step + cell * cell_step, width.stride * cell_step, count);
        }
      }
    }
  }

  Matrix<T> im2col(const Block& block, const Tensor& buffer) const {
    const Matrix<T> patches = patches_of(block, buffer);
    if (is_pointwise_) return patches;
    if (std::ranges::any_of(window_.axes, is_padded)) {
      std::fill_n(patches.data, patches.rows * patches.columns, 0);
    }
    for_each_run(block, patches.data,
                 [](T* entry, const T* cell, std::int64_t step, std::int64_t count) {
                   if (step == 1) {
                     copy_run(entry, cell, count);
                   } else {
                     for (std::int64_t i = 0; i < count; ++i) entry[i] = cell[i * step];
                   }
                 });
    return patches;
  }

  /// The adjoint of im2col: adds each entry to the cell of x that im2col would read it from.
  void col2im(const Block& block, T* patches) const {
    for_each_run(block, patches,
                 [](const T* entry, T* cell, std::int64_t step, std::int64_t count) {
                   if (step == 1) {
#pragma omp simd
                     for (std::int64_t i = 0; i < count; ++i) cell[i] += entry[i];
                   } else {
                     for (std::int64_t i = 0; i < count; ++i) cell[i * step] += entry[i];
                   }
                 });
  }

  const WindowGeometry& window_;
  const ConvTensors& tensors_;
  std::int64_t groups_;
  std::int64_t channels_;  ///< In one group, as are the filters.
  std::int64_t filters_;
  std::int64_t patch_;  ///< The rows of the patch matrix.
  std::int64_t input_cells_;
  std::int64_t output_cells_;
  std::int64_t block_cells_;
  std::int64_t blocks_per_image_;
  std::int64_t block_cost_;
  bool is_last_;
  bool is_pointwise_;
};

void run_pass(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  dispatch<NativeFloats>(tensors.x.dtype(), [&]<class T>() {
    const Im2col<T> method(conv, tensors);
    switch (pass) {
      case ConvPass::forward: return method.forward();
      case ConvPass::input_gradient: return method.input_gradient();
      case ConvPass::weight_gradient: return method.weight_gradient();
    }
  });
}

}  // namespace

void convolve_by_im2col(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  // col2im gives a thread whole images of a group, of which there may be too few.
  if (pass == ConvPass::input_gradient && !is_pointwise(conv.window) &&
      conv.window.batch * conv.groups < available_threads()) {
    return convolve_in_pieces(pass, conv, tensors, run_pass);
  }
  run_pass(pass, conv, tensors);
}

}  // namespace spool::detail::cpu
