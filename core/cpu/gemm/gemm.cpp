#include <spool/core/cpu/gemm/gemm.h>

#include <algorithm>
#include <concepts>
#include <functional>
#include <type_traits>

#include <spool/core/check.h>
#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/gemm/library_gemm.h>
#include <spool/core/cpu/gemm/methods.h>
#include <spool/core/cpu/jobs.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/cpu/processor.h>
#include <spool/core/layout.h>
#include <spool/core/numbers.h>
#include <spool/core/raw.h>
#include <spool/core/threads.h>

namespace spool::detail::cpu {
namespace {

/// A thin result would leave a tile's vectors part empty, or be too small to amortise transposing
/// b.
template <class T>
bool suits_dots(const Gemm<T>& g) {
  if (g.a.column_stride() != 1 || g.b.row_stride() != 1) return false;
  const std::int64_t thin_side = std::min(g.m, g.n);
  return thin_side <= 32 && g.k >= 32 * thin_side;
}

/// A tile would have too little to do between its loads of b, or between its stores. The bound on k
/// keeps the rounding error, as each sum is taken in order.
template <class T>
bool suits_rows(const Gemm<T>& g) {
  return g.b.column_stride() == 1 && g.n >= 64 && g.k <= (g.m == 1 ? 4096 : 2);
}

/// Whether the result is one column, that is contiguous, and so can be seen as one row.
template <class T>
bool is_vector(const Gemm<T>& g) {
  return g.n == 1 && g.out_pitch == 1 && (g.addend == nullptr || g.addend_pitch == 1);
}

/// For such a problem: b^T a^T, which has the same result.
template <class T>
Gemm<T> as_row(const Gemm<T>& g) {
  const auto turned = [](const GemmInput<T>& x) {
    const bool is_plain = x.transform == Transform::none;
    return GemmInput<T>{x.data, x.pitch, is_plain ? Transform::transpose : Transform::none};
  };
  return {1, g.m, g.k, turned(g.b), turned(g.a), g.out, g.m, g.addend, g.m};
}

/// For matrices, such as a batch of rotations, that would not fill a vector.
template <class T>
void plain_gemm(const Gemm<T> g) {
  for (std::int64_t row = 0; row < g.m; ++row) {
    for (std::int64_t column = 0; column < g.n; ++column) {
      const T* a = g.a.data + row * g.a.row_stride();
      const T* b = g.b.data + column * g.b.column_stride();
      T sum = 0;
      for (std::int64_t i = 0; i < g.k; ++i)
        sum += a[i * g.a.column_stride()] * b[i * g.b.row_stride()];
      if (g.addend != nullptr) sum += g.addend[row * g.addend_pitch + column];
      g.out[row * g.out_pitch + column] = sum;
    }
  }
}

/// The libraries pack their operands, and only a large product amortises that.
/// It must be larger still if b is transposed, and have more columns than a vector holds.
template <class T>
bool suits_tiles(const Gemm<T>& g) {
  const std::int64_t products = g.m * g.n * g.k;
  if (processor() == Processor::other) return products <= (std::int64_t{1} << 20);
  if (products <= (std::int64_t{1} << 22)) return true;
  if (g.a.transform != Transform::none) return false;
  return g.n <= 16 || (g.b.transform != Transform::none && std::min(g.m, g.n) <= 256);
}

/// With AVX-512 our tiles beat OpenBLAS, which has the doubles, on larger products too. They read a
/// in place, so the columns of a transposed one must be near each other.
template <class T>
bool tiles_beat_openblas(const Gemm<T>& g) {
  return std::same_as<T, double> && processor() != Processor::other &&
         tiled_gemms().instructions == InstructionSet::avx512 &&
         g.m * g.n * g.k <= (std::int64_t{1} << 27) && g.a.column_stride() <= 512;
}

/// Shares out the rows or the columns, whichever are more, in multiples of any tile's size.
template <class Problem>
void run_in_parts(const Problem& g, std::type_identity_t<void (*)(const Problem&)> method) {
  const bool by_rows = g.m >= g.n;
  const std::int64_t unit = by_rows ? 24 : 64;
  parallel_for(ceil_div(std::max(g.m, g.n), unit), gemm_cost(unit, std::min(g.m, g.n), g.k),
               [&](std::int64_t begin, std::int64_t end) {
                 const std::int64_t count = (end - begin) * unit;
                 method(by_rows ? g.rows(begin * unit, count) : g.columns(begin * unit, count));
               });
}

/// Among how many threads to split the sums. A small result with long sums, such as the gradient of
/// a narrow layer's weight, has too few tiles to share out.
template <class T>
std::int64_t split_k_parts(const Gemm<T>& g) {
  constexpr std::int64_t least_terms = 256;
  const std::int64_t side = std::max(g.m, g.n);
  if (side > 128 || g.k < 8 * side) return 1;
  return std::min(threads_for(gemm_cost(side, std::min(g.m, g.n), g.k)), g.k / least_terms);
}

/// Split-K: each thread sums some of the terms, and the parts are added in order.
template <class T>
void run_split_k(const Gemm<T>& g, std::int64_t parts) {
  const std::int64_t pitch = staggered_pitch(g.m * g.n, dtype_of<T>);
  const Tensor scratch = allocate({parts - 1, pitch}, dtype_of<T>, Device::cpu());
  T* const others = scratch.data<T>();
  for_each_part(parts, g.k, [&](std::int64_t part, std::int64_t begin, std::int64_t end) {
    Gemm<T> own = g.terms(begin, end - begin);
    if (part > 0) own = {g.m, g.n, own.k, own.a, own.b, others + (part - 1) * pitch, g.n};
    gemm(own);
  });
  parallel_for_each(g.m, (parts - 1) * g.n, [&](std::int64_t row) {
    T* const sums = g.out + row * g.out_pitch;
    for (std::int64_t part = 0; part < parts - 1; ++part) {
      std::transform(sums, sums + g.n, others + part * pitch + row * g.n, sums, std::plus());
    }
  });
}

/// Our blocked gemm beats the libraries if there are enough rows to amortise packing b, and the
/// sums are long enough to hide the writing of the result in strips. With AVX-512 it beats only
/// OpenBLAS.
template <class T>
bool suits_blocks(const Gemm<T>& g) {
  const bool is_large = g.m >= 48 && g.n >= 64 && g.k >= 256 && g.m * g.n >= 128 * 256;
  if (!is_large || g.a.transform != Transform::none || processor() == Processor::other)
    return false;
  const InstructionSet instructions = tiled_gemms().instructions;
  return instructions == InstructionSet::avx2 ||
         (instructions == InstructionSet::avx512 && std::same_as<T, double> && g.k >= 512);
}

/// Threads take pieces of the result as they come free. That changes no bits, since the order of a
/// sum depends only on k.
template <class T>
void run_in_blocks(const Gemm<T>& g) {
  constexpr std::int64_t block_size = (256 << 10) / sizeof(T);
  constexpr std::int64_t column_unit = 256 / sizeof(T);
  constexpr std::int64_t row_unit = 48;
  const std::int64_t depth = ceil_div(g.k, ceil_div(g.k, block_size / column_unit));
  // Each cut through the rows copies b once more, so the columns are cut first unless a is tall.
  const std::int64_t wanted = std::int64_t{4} * thread_count();
  const std::int64_t cheap_cuts = ceil_div(g.m, 1024);
  const std::int64_t units = ceil_div(g.n, column_unit) * cheap_cuts / wanted;
  const std::int64_t width =
      column_unit * std::clamp<std::int64_t>(units, 1, block_size / column_unit / depth);
  const std::int64_t across = ceil_div(g.n, width);
  const std::int64_t cuts =
      std::clamp(g.m / 256, ceil_div(thread_count(), across), ceil_div(wanted, across));
  const std::int64_t height = ceil_div(g.m, cuts * row_unit) * row_unit;
  const std::int64_t pieces = across * ceil_div(g.m, height);

  share_jobs(pieces, available_threads(), [&](JobQueue& queue, std::int64_t /*thread*/) {
    const Tensor scratch = allocate({depth, width}, dtype_of<T>, Device::cpu());
    while (const auto i = queue.take()) {
      const Gemm<T> piece =
          g.rows(*i / across * height, height).columns(*i % across * width, width);
      for (std::int64_t step = 0; step < g.k; step += depth) {
        std::get<BlockMethod<T>>(tiled_gemms().blocked)(piece.terms(step, depth),
                                                        scratch.data<T>());
      }
    }
  });
}

/// A few rows of b at a time stay in the cache for all the rows of a.
template <class Half>
void sum_half_rows(const HalfGemm<Half>& g) {
  constexpr std::int64_t depth = 64;
  const auto by_rows = std::get<ThinGemms<Half>>(thin_gemms()).by_rows;
  for (std::int64_t step = 0; step < g.k; step += depth) by_rows(g.terms(step, depth));
}

/// `room` has space for b.
template <class Half>
Gemm<float> with_wide_b(const HalfGemm<Half>& g, float* room) {
  const bool is_plain = g.b.transform == Transform::none;
  const std::int64_t length = is_plain ? g.n : g.k;
  parallel_for_each(is_plain ? g.k : g.n, length, [&](std::int64_t row) {
    convert_run(room + row * length, g.b.data + row * g.b.pitch, length);
  });
  return {g.m,   g.n,         g.k,      g.a,           {room, length, g.b.transform},
          g.out, g.out_pitch, g.addend, g.addend_pitch};
}

template <class Half>
void run_in_slabs(const HalfGemm<Half>& g) {
  // Each slab reads a again. If a has few rows, a slab should stay in the cache, and be long in the
  // direction in which b is stored.
  constexpr std::int64_t unit = 64;
  const std::int64_t short_side = std::clamp<std::int64_t>(ceil_div(4 * g.m, unit), 1, 16) * unit;
  const bool is_plain = g.b.transform == Transform::none;
  const std::int64_t widest = is_plain ? 1024 : short_side;
  const std::int64_t depth = ceil_div(g.k, ceil_div(g.k, is_plain ? short_side : 1024));
  const auto run = [&](const HalfGemm<Half>& part) {
    const Tensor room = allocate({std::min(widest, part.n), depth}, DType::float32, Device::cpu());
    const std::int64_t width = ceil_div(part.n, ceil_div(part.n, widest) * unit) * unit;
    for (std::int64_t column = 0; column < part.n; column += width) {
      for (std::int64_t step = 0; step < g.k; step += depth)
        gemm(with_wide_b(part.columns(column, width).terms(step, depth), room.data<float>()));
    }
  };
  if (g.n < unit * available_threads()) return run(g);
  parallel_for(ceil_div(g.n, unit), cost_of_products<float>(unit * g.m * g.k),
               [&](std::int64_t begin, std::int64_t end) {
                 run(g.columns(begin * unit, (end - begin) * unit));
               });
}

}  // namespace

template <class T>
void gemm(const Gemm<T>& problem) {
  if constexpr (std::floating_point<T>) {
    if (std::max({problem.m, problem.n, problem.k}) <= 4) return plain_gemm(problem);
    if (const std::int64_t parts = split_k_parts(problem); parts > 1)
      return run_split_k(problem, parts);
    const auto thin = [] { return std::get<ThinGemms<T>>(thin_gemms()); };
    if (suits_dots(problem)) return run_in_parts(problem, thin().by_dots);
    if (suits_rows(problem)) return run_in_parts(problem, thin().by_rows);
    if (is_vector(problem) && suits_rows(as_row(problem))) {
      return run_in_parts(as_row(problem), thin().by_rows);
    }
    if (suits_blocks(problem)) return run_in_blocks(problem);
    if (suits_tiles(problem) || !fits_library(problem))
      return run_in_parts(problem, tiled_gemm<T, GemmInput<T>>);
    if (tiles_beat_openblas(problem)) return for_each_tile(problem, tiled_gemm<T, GemmInput<T>>);
  } else if (!fits_library(problem)) {
    fail(
        "matmul: cannot multiply complex [{0}, {1}] by [{1}, {2}] on the CPU: sizes and strides "
        "must be below 2^31",
        problem.m, problem.k, problem.n);
  }
  library_gemm(problem);
}

template <HalfPrecision Half>
void gemm(const HalfGemm<Half>& problem) {
  const bool has_dots = problem.a.column_stride() == 1 && problem.b.row_stride() == 1;
  if (has_dots && problem.m <= 16 && problem.k >= 32 * problem.m)
    return run_in_parts(problem, std::get<ThinGemms<Half>>(thin_gemms()).by_dots);
  if (problem.b.column_stride() == 1 && problem.m <= 4 && problem.n >= 64)
    return run_in_parts(problem, sum_half_rows<Half>);
  run_in_slabs(problem);
}

template void gemm(const HalfGemm<Float16>&);
template void gemm(const HalfGemm<BFloat16>&);
template void gemm(const Gemm<float>&);
template void gemm(const Gemm<double>&);
template void gemm(const Gemm<Complex<float>>&);
template void gemm(const Gemm<Complex<double>>&);

}  // namespace spool::detail::cpu
