#include <spool/ops/recurrent/detail/packed.h>

#include <algorithm>
#include <array>
#include <vector>

#include <spool/autograd/backward.h>
#include <spool/autograd/record.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/create/create.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool::detail {
namespace {

using std::int64_t;
using Tensors = std::vector<Tensor>;

/// The node's inputs, which it saves in this order, followed by the trace.
struct Slot {
  enum : std::uint8_t { x, weight_ih, weight_hh, bias_ih, bias_hh, hidden, cell, input_count };
  enum : std::uint8_t { gates = input_count, hidden_states, memory };
};
using Inputs = std::array<Tensor, Slot::input_count>;

const RecurrentKernels& kernels_for(const Tensor& x) { return backend(x.device()).recurrent; }

/// A state, with `initial` where each sequence starts or, if it has no steps, ends.
Tensor start_state(const Recurrence& layer, const Tensor& initial) {
  const int64_t running = layer.count(0);
  const int64_t idle = initial.size(0) - running;
  Tensor state = allocate({layer.rows() + initial.size(0), layer.units}, initial);
  copy(narrow_view(state, 0, 0, running), narrow_view(initial, 0, 0, running));
  copy(narrow_view(state, 0, layer.rows() + running, idle), narrow_view(initial, 0, running, idle));
  return state;
}

Tensor final_rows(const Recurrence& layer, const Tensor& state) {
  return copy_of(narrow_view(state, 0, layer.rows(), state.size(0) - layer.rows()));
}

/// The output, the last hidden state and, for an LSTM, the last cell.
Tensors fused_forward(const Recurrence& layer, const Inputs& in, RecurrentTrace& trace) {
  const NoGrad unrecorded;
  const bool has_cell = layer.cell == Cell::lstm;
  const Tensor output = allocate({layer.rows(), layer.units}, in[Slot::x]);
  trace = {linear(in[Slot::x], in[Slot::weight_ih], in[Slot::bias_ih]),
           start_state(layer, in[Slot::hidden]),
           has_cell ? start_state(layer, in[Slot::cell]) : allocate(output.shape(), output)};
  if (output.numel() > 0) {
    const Tensor& bias = in[Slot::bias_hh];
    kernels_for(output).forward(
        layer, packed(in[Slot::weight_hh]),
        bias.defined() ? packed(bias) : zeros({trace.gates.size(1)}, like(output, {})), trace,
        output);
  }
  Tensors results = {output, final_rows(layer, trace.hidden)};
  if (has_cell) results.push_back(final_rows(layer, trace.memory));
  return results;
}

/// Room for a matrix that is read down its columns. Rows whose distance is a large power of two
/// would share a few cache sets, and halve the speed of a product on the CPU.
Tensor staggered_like(const Tensor& matrix) {
  const int64_t width = matrix.size(1);
  const int64_t gap = matrix.device().is_cpu() && width % 64 == 0 ? 16 : 0;
  return narrow_view(allocate({matrix.size(0), width + gap}, matrix), 1, 0, width);
}

void fused_backward(const Recurrence& layer, Backward& tape) {
  const bool has_cell = layer.cell == Cell::lstm;
  const RecurrentTrace trace{tape.saved(Slot::gates), tape.saved(Slot::hidden_states),
                             tape.saved(Slot::memory)};
  const Tensor from_input = staggered_like(trace.gates);
  const Tensor from_hidden = has_cell ? from_input : staggered_like(trace.gates);
  const RecurrentGradients gradients{packed(tape.grad(0)), copy_of(tape.grad(1)),
                                     has_cell ? copy_of(tape.grad(2)) : Tensor(), from_input,
                                     from_hidden};
  if (from_input.numel() > 0) {
    kernels_for(from_input).backward(layer, packed(tape.saved(Slot::weight_hh)), trace, gradients);
  }
  tape.set(Slot::hidden, gradients.hidden);
  tape.set(Slot::cell, gradients.cell);

  // The rest does not depend on the order of the steps, and so is a few large products.
  if (tape.needs(Slot::x)) tape.set(Slot::x, matmul(from_input, tape.saved(Slot::weight_ih)));
  if (tape.needs(Slot::weight_ih)) {
    tape.set(Slot::weight_ih, matmul(from_input, tape.saved(Slot::x), {.a = Transform::transpose}));
  }
  if (tape.needs(Slot::weight_hh)) {
    const Tensor before = narrow_view(trace.hidden, 0, 0, layer.rows());
    tape.set(Slot::weight_hh, matmul(from_hidden, before, {.a = Transform::transpose}));
  }
  const Tensor total = tape.needs(Slot::bias_ih) ? sum(from_input, {.axes = 0}) : Tensor();
  tape.set(Slot::bias_ih, total);
  if (tape.needs(Slot::bias_hh)) {
    tape.set(Slot::bias_hh, has_cell && total.defined() ? total : sum(from_hidden, {.axes = 0}));
  }
}

/// One step from recorded ops. `state` is the hidden state and, for an LSTM, the cell.
Tensors recorded_step(const Recurrence& layer, const Tensor& from_input, const Tensor& from_hidden,
                      const Tensors& state) {
  const Shape sizes = Shape::filled(gate_count(layer.cell), layer.units);
  if (layer.cell == Cell::lstm) {
    const Tensors gates = split(from_input + from_hidden, sizes, 1);
    const Tensor cell = sigmoid(gates[1]) * state[1] + sigmoid(gates[0]) * tanh(gates[2]);
    return {sigmoid(gates[3]) * tanh(cell), cell};
  }
  const Tensors given = split(from_input, sizes, 1);
  const Tensors recalled = split(from_hidden, sizes, 1);
  const Tensor candidate = tanh(given[2] + sigmoid(given[0] + recalled[0]) * recalled[2]);
  return {candidate + sigmoid(given[1] + recalled[1]) * (state[0] - candidate)};
}

/// What fused_forward gives, from recorded ops.
Tensors recorded_forward(const Recurrence& layer, const Inputs& in) {
  std::vector<int64_t> counts(layer.steps() + 1);
  for (int64_t t = 0; t < layer.steps(); ++t) counts[t] = layer.count(t);
  const Tensors from_input =
      split(linear(in[Slot::x], in[Slot::weight_ih], in[Slot::bias_ih]), counts);
  Tensors state = {in[Slot::hidden]};
  if (layer.cell == Cell::lstm) state.push_back(in[Slot::cell]);
  // For each result, its pieces. The last step has no rows, and so ends every sequence.
  std::vector<Tensors> pieces(1 + state.size());
  for (int64_t t = 0; t <= layer.steps(); ++t) {
    for (std::size_t i = 0; i < state.size(); ++i) {
      if (state[i].size(0) == counts[t] && t < layer.steps()) continue;
      pieces[1 + i].insert(pieces[1 + i].begin(), slice(state[i], 0, counts[t]));
      state[i] = slice(state[i], 0, 0, counts[t]);
    }
    const Tensor from_hidden = linear(state[0], in[Slot::weight_hh], in[Slot::bias_hh]);
    state = recorded_step(layer, from_input[t], from_hidden, state);
    pieces[0].push_back(state[0]);
  }
  Tensors results;
  for (const Tensors& parts : pieces) results.push_back(concat(parts));
  return results;
}

/// Runs the layer again on the tape, for gradients that can be differentiated in turn.
void recorded_backward(const Recurrence& layer, Backward& tape) {
  Inputs in;
  Tensors wanted;
  for (std::size_t i = 0; i < in.size(); ++i) {
    in[i] = tape.saved(i);
    if (!tape.needs(i)) continue;
    // A node of its own keeps out the paths by which one input depends on another.
    in[i] = reshape(in[i], in[i].shape());
    wanted.push_back(in[i]);
  }
  const Tensors results = recorded_forward(layer, in);
  Tensors outputs;
  Tensors seeds;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!tape.has_grad(i) || !results[i].requires_grad()) continue;
    outputs.push_back(results[i]);
    seeds.push_back(tape.grad(i));
  }
  const Tensors found = grad(outputs, seeds, wanted, {.create_graph = true, .allow_unused = true});
  for (std::size_t i = 0, next = 0; i < in.size(); ++i) {
    if (tape.needs(i)) tape.set(i, found[next++]);
  }
}

}  // namespace

LstmResult run_packed(const char* op, const Recurrence& layer, const PackedInputs& inputs) {
  const auto& [weight_ih, weight_hh, bias_ih, bias_hh] = inputs.weights;
  const Inputs in = {inputs.x, weight_ih, weight_hh, bias_ih, bias_hh, inputs.hidden, inputs.cell};
  RecurrentTrace trace;
  const Tensors results = fused_forward(layer, in, trace);
  if (is_recorded(TensorList(in))) {
    Node& node = record_many(op, in, results, [layer](Backward& tape) {
      (grad_enabled() ? recorded_backward : fused_backward)(layer, tape);
    });
    for (const Tensor& input : in) node.save(input);
    node.save(trace.gates, trace.hidden, trace.memory);
  }
  return {results[0], results[1], layer.cell == Cell::lstm ? results[2] : Tensor()};
}

}  // namespace spool::detail
