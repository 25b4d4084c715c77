// The vector loops of the sparse kernels. Each runs on the calling thread.
#pragma once

#include <cstdint>
#include <tuple>

namespace spool::detail::cpu {
namespace sparse {

/// Rows of `width` elements, `stride` apart.
template <class T>
struct DenseRows {
  const T* data;
  std::int64_t stride;
  std::int64_t width;
};

/// Some consecutive rows of one sparse matrix, cut off at entry `end`.
template <class T>
struct SparseRows {
  std::int64_t count;
  const std::int64_t* offsets;
  std::int64_t end;
  const std::int32_t* indices;
  const std::int64_t* order;  ///< As in Segments.
  const T* values;
};

/// Some consecutive entries of one sparse matrix, whose first row is numbered `top` in `rows`.
struct Entries {
  std::int64_t count;
  const std::int64_t* rows;
  std::int64_t top;
  const std::int32_t* columns;
};

template <class T>
struct Loops {
  /// Over `rows` rows, whose offsets point into the arrays.
  void (*softmax)(bool is_log, T* y, const T* x, const std::int64_t* offsets, std::int64_t rows);
  void (*softmax_backward)(bool is_log, T* dx, const T* dy, const T* y, const std::int64_t* offsets,
                           std::int64_t rows);
  /// `out` is contiguous.
  void (*spmm)(T* out, SparseRows<T> rows, DenseRows<T> dense);
  void (*sddmm)(T* out, Entries entries, DenseRows<T> a, DenseRows<T> b);
};

using AllLoops = std::tuple<Loops<float>, Loops<double>>;

}  // namespace sparse

/// The loops for the best instruction set that this processor has.
sparse::AllLoops sparse_loops();

}  // namespace spool::detail::cpu
