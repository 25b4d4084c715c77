#include <spool/io/csr_tensors.h>

#include <spool/autograd/convert.h>
#include <spool/core/check.h>
#include <spool/ops/sparse/detail/entries.h>

namespace spool {
namespace {

using detail::fail;

Tensor part(const TensorMap& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end() || !found->second.defined()) {
    fail("there is no tensor '{}'", name);
  }
  return found->second;
}

}  // namespace

TensorMap csr_to_tensors(const CsrMatrix& s, const std::string& name) {
  detail::check_defined("csr_to_tensors", fmt::format("'{}'", name), s);
  const bool is_repeated = s.pattern().is_repeated() && s.size(0) > 0;
  const CsrPattern stored = is_repeated ? member(s.pattern(), 0) : s.pattern();
  const std::span sizes(s.shape().begin(), s.shape().end());
  return {{name + ".values", s.values()},
          {name + ".row_offsets", stored.row_offsets()},
          {name + ".column_indices", stored.column_indices()},
          {name + ".shape", tensor(sizes, {s.rank()}, {.device = s.device()})}};
}

CsrMatrix csr_from_tensors(const TensorMap& tensors, const std::string& name) try {
  const Tensor values = part(tensors, name + ".values");
  const Tensor offsets = to(part(tensors, name + ".row_offsets"), values.device());
  const Tensor columns = to(part(tensors, name + ".column_indices"), values.device());
  const Tensor sizes = part(tensors, name + ".shape");
  if (!is_integer(sizes.dtype()) || (sizes.shape() != Shape{2} && sizes.shape() != Shape{3})) {
    fail("'{}.shape' is {} {}, but must hold 2 or 3 integers", name, sizes.dtype(), sizes.shape());
  }
  const Shape shape(sizes.to_vector<std::int64_t>());
  const bool is_repeated = shape.rank() == 3 && offsets.rank() == 1;
  if (!is_repeated) return csr_from_components(offsets, columns, values, shape);

  const CsrMatrix one = csr_from_components(offsets, columns, empty_like(columns), shape.sub(1, 3));
  return CsrMatrix(repeat(one.pattern(), shape[0]), values);
} catch (const InvalidArgument& error) {
  fail("csr_from_tensors: cannot make the sparse matrix '{}': {}", name, error.what());
}

}  // namespace spool
