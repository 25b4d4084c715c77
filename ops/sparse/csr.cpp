// The matrix itself, and the conversions to and from it.
#include <spool/ops/sparse/csr.h>

#include <ostream>

#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/detail/entries.h>

namespace spool {
namespace {

using namespace detail;

void check_values(const char* op, const Tensor& values, std::int64_t count, const char* source) {
  if (values.rank() != 1 || values.numel() != count) {
    fail("{}: the values have shape {}, but {} need [{}]", op, values.shape(), source, count);
  }
}

/// Returns them as int64.
Tensor checked_coordinates(const char* op, const Tensor& indices, const Shape& shape) {
  check_integer(op, "the index tensor", indices);
  if (indices.rank() != 2 || indices.size(1) != shape.rank()) {
    fail("{}: the indices have shape {}, but a matrix of shape {} needs [n, {}]", op,
         indices.shape(), shape, shape.rank());
  }
  Tensor wide = astype(indices, DType::int64);
  const Tensor limits =
      tensor(std::span(shape.begin(), shape.end()), {shape.rank()}, {.device = indices.device()});
  const Tensor outside = find_true(logical_or(wide < 0, wide >= limits));
  if (outside.numel() > 0) {
    const std::int64_t entry = select(outside, 0, 0).item<std::int64_t>() / shape.rank();
    fail("{}: row {} of the indices is {}, which is outside the shape {}", op, entry,
         Shape(select(wide, 0, entry).to_vector<std::int64_t>()), shape);
  }
  return wide;
}

Assembly assemble_coordinates(const char* op, const Tensor& indices, const Shape& shape) {
  const Extent extent = checked_extent(op, shape);
  const Tensor at = checked_coordinates(op, indices, shape);
  const Tensor rows =
      shape.rank() == 2 ? select(at, 1, 0) : select(at, 1, 0) * extent.rows + select(at, 1, 1);
  return assemble(extent, packed(rows), packed(select(at, 1, -1)));
}

CsrMatrix assembled(const CsrPattern& pattern, const Grouping& grouping, const Tensor& values) {
  check_same_device_as_pattern("csr_from_coo", "the value tensor", values, pattern);
  check_values("csr_from_coo", values, grouping.group_of.numel(), "the indices");
  // A sum of one value would turn -0 into 0.
  const bool is_permutation = grouping.groups() == values.numel();
  return CsrMatrix(pattern,
                   is_permutation ? pick(values, grouping.order) : sum_groups(values, grouping, 1));
}

/// Checks CSR arrays on the host, and joins the members' offsets.
StructurePtr read_components(const Extent& extent, const Tensor& row_offsets,
                             const Tensor& column_tensor) {
  const auto given = row_offsets.to_vector<std::int64_t>();
  const auto columns = column_tensor.to_vector<std::int64_t>();
  std::vector<std::int64_t> offsets{0};
  std::vector<std::int64_t> starts{0};
  for (std::int64_t member = 0; member < extent.members; ++member) {
    const auto name = [&](std::int64_t row) {
      return fmt::format("csr_from_components: row {}{}", row,
                         row_offsets.rank() == 2 ? fmt::format(" of member {}", member) : "");
    };
    const std::int64_t* own = given.data() + member * (extent.rows + 1);
    const std::int64_t base = starts.back();
    const std::int64_t available = std::ssize(columns) - base;
    if (own[0] != 0) fail("{} starts at offset {}, but must start at 0", name(0), own[0]);
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      const std::int64_t begin = own[row];
      const std::int64_t end = own[row + 1];
      if (end < begin) {
        fail("{} starts at offset {} and ends at {}; offsets must not decrease", name(row), begin,
             end);
      }
      if (end > available) {
        fail("{} ends at offset {}, but there are columns for only {}", name(row), end, available);
      }
      for (std::int64_t entry = base + begin; entry < base + end; ++entry) {
        const std::int64_t column = columns[entry];
        if (column < 0 || column >= extent.columns) {
          fail("{} has column {}, which is outside [0, {})", name(row), column, extent.columns);
        }
        if (entry > base + begin && column <= columns[entry - 1]) {
          fail(
              "{} has column {} after column {}; columns must ascend strictly, and csr_from_coo "
              "sorts them and sums duplicates",
              name(row), column, columns[entry - 1]);
        }
      }
      offsets.push_back(base + end);
    }
    starts.push_back(offsets.back());
  }
  if (starts.back() != std::ssize(columns)) {
    fail("csr_from_components: the last row ends after {} entries, but there are {} columns",
         starts.back(), columns.size());
  }
  const Device device = column_tensor.device();
  return make_structure(
      extent,
      {tensor(offsets, {offsets.size()}, {.device = device}),
       tensor(columns, {columns.size()}, {.dtype = DType::int32, .device = device})},
      0, std::move(starts));
}

/// Where each entry lies among the elements of the dense members.
Tensor dense_positions(const Structure& structure) {
  return stacked_rows(structure) * structure.extent.columns + structure.indices;
}

CsrMatrix no_entries(const char* op, const Shape& shape, const TensorOptions& options) {
  const Extent extent = checked_extent(op, shape);
  const Tensor values = filled(op, {0}, 0, options);
  return CsrMatrix({empty_structure(extent, values.device()), shape}, values);
}

/// The number in "tensor(2.5, dtype=float64)".
std::string value_text(const Tensor& scalar) {
  const std::string text = to_string(scalar);
  const std::size_t start = text.find('(') + 1;
  return text.substr(start, text.find_first_of(",)") - start);
}

}  // namespace

CsrMatrix::CsrMatrix(CsrPattern pattern, Tensor values)
    : pattern_(std::move(pattern)), values_(std::move(values)) {
  check_defined("CsrMatrix", "the pattern", pattern_);
  check_same_device_as_pattern("CsrMatrix", "the value tensor", values_, pattern_);
  check_values("CsrMatrix", values_, pattern_.nnz(), "the pattern's entries");
}

const CsrPattern& CsrMatrix::pattern() const {
  if (!defined()) fail("CsrMatrix: the matrix is unset");
  if (values_.device() != pattern_.device()) {
    fail(
        "CsrMatrix: a module moved the values to {}, but this handle's pattern is on {}; list the "
        "matrix itself in the module, and use that member",
        values_.device(), pattern_.device());
  }
  return pattern_;
}

const Tensor& CsrMatrix::values() const {
  pattern();
  return values_;
}

const CsrMatrix& CsrMatrix::set_requires_grad(bool required) const {
  values().set_requires_grad(required);
  return *this;
}

CsrMatrix csr_from_coo(const Tensor& indices, const Tensor& values, const Shape& shape) {
  return compose("csr_from_coo", {values}, [&] {
    const Assembly assembly = assemble_coordinates("csr_from_coo", indices, shape);
    return assembled({assembly.structure, shape}, assembly.grouping, values);
  });
}

CooPlan analyze_coo(const Tensor& indices, const Shape& shape) {
  return compose("analyze_coo", {}, [&] {
    CooPlan plan;
    plan.assembly_ =
        std::make_shared<Assembly>(assemble_coordinates("analyze_coo", indices, shape));
    plan.pattern_ = {plan.assembly_->structure, shape};
    return plan;
  });
}

CsrMatrix csr_from_coo(const CooPlan& plan, const Tensor& values) {
  if (!plan.defined()) fail("csr_from_coo: the plan is unset; make one with analyze_coo");
  plan.assembly_->structure->sharing.admit_current_stream();
  const Grouping& grouping = plan.assembly_->grouping;
  for (const Tensor& x : {grouping.offsets, grouping.order, grouping.group_of}) {
    record_stream(x, Stream::current(x.device()));
  }
  return compose("csr_from_coo", {values},
                 [&] { return assembled(plan.pattern_, grouping, values); });
}

Coo to_coo(const CsrMatrix& s) {
  check_defined("to_coo", "the input", s);
  return {s.pattern().indices(), s.values(), s.shape()};
}

CsrMatrix csr_from_components(const Tensor& row_offsets, const Tensor& columns,
                              const Tensor& values, const Shape& shape) {
  const char* op = "csr_from_components";
  const Extent extent = checked_extent(op, shape);
  check_defined(op, "the value tensor", values);
  for (const auto& [name, x] :
       {std::pair{"the offset tensor", row_offsets}, std::pair{"the column tensor", columns}}) {
    check_integer(op, name, x);
    check_same_device(op, name, x, "the value tensor", values);
  }
  Shape expected = shape.sub(0, shape.rank() - 1);
  ++expected.back();
  if (row_offsets.shape() != expected) {
    fail("{}: the row offsets have shape {}, but a matrix of shape {} needs {}", op,
         row_offsets.shape(), shape, expected);
  }
  if (columns.rank() != 1) fail("{}: the columns have shape {}, not [nnz]", op, columns.shape());
  check_values(op, values, columns.numel(), "the columns");

  return compose({op, Role::moves}, {}, [&] {
    for (const Tensor& indices : {row_offsets, columns}) report_shape_from(indices);
    return CsrMatrix({read_components(extent, row_offsets, columns), shape}, values);
  });
}

CsrMatrix csr_from_dense(const Tensor& dense) {
  check_defined("csr_from_dense", "the input", dense);
  const Extent extent = checked_extent("csr_from_dense", dense.shape());
  return compose({"csr_from_dense", Role::moves}, {dense}, [&] {
    const Tensor positions = find_true(astype(detach(dense), DType::boolean));
    StructurePtr structure = compress(extent, floor_divide(positions, extent.columns),
                                      remainder(positions, extent.columns));
    return CsrMatrix({std::move(structure), dense.shape()},
                     pick(reshape(dense, {dense.numel()}), positions));
  });
}

CsrMatrix csr_from_dense(const Tensor& dense, const CsrPattern& pattern) {
  check_defined("csr_from_dense", "the pattern", pattern);
  check_same_device_as_pattern("csr_from_dense", "the input", dense, pattern);
  if (dense.shape() != pattern.shape()) {
    fail("csr_from_dense: the input has shape {}, but the pattern has {}", dense.shape(),
         pattern.shape());
  }
  return compose({"csr_from_dense", Role::moves}, {dense}, [&] {
    return CsrMatrix(pattern, pick(reshape(dense, {dense.numel()}),
                                   dense_positions(structure_of(pattern)), copies_of(pattern)));
  });
}

Tensor to_dense(const CsrMatrix& s) {
  check_defined("to_dense", "the input", s);
  check_shape("to_dense", s.shape());
  const Structure& structure = structure_of(s.pattern());
  const std::int64_t size = structure.extent.stacked_rows() * structure.extent.columns;
  return compose({"to_dense", Role::moves}, {s.values()}, [&] {
    return reshape(place(s.values(), dense_positions(structure), size, copies_of(s.pattern())),
                   s.shape());
  });
}

CsrMatrix csr_zeros(const Shape& shape, const TensorOptions& options) {
  return no_entries("csr_zeros", shape, options);
}

CsrMatrix zeros_like(const CsrMatrix& model, const TensorOptions& options) {
  check_defined("zeros_like", "the model", model);
  return no_entries("zeros_like", model.shape(), like(model.values(), options));
}

CsrMatrix csr_eye(std::int64_t size, const TensorOptions& options) {
  checked_extent("csr_eye", {size, size});
  return csr_from_diagonal(filled("csr_eye", {size}, 1, options));
}

CsrMatrix csr_from_diagonal(const Tensor& diagonal) {
  check_defined("csr_from_diagonal", "the diagonal", diagonal);
  if (diagonal.rank() != 1 && diagonal.rank() != 2) {
    fail("csr_from_diagonal: the diagonal has shape {}, but must be [N] or [B, N]",
         diagonal.shape());
  }
  const std::int64_t size = diagonal.size(-1);
  Shape shape = diagonal.shape();
  shape.push_back(size);
  checked_extent("csr_from_diagonal", shape);
  return CsrMatrix({diagonal_structure({1, size, size}, diagonal.device()), shape},
                   diagonal.rank() == 1 ? diagonal : reshape(diagonal, {diagonal.numel()}));
}

CsrMatrix to(const CsrMatrix& s, Device device) {
  check_defined("to", "the input", s);
  return CsrMatrix(to(s.pattern(), device), to(s.values(), device));
}

CsrMatrix astype(const CsrMatrix& s, DType dtype) {
  check_defined("astype", "the input", s);
  return s.with_values(astype(s.values(), dtype));
}

CsrMatrix clone(const CsrMatrix& s) {
  check_defined("clone", "the input", s);
  return s.with_values(clone(s.values()));
}

CsrMatrix detach(const CsrMatrix& s) {
  check_defined("detach", "the input", s);
  return s.with_values(detach(s.values()));
}

std::string to_string(const CsrMatrix& s) {
  if (!s.defined()) return "CsrMatrix, unset";
  constexpr std::int64_t shown_at_each_end = 10;
  const std::int64_t nnz = s.nnz();
  std::string text = fmt::format("CsrMatrix {} of {} with {} {}{}{}", s.shape(), s.dtype(), nnz,
                                 nnz == 1 ? "entry" : "entries",
                                 s.device().is_cpu() ? "" : " on " + to_string(s.device()),
                                 s.requires_grad() ? ", requires_grad" : "");
  const Tensor indices = s.pattern().indices();
  const Tensor values = detach(s.values());
  for (std::int64_t entry = 0; entry < nnz; ++entry) {
    if (entry == shown_at_each_end && nnz > 2 * shown_at_each_end) {
      text += "\n  ...";
      entry = nnz - shown_at_each_end;
    }
    text += fmt::format("\n  {} {}", Shape(select(indices, 0, entry).to_vector<std::int64_t>()),
                        value_text(to(select(values, 0, entry), Device::cpu())));
  }
  return text;
}

std::ostream& operator<<(std::ostream& stream, const CsrMatrix& s) {
  return stream << to_string(s);
}

}  // namespace spool
