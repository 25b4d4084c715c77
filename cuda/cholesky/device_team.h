#pragma once

#include <spool/cuda/common/launch.h>
#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cuda {

template <class F>
__global__ void each_element(std::int64_t rows, std::int64_t columns, bool lower_only, F f) {
  for (std::int64_t j = blockIdx.y; j < columns; j += gridDim.y) {
    for (auto i = (lower_only ? j : 0) + grid_index(); i < rows; i += grid_size()) f(i, j);
  }
}

/// The Team of ops/cholesky/detail/block.h that is a whole GPU. It is led from the host, and queues
/// kernels and calls of cuBLAS and cuSOLVER on the current stream.
template <class T>
struct DeviceTeam {
  Device device;

  template <class F>
  void each(std::int64_t rows, std::int64_t columns, const F& f, bool lower_only = false) const {
    const dim3 grid(blocks_for(rows, std::int64_t{4} * block_size),
                    std::min<std::int64_t>(columns, 1 << 15));
    launch(device, each_element<F>, grid, block_size, rows, columns, lower_only, f);
  }
  template <class F>
  void each_lower(std::int64_t rows, std::int64_t columns, const F& f) const {
    each(rows, columns, f, true);
  }

  void factor(Block<T> a) const;
  void trsm_left(Block<T> l, Block<T> b, bool adjoint) const;
  void trsm_right(Block<T> b, Block<T> l, bool adjoint) const;
  void subtract_gemm(Block<T> c, Block<T> a, Block<T> b, bool adjoint) const;
  void subtract_herk(Block<T> c, Block<T> a) const;
  void subtract_hemm(Block<T> c, Block<T> s, Block<T> b) const;
};

}  // namespace spool::detail::cuda
