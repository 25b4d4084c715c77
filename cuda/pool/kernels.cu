#include <cstdint>

#include <spool/core/dispatch.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/pool/kernels.h>
#include <spool/cuda/pool/work.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

/// Maps each window's saved tap to the position of its cell.
class TapMap {
 public:
  TapMap(const Tensor& taps, const PoolGeometry& pool)
      : work_(pool),
        taps_(taps.raw_data()),
        is_narrow_(taps.dtype() == DType::uint8),
        kernel_height_(pool.axes[1].kernel),
        kernel_width_(pool.axes[2].kernel) {}

  struct Choice {
    int64_t in_plane;   ///< In cells.
    int64_t in_tensor;  ///< In elements.
  };

  __device__ int64_t size() const { return work_.items; }

  __device__ Choice operator[](int64_t window) const {
    const auto place = work_.place_of(window);
    int64_t tap = is_narrow_ ? static_cast<const std::uint8_t*>(taps_)[window]
                             : static_cast<const std::uint32_t*>(taps_)[window];
    const int64_t x = coordinate(work_.width, place.x, kernel_width_.take(tap));
    const int64_t y = coordinate(work_.height, place.y, kernel_height_.take(tap));
    const int64_t z = coordinate(work_.depth, place.z, tap);
    const int64_t cell = (z * work_.height.input + y) * work_.width.input + x;
    return {cell, place.plane * work_.input_plane + cell * work_.inner + place.channel};
  }

 private:
  static __device__ int64_t coordinate(const AnyAxis& axis, int64_t window, int64_t tap) {
    return axis.window(window).start + tap * axis.dilation;
  }

  Work<AnyAxis, OneLane> work_;
  const void* taps_;
  bool is_narrow_;
  Divisor kernel_height_;
  Divisor kernel_width_;
};

template <class T>
__global__ void take_chosen(T* windows, const T* cells, const __grid_constant__ TapMap map) {
  for (int64_t i = grid_index(); i < map.size(); i += grid_size()) {
    windows[i] = cells[map[i].in_tensor];
  }
}

__global__ void locate_chosen(int64_t* indices, const __grid_constant__ TapMap map) {
  for (int64_t i = grid_index(); i < map.size(); i += grid_size()) indices[i] = map[i].in_plane;
}

struct Kernels final : WindowKernels {
  void take_at_taps(const Tensor& windows, const Tensor& cells, const Tensor& taps,
                    const PoolGeometry& pool) const override {
    dispatch<Floats>(cells.dtype(), [&]<class T>() {
      launch(cells.device(), take_chosen<T>, blocks_for(windows.numel()), block_size,
             windows.data<T>(), cells.data<T>(), TapMap(taps, pool));
    });
  }

  void locate_taps(const Tensor& indices, const Tensor& taps,
                   const PoolGeometry& pool) const override {
    launch(taps.device(), locate_chosen, blocks_for(indices.numel()), block_size,
           indices.data<int64_t>(), TapMap(taps, pool));
  }
};

}  // namespace

const PoolKernels& pool_kernels() { return immortal<Kernels>(); }

}  // namespace spool::detail::cuda
