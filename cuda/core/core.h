// The CUDA implementation of CoreKernels, whose members are spread over this folder.
#pragma once

#include <spool/core/kernels.h>

namespace spool::detail::cuda {

struct CudaCore final : CoreKernels {
  void fill(const Tensor& out, const Scalar& value) const override;
  void copy(const Tensor& out, const Tensor& in) const override;
  void add(const Tensor& out, const Tensor& in) const override;
  void refresh(const Tensor& master, const Tensor& rounded) const override;
  void add_rows(const Tensor& out, const Tensor& rows, const Tensor& values) const override;
  void digest(const Tensor& total, const Tensor& in, std::uint64_t salt) const override;
  void sequence(const Tensor& out, const Scalar& start, const Scalar& step) const override;
  void random(const Tensor& out, const RandomDraw& draw) const override;
};

}  // namespace spool::detail::cuda
