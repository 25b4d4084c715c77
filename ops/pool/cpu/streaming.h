// When pooling writes with non-temporal stores, which need not read each cache line first.
#pragma once

#include <cstdint>

#include <spool/core/raw.h>
#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {

/// They suit a result that the last-level cache could not keep beside its input.
inline bool should_stream(const Tensor& out, const Tensor& in) {
  constexpr std::int64_t largest_cached = 32 << 20;
  return (out.numel() + in.numel()) * size_of(out.dtype()) > largest_cached;
}

/// Whether each cell's channels are whole cache lines, and so can be streamed from registers.
inline bool has_aligned_cells(const Tensor& out, const PoolGeometry& pool) {
  return pool.inner() * size_of(out.dtype()) % 64 == 0 &&
         reinterpret_cast<std::uintptr_t>(data_or_null<void>(out)) % 64 == 0;
}

}  // namespace spool::detail::cpu
