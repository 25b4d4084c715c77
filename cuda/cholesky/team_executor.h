#pragma once

#include <cstdint>

#include <spool/cuda/cholesky/team.h>
#include <spool/cuda/cholesky/tiles.h>
#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cuda {

/// The Executor of ops/cholesky/detail/block.h that is a team of thread blocks. It cuts each call
/// into tiles by the sizes alone, so the size of the team changes no bits.
template <class T>
struct TeamExecutor {
  Team& team;

  template <class F>
  __device__ void each(std::int64_t rows, std::int64_t columns, const F& f) const {
    constexpr int chunk = 8 * Team::threads;
    const std::int64_t count = rows * columns;
    team.share(parts(count, chunk), [&](std::int64_t part) {
      const std::int64_t first = part * chunk;
      const std::int64_t column = part == 0 ? 0 : first / rows;
      // Within a chunk, 32 bits are enough, and divide far faster.
      const auto height = static_cast<unsigned>(rows);
      const auto begin = static_cast<unsigned>(first - column * rows);
      const auto end = begin + static_cast<unsigned>(end_of_strip(first, chunk, count) - first);
      for (unsigned at = begin + threadIdx.x; at < end; at += Team::threads) {
        f(at % height, column + at / height);
      }
    });
  }

  template <class F>
  __device__ void each_lower(std::int64_t rows, std::int64_t columns, const F& f) const {
    each(rows, columns, [&](std::int64_t i, std::int64_t j) {
      if (i >= j) f(i, j);
    });
  }

  template <class F>
  __device__ void in_strips(std::int64_t count, std::int64_t cost, const F& f) const {
    if (count == 0) return;
    const std::int64_t wanted = 1 + cost / 8 / Team::threads;
    const std::int64_t strip = parts(count, wanted < team.size() ? wanted : team.size());
    team.share(parts(count, strip), [&](std::int64_t part) {
      Team alone;
      f(TeamExecutor{alone}, part * strip, end_of_strip(part * strip, strip, count));
    });
  }

  __device__ void subtract(const Product<T>& product) const {
    const Block<T> c = product.c;
    if (c.empty() || (product.depth() == 0 && product.from == From::result)) return;
    // A deep product with one tile would be the work of one block.
    const int fewest = product.depth() > 256 ? tiles::size * tiles::size : Team::threads;
    if (c.rows < 8 || c.columns < 4 || c.rows * c.columns <= fewest) {
      const int lanes = product.depth() > 2 * tiles::size ? warp_size : 1;
      const int per_part = Team::threads / lanes;
      return team.share(parts(c.rows * c.columns, per_part), [&](std::int64_t part) {
        tiles::subtract_by_dots(product, part * per_part, lanes);
      });
    }
    const std::int64_t down = parts(c.rows, tiles::tall);
    team.share(down * parts(c.columns, tiles::size), [&](std::int64_t part) {
      const Product<T> tile = product.tile(part % down * tiles::tall, part / down * tiles::size,
                                           tiles::tall, tiles::size);
      if (tile.wants_any()) tiles::subtract(tile);
    });
  }

  __device__ void potrf(Block<T> a) const {
    for (std::int64_t begin = 0; begin < a.columns; begin += tiles::size) {
      const std::int64_t end = end_of_strip(begin, tiles::size, a.columns);
      const Block<T> strip = a.panel(begin, end);
      const Block<T> rest = a.panel(end, a.columns);
      team.share(1, [&](std::int64_t /*part*/) { tiles::potrf(strip.top()); });
      trsm_narrow(strip.bottom(), strip.top(), true);
      subtract({rest, strip.bottom(), adjoint_of(strip.bottom().row_range(0, rest.columns)),
                Part::lower});
    }
    if (a.columns <= tiles::size) return;
    each(a.columns, a.columns, [&](std::int64_t i, std::int64_t j) {
      if (i < j) a(i, j) = T(0);
    });
  }

  /// Each strip, once it is known, is taken from all the columns that are not.
  __device__ void trsm(Block<T> b, Block<T> l, bool adjoint) const {
    if (b.empty()) return;
    const std::int64_t width = l.columns;
    if (!adjoint) subtract({b.column_range(0, width), b.column_range(width, l.rows), l.bottom()});
    const std::int64_t strips = parts(width, tiles::size);
    for (std::int64_t step = 0; step < strips; ++step) {
      const std::int64_t begin = (adjoint ? step : strips - 1 - step) * tiles::size;
      const std::int64_t end = end_of_strip(begin, tiles::size, width);
      const Block<T> known = b.column_range(begin, end);
      trsm_narrow(known, l.square(begin, end), adjoint);
      if (adjoint) {
        subtract({b.column_range(end, l.rows), known, adjoint_of(l.panel(begin, end).bottom())});
      } else {
        subtract({b.column_range(0, begin), known, l.row_range(begin, end).column_range(0, begin)});
      }
    }
  }

 private:
  __device__ static std::int64_t parts(std::int64_t count, std::int64_t size) {
    return (count + size - 1) / size;
  }

  __device__ void trsm_narrow(Block<T> b, Block<T> l, bool adjoint) const {
    team.share(parts(b.rows, Team::threads), [&](std::int64_t part) {
      const std::int64_t begin = part * Team::threads;
      tiles::trsm(b.row_range(begin, end_of_strip(begin, Team::threads, b.rows)), l, adjoint);
    });
  }
};

}  // namespace spool::detail::cuda
