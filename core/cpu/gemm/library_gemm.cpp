#include <spool/core/cpu/gemm/library_gemm.h>

#include <dnnl.h>

#include <algorithm>

#include <spool/core/check.h>
#include <spool/core/cpu/onednn.h>
#include <spool/core/cpu/openblas.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>

namespace spool::detail::cpu {
namespace {

/// On other processors, oneDNN's sgemm is a reference loop.
#ifdef __x86_64__
constexpr bool onednn_has_fast_sgemm = true;
#else
constexpr bool onednn_has_fast_sgemm = false;
#endif

/// The libraries add only to what `out` holds. Each thread copies to its own tile, which then is in
/// its cache.
template <class T>
void copy_addend(const Gemm<T>& g) {
  if (g.addend == nullptr || g.addend == g.out) return;
  for (std::int64_t row = 0; row < g.m; ++row) {
    std::copy_n(g.addend + row * g.addend_pitch, g.n, g.out + row * g.out_pitch);
  }
}

/// oneDNN reads the operands of a thin a^T b in place, down their columns, and runs at half
/// speed if all the rows of one fall into the same cache sets. Such an x is moved to a padded copy,
/// which is returned.
Tensor pad_rows_that_collide(GemmInput<float>& x, std::int64_t rows, std::int64_t columns) {
  if (x.pitch % 512 != 0) return {};
  const std::int64_t pitch = staggered_pitch(columns, DType::float32);
  Tensor padded = allocate({rows, pitch}, DType::float32, Device::cpu());
  auto* const to = padded.data<float>();
  parallel_for_each(rows, columns, [&](std::int64_t row) {
    std::copy_n(x.data + row * x.pitch, columns, to + row * pitch);
  });
  x = {to, pitch, x.transform};
  return padded;
}

void onednn_gemm_tile(const Gemm<float>& g) {
  const auto flag = [](Transform transform) { return transform == Transform::none ? 'N' : 'T'; };
  copy_addend(g);
  const OneDnnCall call;
  const dnnl_status_t status =
      dnnl_sgemm(flag(g.a.transform), flag(g.b.transform), g.m, g.n, g.k, 1, g.a.data, g.a.pitch,
                 g.b.data, g.b.pitch, g.addend == nullptr ? 0 : 1, g.out, g.out_pitch);
  if (status == dnnl_out_of_memory) {
    fail<OutOfMemory>("matmul: oneDNN has no memory to multiply [{0}, {1}] by [{1}, {2}]", g.m, g.k,
                      g.n);
  }
  if (status != dnnl_success) {
    fail<Error>("matmul: oneDNN failed with status {}", static_cast<int>(status));
  }
}

void onednn_gemm(Gemm<float> g) {
  const bool is_thin = g.a.transform != Transform::none && g.b.transform == Transform::none &&
                       std::min(g.m, g.n) >= 64 && std::min(g.m, g.n) <= 256;
  const Tensor own_a = is_thin ? pad_rows_that_collide(g.a, g.k, g.m) : Tensor();
  const Tensor own_b = is_thin ? pad_rows_that_collide(g.b, g.k, g.n) : Tensor();
  for_each_tile(g, onednn_gemm_tile);
}

/// out = alpha a b + beta out, on the calling thread.
template <int alpha, int beta, class T>
void blas_gemm_tile(const Gemm<T>& g) {
  const auto flag = [](Transform transform) {
    if (transform == Transform::none) return CblasNoTrans;
    return transform == Transform::transpose ? CblasTrans : CblasConjTrans;
  };
  copy_addend(g);
  BlasCall<T>()->gemm(CblasRowMajor, flag(g.a.transform), flag(g.b.transform), g.m, g.n, g.k,
                      blas_factor<T, alpha>(), g.a.data, g.a.pitch, g.b.data, g.b.pitch,
                      blas_factor<T, beta>(), g.out, g.out_pitch);
}

template <int alpha, int beta, class T>
void blas_gemm(const Gemm<T>& g) {
  for_each_tile(g, blas_gemm_tile<alpha, beta, T>);
}

}  // namespace

template <class T>
void library_gemm(const Gemm<T>& problem) {
  if constexpr (std::same_as<T, float>) {
    if (onednn_has_fast_sgemm) return onednn_gemm(problem);
  }
  if (problem.addend == nullptr) return blas_gemm<1, 0>(problem);
  blas_gemm<1, 1>(problem);
}

template <class T>
void library_subtract(const Gemm<T>& problem) {
  blas_gemm<-1, 1>(problem);
}

template void library_gemm(const Gemm<float>&);
template void library_gemm(const Gemm<double>&);
template void library_gemm(const Gemm<Complex<float>>&);
template void library_gemm(const Gemm<Complex<double>>&);
template void library_subtract(const Gemm<float>&);
template void library_subtract(const Gemm<double>&);
template void library_subtract(const Gemm<Complex<float>>&);
template void library_subtract(const Gemm<Complex<double>>&);

}  // namespace spool::detail::cpu
