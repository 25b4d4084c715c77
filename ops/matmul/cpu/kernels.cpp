#include <algorithm>
#include <utility>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/gemm/bfloat16_gemm.h>
#include <spool/core/cpu/gemm/gemm.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/core/threads.h>
#include <spool/ops/matmul/detail/kernels.h>

namespace spool::detail::cpu {
namespace {

template <class T>
GemmInput<T> member_of(const Factor& x, std::int64_t member) {
  return {static_cast<const T*>(x.data) + member * x.batch_stride, x.pitch, x.transform};
}

/// a holds `A`, and b holds `B`.
template <class T, class A, class B>
void multiply_batch(T* out, const BatchedProduct& p, const T* bias,
                    void (*multiply)(const Gemm<T, GemmInput<A>, GemmInput<B>>&)) {
  const auto multiply_members = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t member = begin; member < end; ++member) {
      multiply({p.m, p.n, p.k, member_of<A>(p.a, member), member_of<B>(p.b, member),
                out + member * p.m * p.n, p.n, bias, 0});
    }
  };
  // Threads take whole members of the batch. If large members are left over, and would leave half
  // the threads idle, they run one at a time, each on all threads.
  constexpr std::int64_t call_cost = 64;
  const std::int64_t cost = call_cost + gemm_cost(std::max(p.m, p.n), std::min(p.m, p.n), p.k);
  const bool is_large = p.batch > 1 && cost > 16 * work_per_thread;
  const std::int64_t left = p.batch % thread_count();
  const std::int64_t shared = is_large && 2 * left <= thread_count() ? p.batch - left : p.batch;
  parallel_for(shared, cost, multiply_members);
  multiply_members(shared, p.batch);
}

/// Converts the 16-bit matrices of `x`, which are [rows, columns] once transformed, to float32,
/// and points `x` at the returned copy.
Tensor widen(Factor& x, DType dtype, std::int64_t batch, std::int64_t rows, std::int64_t columns) {
  if (x.transform != Transform::none) std::swap(rows, columns);
  if (x.batch_stride == 0) batch = 1;
  Tensor wide = allocate({batch, rows, columns}, DType::float32, Device::cpu());
  dispatch<Types<Float16, BFloat16>>(dtype, [&]<class T>() {
    parallel_for_each(batch * rows, columns, [&](std::int64_t i) {
      const T* row = static_cast<const T*>(x.data) + i / rows * x.batch_stride + i % rows * x.pitch;
      convert_run(wide.data<float>() + i * columns, row, columns);
    });
  });
  x = {wide.raw_data(), columns, batch == 1 ? 0 : rows * columns, x.transform};
  return wide;
}

Factor transposed(Factor x) {
  x.transform = x.transform == Transform::none ? Transform::transpose : Transform::none;
  return x;
}

struct CpuMatmul final : MatmulKernels {
  void multiply(const Tensor& out, const BatchedProduct& product,
                const Tensor& bias) const override {
    if (compute_dtype(out.dtype()) != out.dtype()) return multiply_halves(out, product, bias);
    dispatch<Join<NativeFloats, Complexes>>(out.dtype(), [&]<class T>() {
      multiply_batch<T, T, T>(out.data<T>(), product, data_or_null<T>(bias), gemm);
    });
  }

  static void multiply_halves(const Tensor& out, BatchedProduct p, const Tensor& bias) {
    const Tensor wide_bias = bias.defined() ? packed(bias, DType::float32) : bias;
    if (out.dtype() == DType::bfloat16 && suits_bfloat16_gemm(p.m, p.n, p.k)) {
      const Tensor sums = allocate_like(out, DType::float32);
      multiply_batch(sums.data<float>(), p, data_or_null<const float>(wide_bias), bfloat16_gemm);
      return copy(out, sums);
    }

    // Only a is widened whole. A much larger one, such as a weight, changes places with b.
    const bool is_turned = p.m > 16 * p.n && p.n <= 64 && p.k > p.n && !bias.defined();
    if (is_turned) p = {p.batch, p.n, p.m, p.k, transposed(p.b), transposed(p.a)};
    const Tensor a = widen(p.a, out.dtype(), p.batch, p.m, p.k);
    const Tensor sums = allocate({p.batch, p.m, p.n}, a);
    dispatch<Types<Float16, BFloat16>>(out.dtype(), [&]<class Half>() {
      multiply_batch<float, float, Half>(sums.data<float>(), p, data_or_null<float>(wide_bias),
                                         gemm);
    });
    const Tensor result = is_turned ? permuted_view(sums, {0, 2, 1}) : sums;
    copy(view(out, result.shape()), result);
  }
};

}  // namespace

const MatmulKernels& matmul_kernels() { return immortal<CpuMatmul>(); }

}  // namespace spool::detail::cpu
