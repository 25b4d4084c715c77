#pragma once

#include <spool/ops/sparse/detail/kernels.h>

namespace spool::detail::cpu::sparse {

struct SpgemmKernels : SparseKernels {
  CompressedRows spgemm_symbolic(Device device, const CsrView& a, const CsrView& b) const override;
  void spgemm_numeric(Unknown unknown, const CsrOperand& a, const CsrOperand& b,
                      const CsrOperand& c) const override;
};

}  // namespace spool::detail::cpu::sparse
