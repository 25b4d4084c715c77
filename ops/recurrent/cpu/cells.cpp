#include <spool/core/cpu/simd.h>

#include <cstdint>

#include <spool/ops/recurrent/cpu/cells.h>

#define HWY_TARGET_INCLUDE "spool/ops/recurrent/cpu/cells.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/cpu/simd_vector-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using cpu::CellBlock;
using std::int64_t;

#include <spool/ops/recurrent/detail/cells-inl.h>

// Dependent exponentials would be bound by latency, so the forward steps make several passes over a
// row, with independent work in each.

/// gates = sigmoid(gates + products)
template <class T>
HWY_NOINLINE void activate_gates(T* gates, const T* products, int64_t begin, int64_t end) {
  const hn::ScalableTag<T> d;
  for_each_portion(d, begin, end, [&](auto at) HWY_ATTR {
    at.store(simd::sigmoid(d, at.load(gates) + at.load(products)), gates);
  });
}

template <class T>
HWY_FLATTEN void lstm_forward(ForwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const int64_t next = block.step.next_row(sequence) * h;
    T* const gates = a.gates + row * a.width;
    const T* const products = a.products + sequence * a.width;
    for (const int64_t gate : {0, 1, 3}) {
      activate_gates(gates + gate * h, products + gate * h, block.first_unit, block.end_unit);
    }
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto candidate = simd::tanh(d, at.load(gates + 2 * h) + at.load(products + 2 * h));
      at.store(candidate, gates + 2 * h);
      const auto cell = lstm_cell<Vector<Full<T>>>(at.load(gates), at.load(gates + h), candidate,
                                                   at.load(a.memory + row * h));
      at.store(cell.raw, a.memory + next);
    });
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto hidden =
          lstm_hidden<Vector<Full<T>>>(at.load(gates + 3 * h), at.load(a.memory + next)).raw;
      at.store(hidden, a.hidden + next);
      at.store(hidden, a.output + row * h);
    });
  }
}

template <class T>
HWY_FLATTEN void gru_forward(ForwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const int64_t next = block.step.next_row(sequence) * h;
    T* const gates = a.gates + row * a.width;
    const T* const products = a.products + sequence * a.width;
    for (const int64_t gate : {0, 1}) {
      activate_gates(gates + gate * h, products + gate * h, block.first_unit, block.end_unit);
    }
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto hidden_term = at.load(products + 2 * h);
      const auto candidate =
          gru_candidate<Vector<Full<T>>>(at.load(gates + 2 * h), at.load(gates), hidden_term).raw;
      const auto hidden =
          gru_hidden<Vector<Full<T>>>(at.load(gates + h), candidate, at.load(a.hidden + row * h))
              .raw;
      at.store(hidden_term, a.memory + row * h);
      at.store(candidate, gates + 2 * h);
      at.store(hidden, a.hidden + next);
      at.store(hidden, a.output + row * h);
    });
  }
}

template <class T>
HWY_FLATTEN void lstm_backward(BackwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const T* const gates = a.gates + row * a.width;
    const T* const next_cell = a.memory + block.step.next_row(sequence) * h;
    T* const grads = a.from_input + row * a.pitch;
    T* const hidden_grad = a.hidden_grad + sequence * h;
    T* const cell_grad = a.cell_grad + sequence * h;
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto found = lstm_gradients<Vector<Full<T>>>(
          at.load(gates), at.load(gates + h), at.load(gates + 2 * h), at.load(gates + 3 * h),
          at.load(a.memory + row * h), at.load(next_cell),
          at.load(hidden_grad) + at.load(a.output_grad + row * h), at.load(cell_grad));
      for (int gate = 0; gate < 4; ++gate) at.store(found.gates[gate].raw, grads + gate * h);
      at.store(found.cell.raw, cell_grad);
      at.store(hn::Zero(d), hidden_grad);
    });
  }
}

template <class T>
HWY_FLATTEN void gru_backward(BackwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const T* const gates = a.gates + row * a.width;
    T* const from_input = a.from_input + row * a.pitch;
    T* const from_hidden = a.from_hidden + row * a.pitch;
    T* const hidden_grad = a.hidden_grad + sequence * h;
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto found = gru_gradients<Vector<Full<T>>>(
          at.load(gates), at.load(gates + h), at.load(gates + 2 * h), at.load(a.memory + row * h),
          at.load(a.hidden + row * h), at.load(hidden_grad) + at.load(a.output_grad + row * h));
      for (int gate = 0; gate < 3; ++gate) {
        at.store(found.input_term[gate].raw, from_input + gate * h);
        at.store(found.hidden_term[gate].raw, from_hidden + gate * h);
      }
      at.store(found.hidden.raw, hidden_grad);
    });
  }
}

template <class T>
cpu::CellLoops<T> loops_of(Cell cell) {
  if (cell == Cell::lstm) return {lstm_forward<T>, lstm_backward<T>};
  return {gru_forward<T>, gru_backward<T>};
}
cpu::AllCellLoops all_loops(Cell cell) { return {loops_of<float>(cell), loops_of<double>(cell)}; }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(all_loops);

cpu::AllCellLoops cpu::cell_loops(Cell cell) { return HWY_DYNAMIC_DISPATCH(all_loops)(cell); }

}  // namespace spool::detail
#endif
