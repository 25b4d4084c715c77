#include <spool/ops/index/index.h>

#include <memory>
#include <utility>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/index/detail/arguments.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

// TakeOp and AddAtOp are each other's adjoint, and all the ops here are one or the other.

/// A lookup in a strided table, restated as one of single elements in the memory that it spans.
struct FlatLookup {
  Tensor memory;
  Tensor offsets;
  Lookup lookup;
};

/// Whether a FlatLookup costs less than a contiguous copy of the table.
bool prefers_flat_lookup(const Tensor& table, const Lookup& lookup) {
  constexpr std::int64_t least_size = 4096;
  return !table.is_contiguous() && lookup.count < lookup.size / 16 && table.numel() > least_size;
}

/// The offset of each element in the axes [first, last) of x, in row-major order.
Tensor offsets_in(const Tensor& x, std::int64_t first, std::int64_t last) {
  const TensorOptions on_device{.dtype = DType::int64, .device = x.device()};
  Tensor offsets = zeros({1}, on_device);
  for (std::int64_t axis = first; axis < last; ++axis) {
    offsets = flatten(unsqueeze(offsets, 1) + arange(x.size(axis), on_device) * x.strides()[axis]);
  }
  return offsets;
}

FlatLookup flattened(const Tensor& table, const Tensor& indices, const Lookup& lookup) {
  // The indexed axis, whose size is above 1, has `outer` elements before it.
  std::int64_t axis = 0;
  while (table.shape().sub(0, axis + 1).numel() <= lookup.outer) ++axis;
  const Shape index_shape =
      lookup.per_element ? Shape{lookup.outer, lookup.count, lookup.inner} : Shape{lookup.count, 1};
  const Tensor offsets = view(offsets_in(table, 0, axis), {lookup.outer, 1, 1}) +
                         view(indices, index_shape) * table.strides()[axis] +
                         offsets_in(table, axis + 1, table.rank());
  const std::int64_t span = extent_of(table.shape(), table.strides());
  return {view(table, {span}), offsets, {1, span, offsets.numel(), 1, false}};
}

/// Whether a scatter-add to a 16-bit table should widen only the rows that it names. Finding the
/// distinct ones would make a GPU wait.
bool prefers_named_rows(DType dtype, Device device, const Lookup& lookup) {
  if (!is_half(dtype) || !device.is_cpu()) return false;
  // The costs are relative to that of widening one element of the table.
  constexpr std::int64_t value_cost = 4;
  constexpr std::int64_t index_cost = 64;
  const std::int64_t values_per_index = lookup.per_element ? 1 : lookup.outer * lookup.inner;
  return values_per_index > 0 &&
         lookup.count < lookup.size / (value_cost + index_cost / values_per_index);
}

void add_to_named_rows(const Tensor& sums, const Tensor& values, const Tensor& indices,
                       const Lookup& lookup);

/// sums[indices] += values, where `sums` is int64 or differentiable. Sums of 16 bits are made in
/// float32 and rounded once.
void add_looked_up(const Tensor& sums, const Tensor& values, const Tensor& indices,
                   const Lookup& lookup) {
  if (values.numel() == 0) return;
  const bool by_named_rows = prefers_named_rows(sums.dtype(), sums.device(), lookup);
  if (prefers_flat_lookup(sums, lookup) || (by_named_rows && lookup.per_element)) {
    const FlatLookup flat = flattened(sums, indices, lookup);
    return add_looked_up(flat.memory, values, flat.offsets, flat.lookup);
  }
  const Tensor out = packed(sums, by_named_rows ? sums.dtype() : compute_dtype(sums.dtype()));
  if (by_named_rows) {
    add_to_named_rows(out, values, indices, lookup);
  } else {
    const bool is_readable =
        out.device().is_cpu() && is_half(values.dtype()) && out.dtype() == DType::float32;
    const Tensor terms = packed(values, is_readable ? values.dtype() : out.dtype());
    backend(out.device()).index.add(out, terms, indices, lookup);
  }
  if (!out.is(sums)) copy(sums, out);
}

/// The same through a float32 copy of the distinct rows, for a contiguous table of 16 bits.
void add_to_named_rows(const Tensor& sums, const Tensor& values, const Tensor& indices,
                       const Lookup& lookup) {
  const IndexKernels& kernels = backend(sums.device()).index;
  const Occurrences found = kernels.occurrences(view(indices, {lookup.count}));
  const std::int64_t count = found.first.numel();
  const Tensor names = allocate({count}, indices);
  kernels.take(names, indices, found.first, {1, lookup.count, count, 1, false});

  const Lookup named{lookup.outer, lookup.size, count, lookup.inner, false};
  const Tensor rows = allocate({lookup.outer, count, lookup.inner}, sums);
  kernels.take(rows, sums, names, named);
  const Tensor wide = packed(rows, DType::float32);
  add_looked_up(wide, values, found.inverse,
                {lookup.outer, count, lookup.count, lookup.inner, false});
  copy(rows, wide);
  kernels.put(sums, rows, names, named);
}

/// The same in place, as an op.
struct AddAtIntoOp {
  static constexpr Role role = Role::moves;
  const char* name;
  Lookup lookup;

  const Tensor& forward(const Tensor& sums, const Tensor& indices, const Tensor& values) const {
    add_looked_up(sums, values, indices, lookup);
    return sums;  // NOLINT(bugprone-return-const-ref-from-parameter)
  }
};

struct TakeOp {
  static constexpr Role role = Role::moves;
  const char* name;
  Shape shape;
  Lookup lookup;
  bool sparse_grad = false;

  Tensor forward(const Tensor& table, const Tensor& indices) const {
    Tensor y = allocate(shape, table);
    if (y.numel() == 0) return y;
    const IndexKernels& kernels = backend(y.device()).index;
    if (prefers_flat_lookup(table, lookup)) {
      const FlatLookup flat = flattened(table, indices, lookup);
      kernels.take(y, flat.memory, flat.offsets, flat.lookup);
    } else {
      kernels.take(y, packed(table), indices, lookup);
    }
    return y;
  }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& /*table*/,
                   const Tensor& indices) {
    node.save(indices);
  }
  void vjp(Backward& tape) const;
  void jvp(Forward& direction) const {
    direction.add(apply(TakeOp{name, shape, lookup}, direction.tangent(), direction.saved(0)));
  }
  void sparsity(Sparsity& pattern) const {
    pattern.varies(pattern.saved(0)) ? pattern.add_dense() : jvp(pattern);
  }
};

class Taken final : public Subset {
 public:
  Taken(TakeOp op, Tensor indices) : op_(std::move(op)), indices_(std::move(indices)) {
    op_.sparse_grad = false;
  }

  Tensor read(const Tensor& whole) const override { return apply(op_, whole, indices_); }
  void scatter_add(const Tensor& whole, const Tensor& part) const override {
    apply(AddAtIntoOp{op_.name, op_.lookup}, whole, indices_, part);
  }
  bool may_repeat() const override { return true; }
  Tensor indices() const override { return indices_; }

 private:
  TakeOp op_;
  Tensor indices_;
};

void TakeOp::vjp(Backward& tape) const {
  const Tensor& indices = tape.saved(0);
  if (sparse_grad && !grad_enabled()) {
    const Shape& table = tape.input(0).shape;
    Shape blocks = table;
    blocks[0] = lookup.count;
    return tape.set(0,
                    RowSparse{view(indices, {lookup.count}), reshape(tape.grad(), blocks), table});
  }
  // The recorded graph outlives this version check of the caller's indices, so it gets a copy.
  tape.pass_back(std::make_unique<Taken>(*this, grad_enabled() ? clone(indices) : indices));
}

/// Scatter-add into a copy of the base, or into zeros if the base is unset.
struct AddAtOp {
  const char* name;
  Shape shape;
  Lookup lookup;

  Tensor forward(Tensor base, const Tensor& indices, const Tensor& values) const {
    const Device device = values.device();
    DType dtype = is_differentiable(values.dtype()) ? values.dtype() : DType::int64;
    if (!prefers_named_rows(dtype, device, lookup)) dtype = compute_dtype(dtype);
    Tensor sums = std::move(base);
    if (!sums.defined()) {
      sums = zeros(shape, {.dtype = dtype, .device = device});
    } else if (sums.dtype() != dtype || !is_exclusive(sums)) {
      sums = copy_of(sums, dtype, device);
    }
    add_looked_up(sums, values, indices, lookup);
    return packed(sums, values.dtype());
  }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& /*base*/, const Tensor& indices,
                   const Tensor& /*values*/) {
    node.save(indices);
  }
  void vjp(Backward& tape) const {
    if (tape.needs(2)) {
      tape.set(2, apply(TakeOp{name, tape.input(2).shape, lookup}, tape.grad(), tape.saved(0)));
    }
    tape.set(0, tape.grad());
  }
  void jvp(Forward& direction) const {
    if (!direction.has_tangent(2)) return direction.add(direction.tangent(0));
    direction.add(apply(*this, direction.tangent(0), direction.saved(0), direction.tangent(2)));
  }
  void sparsity(Sparsity& pattern) const { add_scatter_pattern(pattern, lookup); }
};

/// An op, since it reads the indices on their device.
struct CheckIndicesOp {
  static constexpr Role role = Role::moves;
  const char* name;
  const char* noun;
  IndexRule rule;

  static constexpr Effect effect() { return Effect::checks; }
  CheckedIndices forward(const Tensor& indices) const {
    Tensor wide = packed(indices, DType::int64);
    if (wide.numel() == 0) return {std::move(wide), 0};
    note_host_work();
    const IndexReport found = backend(wide.device()).index.validate(wide, rule);
    if (found.first_invalid == IndexReport::none) return {std::move(wide), found.ignored};

    const auto index = view(wide, {}, {}, found.first_invalid).item<std::int64_t>();
    const std::string text = indices.dtype() == DType::uint64
                                 ? std::to_string(static_cast<std::uint64_t>(index))
                                 : std::to_string(index);
    fail(
        "{}: {} {} at position {} is outside [0, {}){}", name, noun, text,
        unravel_index(found.first_invalid, wide.shape()), rule.limit,
        rule.can_ignore ? fmt::format(", and is not the ignore_index, {}", rule.ignore_index) : "");
  }
};

TakeOp gathering(const char* op, const Tensor& table, const Tensor& indices, std::int64_t axis) {
  return {op, gathered_shape(table.shape(), indices.shape(), axis),
          lookup_along(table.shape(), axis, indices.numel(), false)};
}

}  // namespace

CheckedIndices detail::check_indices(const char* op, const char* noun, const Tensor& indices,
                                     const IndexRule& rule) {
  const CheckIndicesOp check{op, noun, rule};
  if (defers_checks(indices) && indices.numel() > 0 && rule.limit > 0) {
    const Tensor wide = packed(indices, DType::int64);
    Tensor is_bad = logical_or(wide < 0, wide >= rule.limit);
    if (rule.can_ignore) is_bad = logical_and(is_bad, wide != rule.ignore_index);
    defer_check(any(is_bad), check, indices);
    return {where(is_bad, 0, wide), std::nullopt};
  }
  CheckedIndices checked = apply(check, indices);
  if (capture() != nullptr) checked.ignored.reset();
  return checked;
}

Tensor detail::take_at(const char* op, const Tensor& table, const Tensor& indices,
                       const Lookup& lookup, const Shape& shape) {
  return apply(TakeOp{op, shape, lookup}, table, indices);
}

Tensor detail::add_at(const char* op, Tensor base, const Tensor& indices, const Tensor& values,
                      const Lookup& lookup, const Shape& shape) {
  return apply(AddAtOp{op, shape, lookup}, std::move(base), indices, values);
}

void detail::add_scatter_pattern(Sparsity& pattern, const Lookup& lookup) {
  if (pattern.has_tangent(0)) pattern.add(pattern.tangent(0));
  if (!pattern.has_tangent(2)) return;
  const Shape& shape = pattern.output(0).shape;
  const Tensor& indices = pattern.saved(0);
  const Tensor& sets = pattern.tangent(2);
  if (pattern.varies(indices)) return pattern.add(pattern.unite(sets, {}));
  const Tensor targets =
      TakeOp{"scatter", sets.shape(), lookup}.forward(positions_in(shape, sets.device()), indices);
  pattern.add(view(pattern.scatter(reshape(sets, {1, sets.numel(), 1}), {}, targets, shape.numel()),
                   shape));
}

Tensor detail::gather_checked(const char* op, const Tensor& table, const Tensor& indices,
                              std::int64_t axis) {
  return apply(gathering(op, table, indices, axis), table, indices);
}

Tensor detail::spread_checked(const char* op, const Tensor& values, const Tensor& indices,
                              std::int64_t rows) {
  const Shape shape = with_size(values.shape(), 0, rows);
  return apply(AddAtOp{op, shape, lookup_along(shape, 0, indices.numel(), false)}, Tensor(),
               indices, values);
}

Tensor detail::take_checked(const char* op, const Tensor& x, const Tensor& indices,
                            std::int64_t axis) {
  const Lookup lookup = lookup_along(x.shape(), axis, indices.size(axis), true);
  return apply(TakeOp{op, indices.shape(), lookup}, x, contiguous(indices));
}

Tensor gather(const Tensor& table, const Tensor& indices, const GatherOptions& options) {
  const char* op = "gather";
  const std::int64_t axis = check_indexing(op, "the table", table, indices, options.axis.value);
  if (options.sparse_grad && axis != 0) {
    fail("gather: sparse_grad gives a gradient by rows and so needs axis 0, but the axis is {}",
         options.axis.value);
  }
  TakeOp take = gathering(op, table, indices, axis);
  take.sparse_grad = options.sparse_grad;
  return compose({op, Role::moves}, {table},
                 [&] { return apply(take, table, in_range(op, indices, table.size(axis))); });
}

Tensor take_along_axis(const Tensor& x, const Tensor& indices, std::int64_t axis) {
  const char* op = "take_along_axis";
  axis = check_indexing(op, "the input", x, indices, axis);
  const Shape shape = shape_along(op, "the input", x.shape(), indices.shape(), axis);
  return compose({op, Role::moves}, {x}, [&] {
    const Shape table = with_size(shape, axis, x.size(axis));
    const auto [checked, lookup] = indices_along(op, table, indices, shape, axis);
    return take_at(op, stretched(x, table), checked, lookup, shape);
  });
}

Tensor one_hot(const Tensor& indices, std::int64_t classes, const OneHotOptions& options) {
  check_integer("one_hot", "the index tensor", indices);
  if (classes < 0) fail("one_hot: the number of classes is {}, and must not be negative", classes);
  return compose({"one_hot", Role::moves}, {}, [&] {
    const Tensor column = unsqueeze(in_range("one_hot", indices, classes), -1);
    if (!is_floating(options.dtype)) {
      return astype(column == arange(classes, {.device = indices.device()}), options.dtype);
    }
    const Shape shape = with_size(column.shape(), indices.rank(), classes);
    return apply(AddAtOp{"one_hot", shape, lookup_along(shape, indices.rank(), 1, true)}, Tensor(),
                 column, ones_like(column, {.dtype = options.dtype}));
  });
}

}  // namespace spool
