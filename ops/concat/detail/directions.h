// For tangent rules that serve several directions with one call of each kernel. Stacked tangents
// have a first axis for the directions, unless there is only one.
#pragma once

#include <span>

#include <spool/autograd/rule.h>

namespace spool::detail {

/// The tangents of an input, each broadcast to `shape`.
Tensor stack_tangents(std::span<const Forward> directions, std::size_t input, const Shape& shape);
/// Adds to the tangents of the first output.
void add_stacked(std::span<Forward> directions, const Tensor& terms);

}  // namespace spool::detail
