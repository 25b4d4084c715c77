// The copies that a plain loop does slowly, as vector code.
#pragma once

#include <cstddef>
#include <cstdint>

#include <spool/core/float16.h>

namespace spool::detail::cpu {

/// Each converts `count` neighbouring elements as a cast does.
void convert_run(float* to, const Float16* from, std::int64_t count);
void convert_run(float* to, const BFloat16* from, std::int64_t count);
void convert_run(Float16* to, const float* from, std::int64_t count);
void convert_run(BFloat16* to, const float* from, std::int64_t count);

/// CoreKernels::refresh, for `count` neighbouring elements.
void refresh_run(float* master, const Float16* rounded, std::int64_t count);
void refresh_run(float* master, const BFloat16* rounded, std::int64_t count);

/// A memcpy whose writes bypass the caches. That is faster for a result which they could not hold.
void stream_copy(std::byte* to, const std::byte* from, std::int64_t bytes);

/// Copies `count` adjacent pixels of `bytes` bytes each, at most 16, in reverse order.
void reverse_pixels(std::byte* to, const std::byte* from, std::int64_t count, std::int64_t bytes);

/// to[row * columns + column] = from[row * row_stride + column * stride]
using GatherKernel = void (*)(void* to, const void* from, std::int64_t rows,
                              std::int64_t row_stride, std::int64_t columns, std::int64_t stride);

/// out[row * out_pitch + column] = in[column * in_pitch + row], where the pitches count elements.
/// Returns false, having done nothing, if the matrix is too small for it.
using TransposeKernel = bool (*)(std::byte* out, std::int64_t out_pitch, const std::byte* in,
                                 std::int64_t in_pitch, std::int64_t rows, std::int64_t columns);

struct StridedCopies {
  GatherKernel gather;
  TransposeKernel transpose;
};

/// For elements of that many bytes. `gather` is null above 8, and `transpose` unless it is 4 or 8.
StridedCopies strided_copies(std::int64_t element_size);

}  // namespace spool::detail::cpu
