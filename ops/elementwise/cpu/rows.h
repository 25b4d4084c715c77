// The CPU's inner loops: one for each function and compute type, over contiguous elements.
#pragma once

#include <cstdint>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/row_kernel.h>
#include <spool/ops/elementwise/detail/kernels.h>

namespace spool::detail::cpu {

/// Threads meet at multiples of this many elements, so that no two write one cache line.
inline constexpr std::int64_t row_group = 64;

struct Row {
  RowKernel kernel = nullptr;
  int cost = 1;  ///< Of one element, as parallel_for counts it.
  /// Null, or the same function from and to a 16-bit dtype, for whole groups of elements.
  RowKernel on_halves = nullptr;
};

struct RowTable {
  Row& at(Function function, DType dtype) { return rows[function.index][static_cast<int>(dtype)]; }
  const Row& at(Function function, DType dtype) const {
    return rows[function.index][static_cast<int>(dtype)];
  }
  /// Reads `stored`, which is `dtype` or boolean, as compute_dtype(dtype).
  GatherKernel gather(DType stored, DType dtype) const {
    return (stored == dtype ? gather_own : gather_boolean)[static_cast<int>(dtype)];
  }

  Row rows[fn::AllFunctions::size][dtype_count];
  GatherKernel gather_own[dtype_count] = {};
  GatherKernel gather_boolean[dtype_count] = {};
  /// From each of the 16-bit floats to float32, and back. Null for the other dtypes.
  RowKernel widen[dtype_count] = {};
  RowKernel narrow[dtype_count] = {};
};

/// Fills the whole table with plain loops.
void add_portable_rows(RowTable& table);
/// Replaces some with vector code for this processor. An element's bits do not depend on its
/// position in the row.
void add_simd_rows(RowTable& table);
/// The part of that for the functions that are seldom an activation.
void add_rare_rows(RowTable& table);
/// And the part that gives gelu a faster form on the processors that have one.
void add_gelu_rows(RowTable& table);

/// The table for this processor.
const RowTable& row_table();

}  // namespace spool::detail::cpu
