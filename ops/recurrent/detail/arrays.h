// The tensors of kernels.h as pointers, for the loops of any device.
#pragma once

#include <cstdint>

#include <spool/ops/recurrent/detail/kernels.h>

namespace spool::detail {

template <class T>
struct ForwardArrays {
  /// `scratch` is [B, G * H], for the products of one step's hidden states with the weight.
  ForwardArrays(const Recurrence& layer, const Tensor& scratch, const Tensor& hidden_bias,
                const RecurrentTrace& trace, const Tensor& outputs)
      : units(layer.units),
        width(gate_count(layer.cell) * units),
        products(scratch.data<T>()),
        bias(hidden_bias.data<T>()),
        gates(trace.gates.data<T>()),
        hidden(trace.hidden.data<T>()),
        memory(trace.memory.data<T>()),
        output(outputs.data<T>()) {}

  std::int64_t units;
  std::int64_t width;  ///< G * H
  T* products;
  const T* bias;
  T* gates;
  T* hidden;
  T* memory;
  T* output;
};

template <class T>
struct BackwardArrays {
  BackwardArrays(const Recurrence& layer, const RecurrentTrace& trace,
                 const RecurrentGradients& gradients)
      : units(layer.units),
        width(gate_count(layer.cell) * units),
        pitch(gradients.from_input.strides()[0]),
        gates(trace.gates.data<T>()),
        hidden(trace.hidden.data<T>()),
        memory(trace.memory.data<T>()),
        output_grad(gradients.output.data<T>()),
        hidden_grad(gradients.hidden.data<T>()),
        cell_grad(layer.cell == Cell::lstm ? gradients.cell.data<T>() : nullptr),
        from_input(gradients.from_input.data<T>()),
        from_hidden(gradients.from_hidden.data<T>()) {}

  std::int64_t units;
  std::int64_t width;
  std::int64_t pitch;  ///< Of from_input and from_hidden.
  const T* gates;
  const T* hidden;
  const T* memory;
  const T* output_grad;
  /// A step leaves here the part of its gradient that does not pass through the weight.
  T* hidden_grad;
  T* cell_grad;
  T* from_input;
  T* from_hidden;
};

}  // namespace spool::detail
