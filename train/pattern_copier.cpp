#include <spool/train/pattern_copier.h>

#include <spool/ops/sparse/detail/structure.h>

namespace spool::detail {

CsrPattern PatternCopier::operator()(const CsrPattern& pattern) {
  Copy& copy = copies_[&structure_of(pattern)];
  if (!copy.result.defined()) copy = {pattern, to(pattern, device_)};
  copy.is_idle = false;
  // A matrix and the batches that repeat it have one structure.
  return {structure_of(copy.result).shared_from_this(), pattern.shape()};
}

void PatternCopier::forget_idle() {
  std::erase_if(copies_, [](const auto& entry) { return entry.second.is_idle; });
  for (auto& [structure, copy] : copies_) copy.is_idle = true;
}

}  // namespace spool::detail
