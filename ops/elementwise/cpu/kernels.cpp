// Feeds the row kernels.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/deferred.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/small_vector.h>
#include <spool/ops/elementwise/cpu/fused.h>
#include <spool/ops/elementwise/cpu/reader.h>
#include <spool/ops/elementwise/cpu/rows.h>

namespace spool::detail::cpu {
namespace {

/// Whether a row kernel can read x in place.
bool is_direct(const Tensor* x, DType dtype, std::int64_t count) {
  return x != nullptr && x->is_contiguous() && x->dtype() == dtype && x->numel() == count;
}

/// Whether x is a large transposed view. A copy moves that in squares, whereas a Reader would take
/// one element from each cache line.
bool is_transposed(const Tensor* x) {
  if (x == nullptr || x->is_contiguous() || x->numel() < block_bytes) return false;
  if (x->shape().back() < 16 || x->strides().back() < 16) return false;
  return std::ranges::count(x->strides(), 1) > 0 && std::ranges::count(x->strides(), 0) == 0;
}

/// Whether every tensor has that shape and those strides.
bool have_layout(const Operands& in, const Shape& shape, const Strides& strides) {
  return std::ranges::all_of(in, [&](const Operand& operand) {
    const Tensor* x = operand.tensor();
    return x == nullptr || (x->shape() == shape && x->strides() == strides);
  });
}

/// From the axis with the longest stride to that with the shortest, and then those of size 1.
Shape axes_by_stride(const Tensor& x) {
  Shape axes = Shape::filled(x.rank(), 0);
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [&](std::int64_t axis) {
    return x.shape()[axis] == 1 ? 0 : std::abs(x.strides()[axis]);
  });
  return axes;
}

class Kernels final : public ElementwiseKernels {
 public:
  void map(Function function, DType dtype, const Tensor& out, const Operands& in) const override {
    const Row& row = table_.at(function, dtype);
    const TensorBody& result = body_of(out);
    if (result.numel * row.cost > work_per_thread || dtype != compute_dtype(dtype)) {
      return map_in_blocks(function, dtype, out, in);
    }
    const void* direct[Operands::most] = {};
    for (std::size_t i = 0; i < in.size(); ++i) {
      if (!is_direct(in[i].tensor(), dtype, result.numel))
        return map_in_blocks(function, dtype, out, in);
      direct[i] = elements_of(*in[i].tensor());
    }
    row.kernel(elements_of(out), direct[0], direct[1], direct[2], result.numel);
  }

  std::unique_ptr<FusedMap> fuse(const MapProgram& program) const override {
    return translate(program);
  }

 private:
  [[gnu::noinline]] void map_in_blocks(Function function, DType dtype, const Tensor& out,
                                       const Operands& in) const {
    for (std::size_t i = 0; i < in.size(); ++i) {
      const Tensor* x = in[i].tensor();
      if (!is_transposed(x)) continue;
      if (have_layout(in, out.shape(), x->strides())) {
        return map_in_order_of(*x, function, dtype, out, in);
      }
      return map_with_copy_of(i, function, dtype, out, in);
    }

    const Row& row = table_.at(function, dtype);
    const bool reads_halves = row.on_halves != nullptr && out.dtype() == dtype &&
                              std::ranges::all_of(in, [&](const Operand& x) {
                                return is_direct(x.tensor(), dtype, out.numel());
                              });
    parallel_for(ceil_div(out.numel(), row_group), row_group * row.cost,
                 [&](auto first, auto last) {
                   std::int64_t begin = first * row_group;
                   const std::int64_t end = std::min(last * row_group, out.numel());
                   if (reads_halves) begin = map_halves(row.on_halves, out, in, begin, end);
                   if (begin < end) map_range(row.kernel, dtype, out, in, begin, end);
                 });
  }

  /// Maps the whole groups of a range, and returns their end.
  static std::int64_t map_halves(RowKernel kernel, const Tensor& out, const Operands& in,
                                 std::int64_t begin, std::int64_t end) {
    const std::int64_t offset = begin * size_of(out.dtype());
    const std::int64_t count = (end - begin) / row_group * row_group;
    const void* values[Operands::most] = {};
    for (std::size_t i = 0; i < in.size(); ++i) values[i] = elements_of(*in[i].tensor()) + offset;
    kernel(elements_of(out) + offset, values[0], values[1], values[2], count);
    return begin + count;
  }

  /// Maps the operands `at(i)` in place of `in[i]`.
  void map_others(Function function, DType dtype, const Tensor& out, const Operands& in,
                  FunctionRef<Operand(std::size_t)> at) const {
    SmallVector<Operand, Operands::most> others;
    for (std::size_t i = 0; i < in.size(); ++i) others.emplace_back(at(i));
    map(function, dtype, out, std::span<const Operand>(others));
  }

  [[gnu::noinline]] void map_with_copy_of(std::size_t index, Function function, DType dtype,
                                          const Tensor& out, const Operands& in) const {
    const Tensor copy = copy_of(*in[index].tensor());
    map_others(function, dtype, out, in,
               [&](std::size_t i) { return i == index ? Operand(copy) : in[i]; });
  }

  /// Computes slabs in the memory order of `lead`, and transposes each while it is in the
  /// cache.
  [[gnu::noinline]] void map_in_order_of(const Tensor& lead, Function function, DType dtype,
                                         const Tensor& out, const Operands& in) const {
    const Shape axes = axes_by_stride(lead);
    const Tensor turned = permuted_view(out, axes);
    const std::int64_t height = turned.shape()[0];
    const std::int64_t layer = out.numel() / height;
    const std::int64_t slab = 16 * ceil_div(1024, layer);
    parallel_for(height, layer * table_.at(function, dtype).cost, [&](auto begin, auto end) {
      for (std::int64_t first = begin; first < end; first += slab) {
        const std::int64_t count = std::min(slab, end - first);
        const Tensor target = narrow_view(turned, 0, first, count);
        const Tensor results = allocate(target.shape(), out);
        Tensor parts[Operands::most];
        map_others(function, dtype, results, in, [&](std::size_t i) {
          if (in[i].tensor() == nullptr) return in[i];
          parts[i] = narrow_view(permuted_view(*in[i].tensor(), axes), 0, first, count);
          return Operand(parts[i]);
        });
        copy(target, results);
      }
    });
  }

  [[gnu::noinline]] void map_range(RowKernel kernel, DType dtype, const Tensor& out,
                                   const Operands& in, std::int64_t begin, std::int64_t end) const {
    SmallVector<Reader, Operands::most> readers;
    for (const Operand& x : in) readers.emplace_back(table_, x, dtype, out, begin, end);
    const RowKernel narrow = table_.narrow[static_cast<int>(out.dtype())];
    alignas(64) std::byte wide[block_bytes];  // The 16-bit readers keep each step within this.
    auto* const results = static_cast<std::byte*>(out.raw_data());
    const std::int64_t result_bytes = size_of(out.dtype());
    while (begin < end) {
      std::int64_t count = end - begin;
      for (const Reader& reader : readers) count = std::min(count, reader.available());
      const void* values[Operands::most] = {};
      for (std::size_t i = 0; i < in.size(); ++i) values[i] = readers[i].read(count);
      void* to = results + begin * result_bytes;
      kernel(narrow != nullptr ? wide : to, values[0], values[1], values[2], count);
      if (narrow != nullptr) narrow(to, wide, nullptr, nullptr, count);
      begin += count;
    }
  }

  const RowTable& table_ = row_table();
};

}  // namespace

const ElementwiseKernels& elementwise_kernels() { return immortal<Kernels>(); }

}  // namespace spool::detail::cpu
