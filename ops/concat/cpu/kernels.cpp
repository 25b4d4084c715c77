#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/deferred.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/small_vector.h>
#include <spool/ops/concat/detail/kernels.h>

#define HWY_TARGET_INCLUDE "spool/ops/concat/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

constexpr int64_t cache_line = 64;

/// An input that fills the columns [start, stop) of every row. All is counted in bytes.
struct Piece {
  const std::byte* data;
  int64_t pitch;
  int64_t start;
  int64_t stop;
};

struct RowCopy {
  std::byte* to;
  int64_t to_pitch;
  const std::byte* from;
  int64_t from_pitch;
  int64_t rows;
  int64_t bytes;
};

template <int64_t word>
HWY_INLINE void copy_word(std::byte* to, const std::byte* from) {
  if constexpr (word == cache_line && SPOOL_HAS_VECTORS) {
    constexpr int64_t lead = 4 << 10;
    __builtin_prefetch(to + lead, 0, 2);
    __builtin_prefetch(from + lead, 0, 2);
    const hn::ScalableTag<std::uint8_t> d;
    for (std::size_t i = 0; i < word; i += hn::Lanes(d)) {
      hn::StoreU(hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(from + i)), d,
                 reinterpret_cast<std::uint8_t*>(to + i));
    }
  } else {
    std::memcpy(to, from, word);
  }
}

/// For rows of at least one word. The last word of a row may overlap the one before it.
template <int64_t word>
HWY_INLINE void copy_by_words(RowCopy job) {
  const int64_t last = job.bytes - word;
  if (last == 0) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < job.rows; ++row) {
      copy_word<word>(job.to + row * job.to_pitch, job.from + row * job.from_pitch);
    }
    return;
  }
  for (; job.rows > 0; --job.rows, job.to += job.to_pitch, job.from += job.from_pitch) {
    for (int64_t i = 0; i < last; i += word) copy_word<word>(job.to + i, job.from + i);
    copy_word<word>(job.to + last, job.from + last);
  }
}

/// A call to memcpy costs more than a short row does.
HWY_INLINE void copy_rows(RowCopy job) {
  if (job.bytes < 2) return copy_by_words<1>(job);
  if (job.bytes < 4) return copy_by_words<2>(job);
  if (job.bytes < 8) return copy_by_words<4>(job);
  if (job.bytes < 16) return copy_by_words<8>(job);
  if (job.bytes < cache_line) return copy_by_words<16>(job);
  if (job.bytes <= 2048) return copy_by_words<cache_line>(job);
  for (; job.rows > 0; --job.rows, job.to += job.to_pitch, job.from += job.from_pitch) {
    std::memcpy(job.to, job.from, job.bytes);
  }
}

/// Non-temporal stores, for an output larger than the caches. Each row ends in a fence, which only
/// a long row amortises.
void stream_rows(RowCopy job) {
  if (job.bytes < 16 << 10) return copy_rows(job);
  for (; job.rows > 0; --job.rows, job.to += job.to_pitch, job.from += job.from_pitch) {
    cpu::stream_copy(job.to, job.from, job.bytes);
  }
}

struct Range {
  int64_t begin;
  int64_t end;
};

/// Writes one rectangle of the output, in bands of rows. Bands are thin, so that the writes look
/// sequential to the prefetcher, unless there are more pieces than it could follow.
template <void (*CopyRows)(RowCopy)>
void fill_rectangle(std::byte* out, int64_t pitch, std::span<const Piece> pieces, Range rows,
                    Range columns) {
  constexpr int64_t band_bytes = 1024;
  constexpr std::size_t most_streams = 16;
  const int64_t band = std::max<int64_t>(band_bytes / pitch, pieces.size() > most_streams ? 8 : 1);
  const auto first = std::partition_point(pieces.begin(), pieces.end(), [&](const Piece& piece) {
    return piece.stop <= columns.begin;
  });
  for (int64_t row = rows.begin; row < rows.end; row += band) {
    for (auto piece = first; piece != pieces.end() && piece->start < columns.end; ++piece) {
      const int64_t start = std::max(piece->start, columns.begin);
      CopyRows({.to = out + row * pitch + start,
                .to_pitch = pitch,
                .from = piece->data + row * piece->pitch + (start - piece->start),
                .from_pitch = piece->pitch,
                .rows = std::min(band, rows.end - row),
                .bytes = std::min(piece->stop, columns.end) - start});
    }
  }
}

struct Kernels final : ConcatKernels {
  void concat(const Tensor& out, TensorList inputs, int64_t axis) const override {
    const int64_t element = size_of(out.dtype());
    const int64_t rows = split_at(out.shape(), axis).outer;
    SmallVector<Piece, 8> table;
    table.reserve(inputs.size());
    int64_t columns = 0;
    for (const Tensor& x : inputs) {
      if (x.numel() == 0) continue;
      const int64_t start = std::exchange(columns, columns + x.numel() / rows);
      if (const auto pitch = row_pitch(x, axis)) {
        table.emplace_back(elements_of(x), *pitch * element, start * element, columns * element);
      } else {
        copy(place_of(x, out, axis, start), x);
      }
    }
    if (table.empty()) return;

    const std::span<const Piece> pieces(table.begin(), table.size());
    std::byte* to = body_of(out).data;
    const int64_t pitch = columns * element;
    constexpr int64_t largest_cached = 32 << 20;
    const auto fill =
        rows * pitch > largest_cached ? fill_rectangle<stream_rows> : fill_rectangle<copy_rows>;
    constexpr int64_t bytes_per_operation = 4;
    constexpr int64_t enough_rows_to_share = 256;
    if (rows >= enough_rows_to_share) {
      parallel_for(rows, ceil_div(pitch, bytes_per_operation), [&](int64_t begin, int64_t end) {
        fill(to, pitch, pieces, {begin, end}, {0, pitch});
      });
    } else {
      parallel_for(ceil_div(pitch, cache_line), rows * cache_line / bytes_per_operation,
                   [&](int64_t begin, int64_t end) {
                     fill(to, pitch, pieces, {0, rows}, {begin * cache_line, end * cache_line});
                   });
    }
  }
};

const ConcatKernels& concat_kernels() { return immortal<Kernels>(); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(concat_kernels)
#endif
