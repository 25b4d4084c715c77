// One launch joins any number of inputs. Threads walk the output in order, so that stores coalesce,
// and look each column up in a table of the inputs.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <spool/core/raw.h>
#include <spool/core/small_vector.h>
#include <spool/core/stream.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/core/transfer.h>
#include <spool/ops/concat/detail/kernels.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

/// An input that fills the columns [start, stop) of every row, counted in a kernel's words.
struct Piece {
  const void* data;
  int64_t pitch;
  int64_t start;
  int64_t stop;
};

/// A table that is passed as a kernel argument, so that nothing is uploaded.
struct ShortTable {
  static constexpr int capacity = 32;
  Piece pieces[capacity];

  __device__ const Piece& operator[](int index) const { return pieces[index]; }
};

/// The piece, of `count`, that holds `column`.
template <class Table>
__device__ int find_piece(const Table& table, int count, int64_t column) {
  return last_where(count, [&](int piece) { return table[piece].start <= column; });
}

/// A thread issues all of its loads before its first store, to keep enough bytes in flight.
template <class Word>
constexpr int words_per_thread = sizeof(Word) >= 8 ? 4 : 8;

template <class Word, class Table>
__global__ void join_rows(Word* out, int64_t total, Divisor columns,
                          const __grid_constant__ Table table, int count) {
  constexpr int batch = words_per_thread<Word>;
  for (int64_t first = int64_t{blockIdx.x} * batch * block_size + threadIdx.x; first < total;
       first += grid_size() * batch) {
    Word words[batch];
    Piece piece{};
#pragma unroll
    for (int64_t i = 0; i < batch; ++i) {
      int64_t row = first + i * block_size < total ? first + i * block_size : first;
      const int64_t column = columns.take(row);
      if (column < piece.start || column >= piece.stop) {
        piece = table[find_piece(table, count, column)];
      }
      words[i] = static_cast<const Word*>(piece.data)[row * piece.pitch + column - piece.start];
    }
#pragma unroll
    for (int64_t i = 0; i < batch; ++i) {
      if (first + i * block_size < total) out[first + i * block_size] = words[i];
    }
  }
}

struct AxisStep {
  int64_t size;
  int64_t stride;
};

/// For inputs with any strides. A word is an element, and piece p has the axes from `p * rank` on.
template <class Word>
__global__ void join_elements(Word* out, int64_t total, Divisor columns, const Piece* table,
                              int count, const AxisStep* axes, int64_t rank) {
  for (int64_t i = grid_index(); i < total; i += grid_size()) {
    int64_t row = i;
    const int64_t column = columns.take(row);
    const int found = find_piece(table, count, column);
    const Piece piece = table[found];
    int64_t position = row * (piece.stop - piece.start) + column - piece.start;
    int64_t offset = 0;
    for (int64_t axis = rank - 1; axis >= 0; --axis) {
      const AxisStep step = axes[found * rank + axis];
      offset += position % step.size * step.stride;
      position /= step.size;
    }
    out[i] = static_cast<const Word*>(piece.data)[offset];
  }
}

using Pieces = SmallVector<Piece, ShortTable::capacity>;

/// The bytes of a host array, on a device.
template <class Array>
Tensor upload(Device device, const Array& array) {
  Tensor bytes = allocate({array.size() * sizeof array[0]}, DType::uint8, device);
  runtime().upload(Stream::current(device), bytes.raw_data(), &array[0], bytes.numel());
  return bytes;
}

/// Recounts pieces of elements in the widest word that keeps every access aligned, and returns its
/// size in bytes.
int64_t widen_words(const Pieces& pieces, const Tensor& out) {
  const int64_t element = size_of(out.dtype());
  auto bits = reinterpret_cast<std::uintptr_t>(out.raw_data()) | 16;
  for (const Piece& piece : pieces) {
    bits |= reinterpret_cast<std::uintptr_t>(piece.data) | (piece.pitch | piece.stop) * element;
  }
  const int shift = __builtin_ctzll(bits);
  for (Piece& piece : pieces) {
    for (int64_t* field : {&piece.pitch, &piece.start, &piece.stop}) {
      *field = *field * element >> shift;
    }
  }
  return int64_t{1} << shift;
}

void join_by_rows(const Tensor& out, const Pieces& pieces, int64_t rows) {
  const int count = static_cast<int>(pieces.size());
  dispatch_word(widen_words(pieces, out), [&]<class Word>() {
    const int64_t columns = pieces[count - 1].stop;
    const auto launch_with = [&]<class Table>(const Table& table) {
      launch(out.device(), join_rows<Word, Table>,
             blocks_for(rows * columns, words_per_thread<Word> * block_size), block_size,
             static_cast<Word*>(out.raw_data()), rows * columns, Divisor(columns), table, count);
    };
    if (count <= ShortTable::capacity) {
      ShortTable table{};
      std::copy(pieces.begin(), pieces.end(), table.pieces);
      launch_with(table);
    } else {
      const Tensor table = upload(out.device(), pieces);
      launch_with(static_cast<const Piece*>(table.raw_data()));
    }
  });
}

void join_by_elements(const Tensor& out, const Pieces& pieces, int64_t rows, TensorList inputs) {
  const int64_t rank = inputs[0].rank();
  std::vector<AxisStep> steps;
  steps.reserve(pieces.size() * rank);
  for (const Tensor& x : inputs) {
    if (x.numel() == 0) continue;
    for (int64_t i = 0; i < rank; ++i) steps.push_back({x.shape()[i], x.strides()[i]});
  }
  const Tensor table = upload(out.device(), pieces);
  const Tensor axes = upload(out.device(), steps);
  dispatch_word(size_of(out.dtype()), [&]<class Word>() {
    launch(out.device(), join_elements<Word>, blocks_for(out.numel()), block_size,
           static_cast<Word*>(out.raw_data()), out.numel(), Divisor(out.numel() / rows),
           static_cast<const Piece*>(table.raw_data()), static_cast<int>(pieces.size()),
           static_cast<const AxisStep*>(axes.raw_data()), rank);
  });
}

void copy_one_by_one(const Tensor& out, int64_t rows, TensorList inputs, int64_t axis) {
  int64_t column = 0;
  for (const Tensor& x : inputs) {
    if (x.numel() > 0) copy(place_of(x, out, axis, column), x);
    column += x.numel() / rows;
  }
}

struct Kernels final : ConcatKernels {
  void concat(const Tensor& out, TensorList inputs, int64_t axis) const override {
    const int64_t rows = split_at(out.shape(), axis).outer;
    Pieces pieces;
    pieces.reserve(inputs.size());
    bool all_have_rows = true;
    int64_t columns = 0;
    for (const Tensor& x : inputs) {
      if (x.numel() == 0) continue;
      const std::optional<int64_t> pitch = row_pitch(x, axis);
      all_have_rows = all_have_rows && pitch.has_value();
      const int64_t start = std::exchange(columns, columns + x.numel() / rows);
      pieces.emplace_back(x.raw_data(), pitch.value_or(0), start, columns);
    }
    if (all_have_rows) return join_by_rows(out, pieces, rows);
    // The general copy handles transposed inputs better, but takes a launch for each.
    constexpr std::size_t most_launches = 8;
    if (pieces.size() <= most_launches) return copy_one_by_one(out, rows, inputs, axis);
    join_by_elements(out, pieces, rows, inputs);
  }
};

}  // namespace

const ConcatKernels& concat_kernels() { return immortal<Kernels>(); }

}  // namespace spool::detail::cuda
