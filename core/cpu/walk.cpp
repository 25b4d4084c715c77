#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/walk.h>
#include <spool/core/deferred.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>

namespace spool::detail::cpu {
namespace {

constexpr std::int64_t elements_per_tile = 8192;
/// The side of a square tile, for arrays whose neighbours lie along different axes.
constexpr std::int64_t crossing_side = 32;
/// A run shorter than this costs more to start than to do.
constexpr std::int64_t short_run = 8;
/// In bytes. A shorter run gains nothing from the GatherKernel.
constexpr std::int64_t widest_vector = 64;

/// At least two axes, of which the last two are cut into tiles. Runs follow the last.
struct Plan {
  Shape shape;
  std::array<Strides, 2> strides;  ///< Of the output, and of the input.
  std::int64_t tile_rows = 0;
  std::int64_t tile_columns = 0;

  void swap_axes(std::int64_t a, std::int64_t b) {
    std::swap(shape[a], shape[b]);
    for (Strides& steps : strides) std::swap(steps[a], steps[b]);
  }

  void cut_into_rows() {
    tile_columns = std::min(shape.back(), elements_per_tile);
    tile_rows = std::min(shape[shape.rank() - 2], elements_per_tile / tile_columns);
  }

  /// For runs that cross the rows of one of the arrays.
  void cut_into_squares() {
    tile_rows = std::min(shape[shape.rank() - 2], crossing_side);
    tile_columns = std::min(shape.back(), crossing_side * crossing_side / tile_rows);
  }

  /// Swaps the last two axes if the runs are short, and that makes them longer.
  void lengthen_runs() {
    const std::int64_t last = shape.rank() - 1;
    if (shape[last] >= short_run || shape[last - 1] <= shape[last]) return;
    swap_axes(last - 1, last);
    cut_into_squares();
  }
};

Plan make_plan(const Tensor& out, const Strides& in_strides) {
  Plan plan{.shape = out.shape(), .strides = {out.strides(), in_strides}};
  auto& [out_steps, in_steps] = plan.strides;
  for (std::int64_t axis = 1; axis < plan.shape.rank(); ++axis) {  // Into the output's order.
    for (std::int64_t i = axis; i > 0 && out_steps[i - 1] < out_steps[i]; --i) {
      plan.swap_axes(i - 1, i);
    }
  }
  coalesce(plan.shape, plan.strides);
  if (plan.shape.rank() == 1) {
    plan.shape.insert(0, 1);
    for (Strides& steps : plan.strides) steps.insert(0, 0);
  }

  const std::int64_t last = plan.shape.rank() - 1;
  std::int64_t densest = last;
  for (std::int64_t axis = 0; axis < last; ++axis) {
    const std::int64_t step = std::abs(in_steps[axis]);
    if (step != 0 && step < std::abs(in_steps[densest])) densest = axis;
  }
  if (densest != last) {
    plan.swap_axes(densest, last - 1);
    plan.cut_into_squares();
  } else {
    plan.cut_into_rows();
  }
  return plan;
}

/// Where a tile starts in each array, and its size.
struct Tile {
  std::byte* out;
  const std::byte* in;
  std::int64_t rows;
  std::int64_t columns;
};

/// Calls `visit(tile)` on every tile, from several threads.
template <class Visit>
void for_each_tile(const Plan& plan, const Tensor& out, const Source& in, const Visit& visit) {
  const std::int64_t last = plan.shape.rank() - 1;
  Shape counts = plan.shape;
  counts[last - 1] = ceil_div(counts[last - 1], plan.tile_rows);
  counts[last] = ceil_div(counts[last], plan.tile_columns);
  // From one tile to the next along each axis, in bytes.
  std::array<Strides, 2> steps = plan.strides;
  for (int side = 0; side < 2; ++side) {
    for (std::int64_t& step : steps[side]) step *= size_of(side == 0 ? out.dtype() : in.dtype);
    steps[side][last - 1] *= plan.tile_rows;
    steps[side][last] *= plan.tile_columns;
  }

  std::byte* const first = elements_of(out);
  const auto visit_range = [&](std::int64_t begin, std::int64_t end) {
    Shape index = unravel_index(begin, counts);
    for (std::int64_t i = begin; i < end; ++i) {
      Tile tile{first, static_cast<const std::byte*>(in.data),
                std::min(plan.tile_rows, plan.shape[last - 1] - index[last - 1] * plan.tile_rows),
                std::min(plan.tile_columns, plan.shape[last] - index[last] * plan.tile_columns)};
      for (std::int64_t axis = 0; axis <= last; ++axis) {
        tile.out += index[axis] * steps[0][axis];
        tile.in += index[axis] * steps[1][axis];
      }
      visit(tile);
      for (std::int64_t axis = last; axis >= 0 && ++index[axis] == counts[axis]; --axis)
        index[axis] = 0;
    }
  };
  parallel_for(counts.numel(), plan.tile_rows * plan.tile_columns, visit_range);
}

/// The bytes from one row of a tile to the next.
std::int64_t pitch_of(const Strides& steps, DType dtype) {
  return steps[steps.rank() - 2] * size_of(dtype);
}

void walk_by(Plan plan, const Tensor& out, const Source& in, RunKernel kernel,
             StridedCopies copies = {}) {
  plan.lengthen_runs();
  const std::int64_t out_pitch = pitch_of(plan.strides[0], out.dtype());
  const std::int64_t in_pitch = pitch_of(plan.strides[1], in.dtype);
  const std::int64_t out_step = plan.strides[0].back();
  const std::int64_t in_step = plan.strides[1].back();
  const std::int64_t size = size_of(in.dtype);
  const bool transposes = copies.transpose != nullptr && out_step == 1 && in_pitch == size;
  const bool gathers = copies.gather != nullptr && out_step == 1 &&
                       plan.tile_columns * size >= widest_vector &&
                       (in_step == -1 ? size > 1 : in_step >= 2 && in_step <= 4);
  for_each_tile(plan, out, in, [=](Tile tile) {
    if (transposes &&
        copies.transpose(tile.out, out_pitch / size, tile.in, in_step, tile.rows, tile.columns))
      return;
    if (gathers && out_pitch == tile.columns * size) {
      return copies.gather(tile.out, tile.in, tile.rows, in_pitch / size, tile.columns, in_step);
    }
    for (; tile.rows > 0; --tile.rows, tile.out += out_pitch, tile.in += in_pitch) {
      if (gathers) {
        copies.gather(tile.out, tile.in, 1, 0, tile.columns, in_step);
      } else {
        kernel(tile.out, out_step, tile.in, in_step, tile.columns);
      }
    }
  });
}

/// Copies each row as `Count` moves of `Piece` bytes, which start that many bytes apart.
template <std::int64_t Piece, int Count>
void copy_short_rows(Plan plan, const Tensor& out, const Source& in, std::int64_t out_gap,
                     std::int64_t in_gap) {
  plan.cut_into_rows();
  const std::int64_t out_pitch = pitch_of(plan.strides[0], in.dtype);
  const std::int64_t in_pitch = pitch_of(plan.strides[1], in.dtype);
  for_each_tile(plan, out, in, [=](Tile tile) {
    // Copies, which the compiler knows that no store changes.
    const std::array steps{out_pitch, in_pitch, out_gap, in_gap};
#pragma GCC unroll 4
    for (; tile.rows > 0; --tile.rows, tile.out += steps[0], tile.in += steps[1]) {
      for (int i = 0; i < Count; ++i) {
        std::memcpy(tile.out + i * steps[2], tile.in + i * steps[3], Piece);
      }
    }
  });
}

/// Copies dense rows of at least `Piece` bytes, in moves of that size. The last may overlap.
template <std::int64_t Piece>
void copy_in_pieces(const Plan& plan, const Tensor& out, const Source& in) {
  const std::int64_t last = plan.shape.back() * size_of(in.dtype) - Piece;
  if (last <= Piece) return copy_short_rows<Piece, 2>(plan, out, in, last, last);
  const std::int64_t out_pitch = pitch_of(plan.strides[0], in.dtype);
  const std::int64_t in_pitch = pitch_of(plan.strides[1], in.dtype);
  for_each_tile(plan, out, in, [=](Tile tile) {
    for (; tile.rows > 0; --tile.rows, tile.out += out_pitch, tile.in += in_pitch) {
      for (std::int64_t at = 0; at < last; at += Piece) {
        std::memcpy(tile.out + at, tile.in + at, Piece);
      }
      std::memcpy(tile.out + last, tile.in + last, Piece);
    }
  });
}

/// Copies rows of two to four elements, such as pixels, that are not adjacent in both arrays.
void copy_few_columns(const Plan& plan, const Tensor& out, const Source& in) {
  dispatch_size(in.dtype, [&]<class T>() {
    constexpr std::int64_t size = sizeof(T);
    constexpr std::array copies{copy_short_rows<size, 2>, copy_short_rows<size, 3>,
                                copy_short_rows<size, 4>};
    copies[plan.shape.back() - 2](plan, out, in, plan.strides[0].back() * size,
                                  plan.strides[1].back() * size);
  });
}

}  // namespace

void walk(const Tensor& out, const Source& in, RunKernel kernel) {
  walk_by(make_plan(out, in.strides), out, in, kernel);
}

void walk_copying(const Tensor& out, const Tensor& in, RunKernel kernel) {
  if (out.is_contiguous() && in.is_contiguous()) return walk(out, in, kernel);
  const Source source{in.raw_data(), in.dtype(), in.strides()};
  const Plan plan = make_plan(out, in.strides());
  const std::int64_t bytes = plan.shape.back() * size_of(in.dtype());
  const bool has_dense_rows = plan.strides[0].back() == 1 && plan.strides[1].back() == 1 &&
                              plan.tile_columns == plan.shape.back();
  if (has_dense_rows && bytes <= 16 && plan.tile_rows >= 32 &&
      pitch_of(plan.strides[0], in.dtype()) == bytes &&
      pitch_of(plan.strides[1], in.dtype()) == -bytes) {
    return for_each_tile(plan, out, source, [=](Tile tile) {
      reverse_pixels(tile.out, tile.in - (tile.rows - 1) * bytes, tile.rows, bytes);
    });
  }
  if (has_dense_rows && bytes >= 2 && bytes <= 128) {
    if (bytes < 4) return copy_in_pieces<2>(plan, out, source);
    if (bytes < 8) return copy_in_pieces<4>(plan, out, source);
    if (bytes < 16) return copy_in_pieces<8>(plan, out, source);
    return copy_in_pieces<16>(plan, out, source);
  }
  if (plan.shape.back() >= 2 && plan.shape.back() <= 4) return copy_few_columns(plan, out, source);
  walk_by(plan, out, source, kernel, strided_copies(size_of(in.dtype())));
}

void walk(const Tensor& out, const Tensor& in, RunKernel kernel) {
  if (!out.is_contiguous() || !in.is_contiguous()) {
    return walk(out, Source{in.raw_data(), in.dtype(), in.strides()}, kernel);
  }
  std::byte* const to = elements_of(out);
  const std::byte* const from = elements_of(in);
  parallel_for(out.numel(), 1, [&](std::int64_t begin, std::int64_t end) {
    kernel(to + begin * size_of(out.dtype()), 1, from + begin * size_of(in.dtype()), 1,
           end - begin);
  });
}

}  // namespace spool::detail::cpu
