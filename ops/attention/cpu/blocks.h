// What attention's forward and backward passes share on the CPU: packing, masks and scores.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/gemm/methods.h>
#include <spool/core/cpu/random.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/attention/cpu/loops.h>

namespace spool::detail::cpu {

/// Memory that is allocated on its first use.
template <class T>
class Scratch {
 public:
  explicit Scratch(std::int64_t count) : count_(count) {}

  T* get() {
    if (!memory_.defined()) memory_ = allocate({count_}, dtype_of<T>, Device::cpu());
    return data_or_null<T>(memory_);
  }

 private:
  std::int64_t count_;
  Tensor memory_;
};

/// Copies `count` rows from `first` on, as a contiguous matrix.
template <class T, class Stored>
void pack_rows(T* to, attention::Matrix<const Stored> from, std::int64_t first, std::int64_t count,
               std::int64_t width) {
  const bool is_one_run = from.row_stride == width;
  const std::int64_t run = is_one_run ? count * width : width;
  for (std::int64_t i = 0; i < (is_one_run ? 1 : count); ++i) {
    if constexpr (std::same_as<T, Stored>) {
      std::copy_n(from.row(first + i), run, to + i * width);
    } else {
      convert_run(to + i * width, from.row(first + i), run);
    }
  }
}

/// The same for one member's queries, times the scale.
template <class T, class Stored>
void pack_queries(T* to, const attention::Inputs<Stored>& in, std::int64_t member,
                  std::int64_t first, std::int64_t count) {
  pack_rows(to, in.query[member], first, count, in.features);
  std::for_each_n(to, count * in.features, [scale = in.scale](T& x) { x *= scale; });
}

/// to[j][i] = from[i][j]
template <class T>
void transpose(T* to, std::int64_t to_pitch, const T* from, std::int64_t from_pitch,
               std::int64_t rows, std::int64_t columns) {
  const TransposeKernel fast = strided_copies(sizeof(T)).transpose;
  if (fast != nullptr && fast(reinterpret_cast<std::byte*>(to), to_pitch,
                              reinterpret_cast<const std::byte*>(from), from_pitch, columns, rows))
    return;
  for (std::int64_t j = 0; j < columns; ++j) {
    for (std::int64_t i = 0; i < rows; ++i) to[j * to_pitch + i] = from[i * from_pitch + j];
  }
}

/// tiled_gemm, in which one factor holds weights. Unless the other is known to be finite, those
/// that are hidden are passed over.
template <class T>
void multiply_weights(const Gemm<T>& g, bool weights_are_left, bool is_finite) {
  if (is_finite) return tiled_gemm(g);
  for (std::int64_t i = 0; i < g.m; ++i) {
    for (std::int64_t j = 0; j < g.n; ++j) {
      T sum = 0;
      for (std::int64_t k = 0; k < g.k; ++k) {
        const T a = g.a.column(k)[g.a.row(i)];
        const T b = g.b.column(j)[g.b.row(k)];
        if (!attention::is_hidden(weights_are_left ? a : b)) sum += a * b;
      }
      g.out[i * g.out_pitch + j] += sum;
    }
  }
}

/// The keys from `begin` to `end`.
struct KeyRange {
  std::int64_t begin;
  std::int64_t end;

  std::int64_t size() const { return end - begin; }
};

/// The most keys for which a thread keeps a number per query or per feature. It bounds the scratch
/// memory, which then stays in the second-level cache.
inline constexpr std::int64_t chunk_keys = 8 * block_keys;

/// Room for a row of dropout's factors, which are drawn in whole blocks.
constexpr std::int64_t factor_room(std::int64_t keys) { return keys + 8; }

/// Dropout's factors for `count` queries from `first` on, as a matrix whose columns are `keys`.
template <class Stored, class T>
attention::Matrix<const T> draw_factors(const attention::Inputs<Stored>& in, std::int64_t member,
                                        std::int64_t first, std::int64_t count, KeyRange keys,
                                        T* room) {
  constexpr std::int64_t size = values_per_block<T>;
  const auto draw = [&](T* to, std::int64_t start, std::int64_t length) {
    uniform_blocks(in.dropout, start / size, ceil_div(start + length, size), to - start % size);
  };
  const std::int64_t start = in.draws.offset(member) + first * in.keys + keys.begin;
  T* const factors = room + size;
  if (keys.size() == in.keys) {
    draw(factors, start, count * in.keys);
    return {factors, in.keys, 1};
  }
  const std::int64_t pitch = factor_room(keys.size());
  for (std::int64_t i = 0; i < count; ++i)
    draw(factors + i * pitch, start + i * in.keys, keys.size());
  return {factors, pitch, 1};
}

/// One member's masks.
template <class Stored>
class Masks {
 public:
  using T = Compute<Stored>;

  Masks(const attention::Inputs<Stored>& in, std::int64_t member)
      : bias_(in.bias[member]), half_bias_(in.half_bias[member]), allowed_(in.allowed[member]) {}

  bool exist() const { return bias_ || half_bias_ || allowed_; }
  /// Whether they differ from query to query.
  bool have_rows() const {
    return bias_.row_stride + half_bias_.row_stride + allowed_.row_stride > 0;
  }

  /// Writes what they add to `count` of a query's scores.
  void join(T* out, std::int64_t query, std::int64_t first_key, std::int64_t count,
            Coverage& coverage) const {
    const T* bias = bias_ ? &bias_(query, first_key) : nullptr;
    if constexpr (HalfPrecision<Stored>) {
      if (half_bias_.column_stride == 1) {
        convert_run(out, &half_bias_(query, first_key), count);
      } else if (half_bias_) {
        for (std::int64_t i = 0; i < count; ++i) out[i] = half_bias_(query, first_key + i);
      }
      if (half_bias_) bias = out;
    }
    loops_for<T>().join_masks(out, bias, half_bias_ ? 1 : bias_.column_stride,
                              allowed_ ? &allowed_(query, first_key) : nullptr,
                              allowed_.column_stride, count, coverage);
  }

  /// Asks for the same part of those that have rows.
  [[gnu::always_inline]] void prefetch(std::int64_t query, std::int64_t first_key,
                                       std::int64_t count) const {
    const auto fetch = [&](const auto& mask) __attribute__((always_inline)) {
      if (mask.row_stride != 0 && mask.column_stride == 1)
        ByteRows(&mask(query, first_key), count, 0).prefetch<1>(0);
    };
    fetch(bias_);
    fetch(half_bias_);
    fetch(allowed_);
  }

 private:
  attention::Matrix<const T> bias_;
  attention::Matrix<const Stored> half_bias_;
  attention::Matrix<const bool> allowed_;
};

/// One member's keys or values, as contiguous blocks in the compute dtype. The blocks that it has
/// packed stay in a direct-mapped cache, since every block of queries reads them again.
template <class Stored>
class PackedBlocks {
 public:
  using T = Compute<Stored>;

  PackedBlocks(std::int64_t rows, std::int64_t width)
      : rows_(rows),
        width_(width),
        slots_(std::min(ceil_div(rows, block_keys), most_slots)),
        room_(std::min(rows, most_slots * block_keys) * width) {}

  /// Moves to the block from row `first` on, which is a multiple of block_keys.
  void load(attention::Matrix<const Stored> from, std::int64_t first) {
    const std::int64_t index = first / block_keys % most_slots;
    slot_ = &slots_[index];
    if (slot_->source == from.row(first) && slot_->first == first) return;
    *slot_ = {from.row(first), first};
    if constexpr (std::same_as<T, Stored>) {
      slot_->data = from.row(first);
      if (from.row_stride == width_) return;
    }
    T* const to = room_.get() + index * block_keys * width_;
    pack_rows(to, from, first, size(), width_);
    slot_->data = to;
  }

  GemmInput<T> block(Transform transform = Transform::none) const {
    return {slot_->data, width_, transform};
  }
  /// Whether its first `count` rows are, which is looked into only if they are not all.
  bool is_finite(std::int64_t count) {
    const auto check = loops_for<T>().is_finite;
    if (!slot_->is_finite) slot_->is_finite = check(slot_->data, size() * width_);
    return *slot_->is_finite || check(slot_->data, count * width_);
  }

 private:
  struct Slot {
    const Stored* source = nullptr;
    std::int64_t first = 0;
    const T* data = nullptr;
    std::optional<bool> is_finite = std::nullopt;
  };
  /// More would be read from beyond the second-level cache, which is no faster than packing.
  static constexpr std::int64_t most_slots = 2 * chunk_keys / block_keys;

  std::int64_t size() const { return std::min(block_keys, rows_ - slot_->first); }

  std::int64_t rows_;
  std::int64_t width_;
  std::vector<Slot> slots_;
  Scratch<T> room_;
  Slot* slot_ = nullptr;
};

/// One thread's walk over the tiles of scores.
template <class Stored>
class ScoreTiles {
 public:
  using T = Compute<Stored>;
  static constexpr std::int64_t pitch = block_queries<T>;

  explicit ScoreTiles(const attention::Inputs<Stored>& inputs)
      : keys(inputs.keys, inputs.features),
        values(inputs.keys, inputs.value_features),
        query_rows(pitch * inputs.features),
        in_(inputs) {}

  /// Moves to the block of queries from `first` on.
  void start(std::int64_t member, std::int64_t first) {
    member_ = member;
    first_ = first;
    count = std::min(pitch, in_.queries - first);
    width = ceil_div(count, loops_.lanes) * loops_.lanes;
    T* const rows = query_rows.get();
    pack_queries(rows, in_, member, first, count);
    to_tile(query_columns_.get(), rows, in_.features, in_.features);
  }

  /// Calls `visit(first_key, tile)` on each tile in the range that is not wholly masked, with
  /// `keys` and `values` at its block. The range begins at a multiple of chunk_keys.
  template <class Visit>
  void for_each(KeyRange range, const Visit& visit) {
    const attention::Matrix<const Stored> key = in_.key[member_];
    const attention::Matrix<const Stored> value = in_.value[member_];
    const Masks<Stored> masks(in_, member_);
    const std::int64_t end = std::min(range.end, in_.keys_for(first_ + count));
    attention::Matrix<const T> factors{};
    for (std::int64_t first = range.begin; first < end; first += block_keys) {
      if (in_.drops && first % chunk_keys == 0) {
        const KeyRange chunk{first, std::min(first + chunk_keys, in_.keys)};
        factors = draw_factors(in_, member_, first_, count, chunk, chunk_factors_.get());
      }
      ScoreTile<T> tile{scores_.get(), std::min(block_keys, end - first), width, nullptr, nullptr};
      if (!read_masks(masks, first, tile)) continue;
      hide_future(first, tile);
      if (factors) {
        to_tile(factors_.get(), factors.data + first % chunk_keys, factors.row_stride, tile.rows);
        tile.factors = factors_.get();
      }
      keys.load(key, first);
      values.load(value, first);
      tiled_gemm(Gemm<T>{tile.rows,
                         width,
                         in_.features,
                         keys.block(),
                         {query_columns_.get(), pitch},
                         tile.data,
                         pitch});
      visit(first, tile);
    }
  }

  /// From a matrix with a row for each query of the block. The lanes past those get zeros.
  void to_tile(T* tile, const T* from, std::int64_t from_pitch, std::int64_t columns) const {
    transpose(tile, pitch, from, from_pitch, count, columns);
    for (std::int64_t j = 0; count < width && j < columns; ++j)
      std::fill(tile + j * pitch + count, tile + j * pitch + width, 0);
  }

  std::int64_t count = 0;  ///< Of the queries.
  std::int64_t width = 0;
  PackedBlocks<Stored> keys;
  PackedBlocks<Stored> values;
  Scratch<T> query_rows;  ///< Times the scale.

 private:
  /// Returns whether any key is visible.
  bool read_masks(const Masks<Stored>& masks, std::int64_t first_key, ScoreTile<T>& tile) {
    if (!masks.exist()) return true;
    const bool has_rows = masks.have_rows();
    T* const joined = mask_rows_.get();
    Coverage coverage;
    const std::int64_t next_key = first_key + tile.rows;
    for (std::int64_t i = 0; i < (has_rows ? count : 1); ++i) {
      masks.prefetch(first_ + i, next_key, std::min(block_keys, in_.keys - next_key));
      masks.join(joined + i * block_keys, first_ + i, first_key, tile.rows, coverage);
    }
    if (!coverage.has_visible || !coverage.has_nonzero) return coverage.has_visible;
    T* const mask = mask_.get();
    tile.mask = mask;
    if (has_rows) {
      to_tile(mask, joined, block_keys, tile.rows);
      return true;
    }
    while (joined[tile.rows - 1] == hidden_score<T>) --tile.rows;
    for (std::int64_t j = 0; j < tile.rows; ++j) std::fill_n(mask + j * pitch, width, joined[j]);
    return true;
  }

  void hide_future(std::int64_t first_key, ScoreTile<T>& tile) {
    const std::int64_t seen_by_all = first_ + in_.lead + 1 - first_key;
    if (tile.rows <= seen_by_all) return;
    T* const mask = mask_.get();
    if (std::exchange(tile.mask, mask) == nullptr) std::fill_n(mask, tile.rows * pitch, 0);
    for (std::int64_t j = std::max<std::int64_t>(seen_by_all, 0); j < tile.rows; ++j)
      std::fill_n(mask + j * pitch, j + 1 - seen_by_all, hidden_score<T>);
  }

  const attention::Inputs<Stored>& in_;
  const AttentionLoops<T>& loops_ = loops_for<T>();
  std::int64_t member_ = 0;
  std::int64_t first_ = 0;
  Scratch<T> query_columns_{in_.features * pitch};
  Scratch<T> scores_{block_keys * pitch};
  Scratch<T> mask_{block_keys * pitch};
  Scratch<T> mask_rows_{pitch * block_keys};
  Scratch<T> factors_{block_keys * pitch};
  Scratch<T> chunk_factors_{pitch * factor_room(std::min(in_.keys, chunk_keys))};
};

/// For parallel_for: the cost of one pass over all the scores.
template <class Stored>
std::int64_t cost_of(const attention::Inputs<Stored>& in) {
  const std::int64_t per_score = (in.features + in.value_features) / products_per_operation + 2;
  return in.members * std::max<std::int64_t>(in.queries, 4) * in.keys_for(in.queries) * per_score;
}

void attend_by_blocks(const attention::Solution& out, const attention::Problem& problem);
/// For queries that are too few to fill the vectors of a block.
void attend_by_rows(const attention::Solution& out, const attention::Problem& problem);
bool prefers_rows(const attention::Problem& problem);
void attend_backward(const attention::Gradients& out, const Tensor& output_grad,
                     const attention::Solution& solution, const attention::Problem& problem);

}  // namespace spool::detail::cpu
