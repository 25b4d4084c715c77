// The vectorised arithmetic of one step, between its matrix products.
#pragma once

#include <cstdint>
#include <tuple>

#include <spool/ops/recurrent/detail/arrays.h>

namespace spool::detail::cpu {

/// Some units of some of the sequences that take a step.
struct CellBlock {
  PackedStep step;
  std::int64_t first_sequence;
  std::int64_t end_sequence;
  std::int64_t first_unit;
  std::int64_t end_unit;
};

template <class T>
struct CellLoops {
  /// The products already hold the bias.
  void (*forward)(ForwardArrays<T> arrays, CellBlock block);
  void (*backward)(BackwardArrays<T> arrays, CellBlock block);
};

using AllCellLoops = std::tuple<CellLoops<float>, CellLoops<double>>;

/// The loops for the best instruction set that this processor has.
AllCellLoops cell_loops(Cell cell);

}  // namespace spool::detail::cpu
