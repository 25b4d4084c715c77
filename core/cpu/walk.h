// Visits the elements of two strided arrays in step, in an order that suits the caches.
#pragma once

#include <cstddef>
#include <cstdint>

#include <spool/core/tensor.h>

namespace spool::detail::cpu {

/// Handles `count` pairs of elements. The steps count elements.
using RunKernel = void (*)(std::byte* out, std::int64_t out_step, const std::byte* in,
                           std::int64_t in_step, std::int64_t count);

/// What is read for each element of an output.
struct Source {
  const void* data;
  DType dtype;
  const Strides& strides;
};

/// Calls `kernel`, from several threads, on runs that cover `out` once.
void walk(const Tensor& out, const Source& in, RunKernel kernel);

/// The same for a tensor of out's shape.
void walk(const Tensor& out, const Tensor& in, RunKernel kernel);

/// The same for a kernel that only copies, within one dtype. Short rows, as in a flip of
/// pixels or a swap of attention heads and positions, are moved without a call for each, and a
/// transposition in squares.
void walk_copying(const Tensor& out, const Tensor& in, RunKernel kernel);

}  // namespace spool::detail::cpu
