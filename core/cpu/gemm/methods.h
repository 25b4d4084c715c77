// spool's own matrix products, among which gemm chooses. They run on the calling thread.
#pragma once

#include <spool/core/cpu/gemm/gemm.h>

namespace spool::detail::cpu {

/// For any problem. It needs no set-up, so it beats the libraries on small ones.
void tiled_gemm(const Gemm<float>& problem);
void tiled_gemm(const Gemm<double>& problem);
void tiled_gemm(const GatheredGemm& problem);

/// For a b that fits the second-level cache, and many rows of a that are each contiguous. `scratch`
/// has room for b.
void block_gemm(const Gemm<float>& problem, float* scratch);
void block_gemm(const Gemm<double>& problem, double* scratch);

/// Whether those two run their AVX2 kernels here.
bool tiles_use_avx2();

/// The bytes in a row of tiled_gemm's tiles. It never copies a b whose rows are just that long.
std::int64_t tile_row_bytes();

/// For problems in which the rows of a and the columns of b are contiguous.
void dot_gemm(const Gemm<float>& problem);
void dot_gemm(const Gemm<double>& problem);

/// For problems in which the rows of b are contiguous.
void row_gemm(const Gemm<float>& problem);
void row_gemm(const Gemm<double>& problem);

}  // namespace spool::detail::cpu
