// Ops that move entries or leave some out, and do no arithmetic.
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/detail/entries.h>
#include <spool/ops/sparse/sparse.h>

namespace spool {
namespace {

using namespace detail;

/// Beyond these bounds, an offset names no further entries and cannot overflow.
std::int64_t clamped_offset(const Extent& extent, std::int64_t offset) {
  return std::clamp(offset, -extent.rows, extent.columns);
}

Tensor diagonals_of_entries(const Structure& structure) {
  return structure.indices - rows_of(structure);
}

CsrMatrix triangle(const char* op, const CsrMatrix& s, std::int64_t offset, bool is_lower) {
  check_defined(op, "the input", s);
  const Structure& whole = structure_of(s.pattern());
  offset = clamped_offset(whole.extent, offset);
  return compose({op, Role::moves}, {s.values()}, [&] {
    const auto [part, kept] =
        cached_structure({&whole}, 2 * offset + (is_lower ? 1 : 0), [&](int generation) {
          const Tensor diagonals = diagonals_of_entries(whole);
          const Tensor entries = find_true(is_lower ? diagonals <= offset : diagonals >= offset);
          return std::pair(substructure(whole, entries, generation), entries);
        });
    return CsrMatrix({part, s.shape()}, pick(s.values(), kept, copies_of(s.pattern())));
  });
}

}  // namespace

CsrMatrix transpose(const CsrMatrix& s) {
  check_defined("transpose", "the input", s);
  return compose({"transpose", Role::moves}, {s.values()}, [&] {
    const Tensor order = transposed(structure_of(s.pattern())).order;
    return CsrMatrix(transpose(s.pattern()), pick(s.values(), order, copies_of(s.pattern())));
  });
}

CsrMatrix adjoint(const CsrMatrix& s) {
  check_defined("adjoint", "the input", s);
  return conj(transpose(s));
}

CsrMatrix conj(const CsrMatrix& s) {
  check_defined("conj", "the input", s);
  return s.with_values(conj(s.values()));
}

CsrMatrix tril(const CsrMatrix& s, std::int64_t offset) {
  return triangle("tril", s, offset, true);
}

CsrMatrix triu(const CsrMatrix& s, std::int64_t offset) {
  return triangle("triu", s, offset, false);
}

Tensor diagonal(const CsrMatrix& s, std::int64_t offset) {
  check_defined("diagonal", "the input", s);
  const Structure& structure = structure_of(s.pattern());
  const Extent& extent = structure.extent;
  offset = clamped_offset(extent, offset);
  const std::int64_t first_row = std::max<std::int64_t>(-offset, 0);
  const std::int64_t length =
      std::min(extent.rows - first_row, extent.columns - first_row - offset);
  return compose({"diagonal", Role::moves}, {s.values()}, [&] {
    const auto [entries, elements] = cached({&structure}, offset, [&] {
      const Tensor found = find_true(diagonals_of_entries(structure) == offset);
      const Tensor rows = pick(stacked_rows(structure), found);
      return std::pair(found,
                       rows - first_row - floor_divide(rows, extent.rows) * (extent.rows - length));
    });
    const std::int64_t copies = copies_of(s.pattern());
    Shape shape = s.shape().sub(0, s.rank() - 1);
    shape.back() = length;
    return reshape(
        place(pick(s.values(), entries, copies), elements, extent.members * length, copies), shape);
  });
}

CsrMatrix with_pattern(const CsrMatrix& s, const CsrPattern& pattern) {
  check_defined("with_pattern", "the input", s);
  check_same_device("with_pattern", s.pattern(), pattern);
  if (s.shape() != pattern.shape()) {
    fail("with_pattern: the input has shape {}, but the pattern has {}", s.shape(),
         pattern.shape());
  }
  if (s.pattern() == pattern) return CsrMatrix(pattern, s.values());
  return compose({"with_pattern", Role::moves}, {s.values()}, [&] {
    const std::vector<CsrPattern> both = with_equal_copies({s.pattern(), pattern});
    const Structure& target = structure_of(both[1]);
    const Overlap common = overlap(structure_of(both[0]), target);
    const std::int64_t copies = copies_of(both[0]);
    return CsrMatrix(
        pattern, place(pick(s.values(), common.in_a, copies), common.in_b, target.nnz(), copies));
  });
}

}  // namespace spool
