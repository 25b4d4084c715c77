#include <spool/train/data/unshare.h>

#include <spool/core/raw.h>

namespace spool::data::detail {
namespace {

bool needs_copy(const Tensor& x) { return !x.requires_grad() && !spool::detail::is_exclusive(x); }

}  // namespace

void unshare(Tensor& x) {
  if (x.defined() && needs_copy(x)) x = spool::detail::copy_of(x);
}

void unshare(CsrMatrix& s) {
  if (s.defined() && needs_copy(s.values())) s = s.with_values(spool::detail::copy_of(s.values()));
}

}  // namespace spool::data::detail
