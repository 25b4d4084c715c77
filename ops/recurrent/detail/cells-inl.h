// The arithmetic of the LSTM and GRU cells, for any V that acts as a number: a scalar on a GPU, a
// vector of lanes on the CPU, or a Tensor. The gates come in PyTorch's order, already activated.
//
// This is the body of a namespace. Vector code is compiled once for each instruction set, and must
// include it within each; other code includes cells.h.

template <class V>
SPOOL_HOST_DEVICE V lstm_cell(const V& input, const V& forget, const V& candidate,
                              const V& before) {
  return forget * before + input * candidate;
}

template <class V>
SPOOL_HOST_DEVICE V lstm_hidden(const V& output, const V& cell) {
  return output * tanh(cell);
}

/// The two terms are the products of the input and of the hidden state with their weights.
template <class V>
SPOOL_HOST_DEVICE V gru_candidate(const V& input_term, const V& reset, const V& hidden_term) {
  return tanh(input_term + reset * hidden_term);
}

template <class V>
SPOOL_HOST_DEVICE V gru_hidden(const V& update, const V& candidate, const V& before) {
  return candidate + update * (before - candidate);
}

/// The gradients of the gates before their activations, and of the cell before the step.
template <class V>
struct LstmGradients {
  V gates[4];
  V cell;
};

/// `before` and `after` are the cell. `dh` and `dcell` are the gradients of the step's results.
template <class V>
SPOOL_HOST_DEVICE LstmGradients<V> lstm_gradients(V input, V forget, V candidate, V output,
                                                  V before, V after, V dh, V dcell) {
  const V tanh_cell = tanh(after);
  const V dc = dcell + dh * output * (1 - tanh_cell * tanh_cell);
  return {{dc * candidate * input * (1 - input), dc * before * forget * (1 - forget),
           dc * input * (1 - candidate * candidate), dh * tanh_cell * output * (1 - output)},
          dc * forget};
}

/// The gradients of each gate's input and hidden terms, and of the hidden state before the step,
/// without the part that passes through the weight.
template <class V>
struct GruGradients {
  V input_term[3];
  V hidden_term[3];
  V hidden;
};

template <class V>
SPOOL_HOST_DEVICE GruGradients<V> gru_gradients(V reset, V update, V candidate, V hidden_term,
                                                V before, V dh) {
  const V dn = dh * (1 - update) * (1 - candidate * candidate);
  const V dr = dn * hidden_term * reset * (1 - reset);
  const V dz = dh * (before - candidate) * update * (1 - update);
  return {{dr, dz, dn}, {dr, dz, dn * reset}, dh * update};
}
