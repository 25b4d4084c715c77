// The vectorised arithmetic of one step, between its matrix products.
#pragma once

#include <cstdint>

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

/// For float and double.
template <class T>
CellLoops<T> cell_loops(Cell cell);
template <>
CellLoops<float> cell_loops(Cell cell);
template <>
CellLoops<double> cell_loops(Cell cell);

}  // namespace spool::detail::cpu
