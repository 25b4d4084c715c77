#include <spool/ops/recurrent/recurrent.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include <spool/autograd/convert.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/ops/common/detail/lengths.h>
#include <spool/ops/create/create.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/recurrent/detail/packed.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;
using std::int64_t;

/// Takes [T, B, ...] tensors and [B, H] states to the kernels' packed rows, and back.
class Packing {
 public:
  /// `x` is [T, B, I].
  Packing(const char* op, const Tensor& x, const RecurrentOptions& options)
      : op_(op), steps_(x.size(0)), batch_(x.size(1)), reverse_(options.reverse) {
    if (options.lengths.defined()) {
      const std::vector<int64_t> lengths =
          read_lengths(op, "lengths", options.lengths, "the input", x, batch_, steps_);
      if (std::ranges::count(lengths, steps_) < batch_) {
        list_rows(lengths, x.device());
        return;
      }
    }
    for (int64_t t = 1; t <= steps_; ++t) starts_.push_back(t * batch_);
  }

  const std::vector<int64_t>& starts() const { return starts_; }

  Tensor pack(const Tensor& x) const {
    if (rows_.defined()) return gather_checked(op_, flatten(x, 0, 1), rows_);
    return flatten(reverse_ ? flip(x, 0) : x, 0, 1);
  }

  Tensor unpack(const Tensor& rows) const {
    const Shape shape{steps_, batch_, rows.size(1)};
    if (rows_.defined()) return reshape(spread_checked(op_, rows, rows_, steps_ * batch_), shape);
    return reverse_ ? flip(reshape(rows, shape), 0) : reshape(rows, shape);
  }

  Tensor pack_state(const Tensor& state) const { return reordered(state, longest_first_); }
  Tensor unpack_state(const Tensor& state) const { return reordered(state, places_); }

 private:
  void list_rows(const std::vector<int64_t>& lengths, Device device) {
    std::vector<int64_t> order(batch_);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int64_t b) { return lengths[b]; });
    std::vector<int64_t> rows;
    for (int64_t t = 0; t < lengths[order[0]]; ++t) {
      for (const int64_t b : order) {
        if (lengths[b] <= t) break;
        rows.push_back((reverse_ ? lengths[b] - 1 - t : t) * batch_ + b);
      }
      starts_.push_back(std::ssize(rows));
    }
    std::vector<int64_t> places(batch_);
    for (int64_t place = 0; place < batch_; ++place) places[order[place]] = place;
    rows_ = tensor(rows, {rows.size()}, {.device = device});
    longest_first_ = tensor(order, {batch_}, {.device = device});
    places_ = tensor(places, {batch_}, {.device = device});
  }

  Tensor reordered(const Tensor& state, const Tensor& order) const {
    return state.defined() && order.defined() ? gather_checked(op_, state, order) : state;
  }

  const char* op_;
  int64_t steps_;
  int64_t batch_;
  bool reverse_;
  std::vector<int64_t> starts_ = {0};
  /// These are unset if all the sequences are T long.
  Tensor rows_;
  Tensor longest_first_;
  Tensor places_;
};

/// Returns H.
int64_t check_arguments(const char* op, Cell cell, const Tensor& x, const RecurrentWeights& weights,
                        const RecurrentOptions& options) {
  check_floating(op, "the input", x);
  if (x.rank() != 3) {
    fail("{}: the input has shape {}, but must be [{}, features]", op, x.shape(),
         options.batch_first ? "batch, steps" : "steps, batch");
  }
  check_defined(op, "weight_ih", weights.weight_ih);
  check_defined(op, "weight_hh", weights.weight_hh);
  const Shape& square = weights.weight_hh.shape();
  if (square.rank() != 2 || square[0] != gate_count(cell) * square[1]) {
    fail("{}: weight_hh has shape {}, but must be [{} * units, units]", op, square,
         gate_count(cell));
  }
  if (cell == Cell::gru && options.cell.defined()) fail("{}: only an LSTM has a cell state", op);
  const auto check = [&](const char* name, const Tensor& given, const Shape& expected) {
    if (!given.defined()) return;
    check_same_type(op, name, given, "the input", x);
    if (given.shape() != expected) {
      fail("{}: {} has shape {}, but the input {} and {} units need {}", op, name, given.shape(),
           x.shape(), square[1], expected);
    }
  };
  check("weight_ih", weights.weight_ih, {square[0], x.size(2)});
  check("weight_hh", weights.weight_hh, square);
  check("bias_ih", weights.bias_ih, {square[0]});
  check("bias_hh", weights.bias_hh, {square[0]});
  const Shape state{x.size(options.batch_first ? 0 : 1), square[1]};
  check("the hidden state", options.hidden, state);
  check("the cell state", options.cell, state);
  return square[1];
}

Tensor converted(const Tensor& x, DType dtype) { return x.defined() ? astype(x, dtype) : x; }

LstmResult run(const char* op, Cell cell, const Tensor& input, const RecurrentWeights& weights,
               const RecurrentOptions& options) {
  const int64_t units = check_arguments(op, cell, input, weights, options);
  const auto swapped = [&](const Tensor& x) {
    return options.batch_first ? transpose(x, 0, 1) : x;
  };

  const auto layer = [&]() -> std::array<Tensor, 3> {
    const Tensor x = swapped(input);
    const Packing packing(op, x, options);
    const DType wide = compute_dtype(x.dtype());
    const auto initial = [&](const Tensor& given) {
      if (given.defined()) return packing.pack_state(astype(given, wide));
      return zeros({x.size(1), units}, {.dtype = wide, .device = x.device()});
    };
    const LstmResult result =
        run_packed(op, {cell, units, packing.starts()},
                   {.x = astype(packing.pack(x), wide),
                    .weights = {astype(weights.weight_ih, wide), astype(weights.weight_hh, wide),
                                converted(weights.bias_ih, wide), converted(weights.bias_hh, wide)},
                    .hidden = initial(options.hidden),
                    .cell = cell == Cell::lstm ? initial(options.cell) : Tensor()});

    return {swapped(packing.unpack(astype(result.output, x.dtype()))),
            packing.unpack_state(astype(result.hidden, x.dtype())),
            packing.unpack_state(converted(result.cell, x.dtype()))};
  };
  const auto results = compose(op,
                               {input, weights.weight_ih, weights.weight_hh, weights.bias_ih,
                                weights.bias_hh, options.hidden, options.cell},
                               layer);
  return {results[0], results[1], results[2]};
}

}  // namespace

LstmResult lstm(const Tensor& x, const RecurrentWeights& weights, const RecurrentOptions& options) {
  return run("lstm", Cell::lstm, x, weights, options);
}

GruResult gru(const Tensor& x, const RecurrentWeights& weights, const RecurrentOptions& options) {
  const LstmResult result = run("gru", Cell::gru, x, weights, options);
  return {result.output, result.hidden};
}

}  // namespace spool
