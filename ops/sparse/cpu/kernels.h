#pragma once

#include <spool/ops/sparse/detail/kernels.h>

namespace spool::detail::cpu::sparse {

/// The larger kernels, which have files of their own.
struct LargeKernels : SparseKernels {
  void softmax(bool is_log, const Tensor& y, const Tensor& x,
               const Segments& segments) const override;
  void softmax_backward(bool is_log, const Tensor& dx, const Tensor& dy, const Tensor& y,
                        const Segments& segments) const override;

  void spmm(const Tensor& out, const CsrView& pattern, const Tensor& values,
            const Tensor& dense) const override;
  void sddmm(const Tensor& out, const CsrView& pattern, const Tensor& segment_of, const Tensor& a,
             const Tensor& b) const override;

  CompressedRows product_pattern(Device device, const CsrView& a, const CsrView& b) const override;
  void contract(Unknown unknown, const CsrOperand& a, const CsrOperand& b,
                const CsrOperand& c) const override;
};

}  // namespace spool::detail::cpu::sparse
