#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/portable.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// Indices that connect a table, [outer, size, inner], with values, [outer, count, inner].
struct Lookup {
  std::int64_t outer;
  std::int64_t size;
  std::int64_t count;
  std::int64_t inner;
  /// Whether each value has its own index. If not, there is one index for each of the `count` rows.
  bool per_element;
};

/// What one pass over some indices finds.
struct IndexReport {
  static constexpr std::int64_t none = INT64_MAX;

  std::int64_t first_invalid;  ///< Its position, or `none`.
  std::int64_t ignored;        ///< How many there are.
};

/// The report for two ranges together.
SPOOL_HOST_DEVICE inline IndexReport merged(IndexReport a, IndexReport b) {
  return {a.first_invalid < b.first_invalid ? a.first_invalid : b.first_invalid,
          a.ignored + b.ignored};
}

/// Which indices are valid: those in [0, limit), and any that are to be ignored.
struct IndexRule {
  std::int64_t limit;
  bool can_ignore = false;
  std::int64_t ignore_index = 0;

  SPOOL_HOST_DEVICE bool ignores(std::int64_t index) const {
    return can_ignore && index == ignore_index;
  }
  /// A negative index counts as a huge one, which saves a comparison.
  SPOOL_HOST_DEVICE bool contains(std::int64_t index) const {
    return static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(limit);
  }
};

/// A CSR matrix that maps along the middle axis of a Lookup. Row i of the values is the sum of
/// weights[j] times row sources[j] of the table, for j from starts[i] to starts[i + 1].
struct CsrMap {
  Tensor starts;
  Tensor sources;
  Tensor weights;
};

/// A scatter that keeps the largest or the least value. A NaN beats any number.
struct ScatterExtreme {
  bool largest;
  /// Whether an element of the table competes with its values.
  bool include_self;
  /// Unset, or boolean like the values: gets which of them equal their result or are NaN.
  Tensor winners = Tensor();
  /// Set with `winners`, and int32 zeros like the table: gets how many winners each element has.
  Tensor ties = Tensor();
};

/// Where the distinct elements of a vector occur, as the fields of Unique say.
struct Occurrences {
  Tensor first;
  Tensor inverse;
  Tensor counts;
};

/// All tensors are contiguous and not empty. Indices are int64.
struct IndexKernels {
  virtual ~IndexKernels() = default;

  /// Waits for the device.
  virtual IndexReport validate(const Tensor& indices, const IndexRule& rule) const = 0;
  /// The positions at which a boolean `mask` is true, of which there may be none. Waits.
  virtual Tensor find_true(const Tensor& mask) const = 0;
  /// values = table[indices], for any dtype.
  virtual void take(const Tensor& values, const Tensor& table, const Tensor& indices,
                    const Lookup& lookup) const = 0;
  /// table[indices] += values, in a fixed order, for int64 and the 32- and 64-bit floats and their
  /// complex forms. The CPU also adds 16-bit values to a float32 table.
  virtual void add(const Tensor& table, const Tensor& values, const Tensor& indices,
                   const Lookup& lookup) const = 0;
  /// SpMM: values = map * table. These two and the weights are all float32, or all float64.
  /// The CPU also maps 16-bit floats, with weights and sums in float32.
  virtual void spmm(const Tensor& values, const Tensor& table, const CsrMap& map,
                    const Lookup& lookup) const = 0;
  /// `x` is [rows, size], of a SortedTypes dtype, and `positions` is [rows, count]. Writes where
  /// each row's first `count` elements lie, in the order of sort_key and then of position.
  virtual void order(const Tensor& positions, const Tensor& x, bool descending) const = 0;
  /// Draws with replacement, as sampling.h says. `weights` is [rows, size], and `peaks` has the
  /// largest of each row; both are float32 or float64. `positions` and `bits` are [rows, count].
  virtual void sample(const Tensor& positions, const Tensor& weights, const Tensor& peaks,
                      const Tensor& bits) const = 0;

  /// table[indices] = values, for any dtype. The last of repeated indices wins.
  virtual void put(const Tensor& table, const Tensor& values, const Tensor& indices,
                   const Lookup& lookup) const = 0;
  /// The adjoint of put: moves table[indices] to the values that would win, and leaves zeros in
  /// their place and in the other values.
  virtual void take_out(const Tensor& values, const Tensor& table, const Tensor& indices,
                        const Lookup& lookup) const = 0;
  /// table[indices] = max(table[indices], values), or min, for SortedTypes.
  virtual void keep_extremes(const Tensor& table, const Tensor& values, const Tensor& indices,
                             const Lookup& lookup, const ScatterExtreme& task) const = 0;
  /// table[indices] += 1, for int64.
  virtual void count(const Tensor& table, const Tensor& indices, const Lookup& lookup) const = 0;
  /// The largest index if all are in [0, 2^32), and otherwise some number that is not. Waits.
  virtual std::int64_t largest(const Tensor& indices) const = 0;

  /// searchsorted on each row. `sorted` is [rows, size], of any real dtype, and the others are
  /// [rows, count].
  virtual void search(const Tensor& positions, const Tensor& sorted, const Tensor& x,
                      bool right) const = 0;
  /// unique and unique_all of a vector of a SortedTypes dtype. They wait for the device.
  virtual Tensor distinct(const Tensor& x) const = 0;
  virtual Occurrences occurrences(const Tensor& x) const = 0;
};

}  // namespace spool::detail
