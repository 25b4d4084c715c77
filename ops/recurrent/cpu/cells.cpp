#include <spool/core/cpu/simd.h>

#include <cstdint>

#include <spool/ops/recurrent/cpu/cells.h>

#define HWY_TARGET_INCLUDE "spool/ops/recurrent/cpu/cells.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_math-inl.h>
#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using cpu::CellBlock;
using simd::for_each_portion;
using std::int64_t;

// A long chain of exponentials would leave the processor waiting on each in turn, so the forward
// steps go over a row several times, with independent work in each pass.

/// gates = sigmoid(gates + products)
template <class T>
HWY_NOINLINE void open_gates(T* gates, const T* products, int64_t begin, int64_t end) {
  const hn::ScalableTag<T> d;
  for_each_portion(d, begin, end, [&](auto at) HWY_ATTR {
    at.store(simd::sigmoid(d, at.load(gates) + at.load(products)), gates);
  });
}

template <class T>
void lstm_forward(ForwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const int64_t next = block.step.next_row(sequence) * h;
    T* const gates = a.gates + row * a.width;
    const T* const products = a.products + sequence * a.width;
    for (const int64_t gate : {0, 1, 3}) {
      open_gates(gates + gate * h, products + gate * h, block.first_unit, block.end_unit);
    }
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto candidate = simd::tanh(d, at.load(gates + 2 * h) + at.load(products + 2 * h));
      at.store(candidate, gates + 2 * h);
      at.store(at.load(gates + h) * at.load(a.memory + row * h) + at.load(gates) * candidate,
               a.memory + next);
    });
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto hidden = at.load(gates + 3 * h) * simd::tanh(d, at.load(a.memory + next));
      at.store(hidden, a.hidden + next);
      at.store(hidden, a.output + row * h);
    });
  }
}

template <class T>
void gru_forward(ForwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const int64_t next = block.step.next_row(sequence) * h;
    T* const gates = a.gates + row * a.width;
    const T* const products = a.products + sequence * a.width;
    for (const int64_t gate : {0, 1}) {
      open_gates(gates + gate * h, products + gate * h, block.first_unit, block.end_unit);
    }
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto recalled = at.load(products + 2 * h);
      const auto candidate = simd::tanh(d, at.load(gates + 2 * h) + at.load(gates) * recalled);
      const auto hidden =
          candidate + at.load(gates + h) * (at.load(a.hidden + row * h) - candidate);
      at.store(recalled, a.memory + row * h);
      at.store(candidate, gates + 2 * h);
      at.store(hidden, a.hidden + next);
      at.store(hidden, a.output + row * h);
    });
  }
}

template <class T>
void lstm_backward(BackwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const auto one = hn::Set(d, 1);
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const T* const gates = a.gates + row * a.width;
    const T* const next_cell = a.memory + block.step.next_row(sequence) * h;
    T* const grads = a.from_input + row * a.pitch;
    T* const hidden_grad = a.hidden_grad + sequence * h;
    T* const cell_grad = a.cell_grad + sequence * h;
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto input = at.load(gates);
      const auto forget = at.load(gates + h);
      const auto candidate = at.load(gates + 2 * h);
      const auto output = at.load(gates + 3 * h);
      const auto shown = simd::tanh(d, at.load(next_cell));
      const auto dh = at.load(hidden_grad) + at.load(a.output_grad + row * h);
      const auto dc = at.load(cell_grad) + dh * output * (one - shown * shown);
      at.store(dc * candidate * input * (one - input), grads);
      at.store(dc * at.load(a.memory + row * h) * forget * (one - forget), grads + h);
      at.store(dc * input * (one - candidate * candidate), grads + 2 * h);
      at.store(dh * shown * output * (one - output), grads + 3 * h);
      at.store(dc * forget, cell_grad);
      at.store(hn::Zero(d), hidden_grad);
    });
  }
}

template <class T>
void gru_backward(BackwardArrays<T> a, CellBlock block) {
  const hn::ScalableTag<T> d;
  const auto one = hn::Set(d, 1);
  const int64_t h = a.units;
  for (int64_t sequence = block.first_sequence; sequence < block.end_sequence; ++sequence) {
    const int64_t row = block.step.first + sequence;
    const T* const gates = a.gates + row * a.width;
    T* const from_input = a.from_input + row * a.pitch;
    T* const from_hidden = a.from_hidden + row * a.pitch;
    T* const hidden_grad = a.hidden_grad + sequence * h;
    for_each_portion(d, block.first_unit, block.end_unit, [&](auto at) HWY_ATTR {
      const auto reset = at.load(gates);
      const auto update = at.load(gates + h);
      const auto candidate = at.load(gates + 2 * h);
      const auto dh = at.load(hidden_grad) + at.load(a.output_grad + row * h);
      const auto dn = dh * (one - update) * (one - candidate * candidate);
      const auto dr = dn * at.load(a.memory + row * h) * reset * (one - reset);
      const auto dz = dh * (at.load(a.hidden + row * h) - candidate) * update * (one - update);
      at.store(dr, from_input);
      at.store(dz, from_input + h);
      at.store(dn, from_input + 2 * h);
      at.store(dr, from_hidden);
      at.store(dz, from_hidden + h);
      at.store(dn * reset, from_hidden + 2 * h);
      at.store(dh * update, hidden_grad);
    });
  }
}

template <class T>
cpu::CellLoops<T> loops_of(Cell cell) {
  if (cell == Cell::lstm) return {lstm_forward<T>, lstm_backward<T>};
  return {gru_forward<T>, gru_backward<T>};
}
cpu::CellLoops<float> float_cells(Cell cell) { return loops_of<float>(cell); }
cpu::CellLoops<double> double_cells(Cell cell) { return loops_of<double>(cell); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(float_cells);
HWY_EXPORT(double_cells);

template <>
cpu::CellLoops<float> cpu::cell_loops(Cell cell) {
  return HWY_DYNAMIC_DISPATCH(float_cells)(cell);
}

template <>
cpu::CellLoops<double> cpu::cell_loops(Cell cell) {
  return HWY_DYNAMIC_DISPATCH(double_cells)(cell);
}

}  // namespace spool::detail
#endif
