#include <spool/autograd/fingerprint.h>

#include <bit>

#include <spool/autograd/node.h>

namespace spool::detail {

// An input that needs a gradient is known by its place in the graph.
void Fingerprint::add_input(const Tensor& x) {
  digest.add(version_of(x));
  if (!x.requires_grad()) digest.add(x);
}

void Fingerprint::add_number(const Scalar& number) {
  digest.add(std::bit_cast<std::uint64_t>(number.real()));
  digest.add(std::bit_cast<std::uint64_t>(number.imag()));
}

// A custom op may save a mask or indices that are not its inputs.
void Fingerprint::add_saved(const Tensor& x) {
  if (!is_differentiable(x.dtype())) digest.add(x);
}

}  // namespace spool::detail
