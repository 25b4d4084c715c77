#include <spool/autograd/fingerprint.h>

#include <bit>
#include <utility>

#include <spool/autograd/node.h>

namespace spool::detail {

Fingerprint::Fingerprint() : outer_(std::exchange(innermost, this)) {}

Fingerprint::~Fingerprint() { innermost = outer_; }

void Fingerprint::add_op(const char* name) { digest.add(name); }

// An input that needs a gradient is known by its place in the graph.
void Fingerprint::add_input(const Tensor& x) {
  digest.add(version_of(x));
  if (!x.requires_grad()) digest.add(x);
}

void Fingerprint::add_number(const Scalar& number) {
  digest.add(std::bit_cast<std::uint64_t>(number.real()));
  digest.add(std::bit_cast<std::uint64_t>(number.imag()));
}

// Masks and indices are saved without being inputs. Floats that are not inputs follow from those.
void Fingerprint::add_saved(const Tensor& x) {
  if (!is_differentiable(x.dtype())) digest.add(x);
}

}  // namespace spool::detail
