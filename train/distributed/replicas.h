#pragma once

#include <span>

#include <spool/train/distributed/group.h>

namespace spool::detail {

/// For use inside Group::together. Throws on every rank if a sample of a parameter's elements
/// differs between the ranks by more than rounding could explain.
void check_replicas(Group& group, std::span<const nn::NamedTensor> parameters);

}  // namespace spool::detail
