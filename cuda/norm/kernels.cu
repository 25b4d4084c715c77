// batch_norm takes three launches each way: partial sums, a map for each channel from their totals,
// and that map applied. All sums are in double, as on the CPU.
#include <algorithm>
#include <cstdint>

#include <spool/core/dispatch.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/norm/channels.h>
#include <spool/cuda/norm/layers.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

/// Calls `body<T, N>()` for the dtype of the first tensor, with the widest pack if that divides
/// `length` and suits the address of every tensor that is set, and otherwise with 1.
template <class Body>
void dispatch_pack(int64_t length, TensorList tensors, const Body& body) {
  dispatch<Floats>(tensors[0].dtype(), [&]<class T>() {
    const auto suits = [](const Tensor& x) {
      return !x.defined() || is_aligned(x.raw_data(), widest_pack<T> * size_of(x.dtype()));
    };
    if (length % widest_pack<T> == 0 && std::all_of(tensors.begin(), tensors.end(), suits)) {
      body.template operator()<T, widest_pack<T>>();
    } else {
      body.template operator()<T, 1>();
    }
  });
}

template <class T, int N>
__global__ void __launch_bounds__(block_size)
    map_strips(Strips<N> strips, const T* x, const T* grad, const Affine<Compute<T>>* maps,
               T* out) {
  if (strips.is_idle()) return;
  Affine<Compute<T>> own[N];
#pragma unroll
  for (int i = 0; i < N; ++i) own[i] = maps[strips.channel(i)];
  strips.walk(x, grad, [&](int64_t, int64_t offset, Pack<T, N> pack, Pack<T, N> grads) {
#pragma unroll
    for (int i = 0; i < N; ++i) pack.lane[i] = convert<T>(own[i](pack.lane[i], grads.lane[i]));
    store(out + offset, pack);
  });
}

/// Room for the Affine of each channel of x.
Tensor allocate_maps(const AxisSplit& split, const Tensor& x) {
  return allocate({split.size, 4}, compute_dtype(x.dtype()), x.device());
}

template <class T, int N>
void map_channels(const AxisSplit& split, const Tensor& x, const Tensor& grad, const Tensor& maps,
                  const Tensor& out) {
  const Strips<N> strips(split, x.device());
  launch(x.device(), map_strips<T, N>, strips.grid(), strips.block(), strips,
         data_or_null<const T>(x), data_or_null<const T>(grad),
         data_or_null<const Affine<Compute<T>>>(maps), data_or_null<T>(out));
}

template <class T>
struct SettleForward {
  ChannelForward<Compute<T>> forward;
  bool from_batch;
  const T* x;
  int64_t inner;
  Affine<Compute<T>>* maps;

  __device__ void operator()(int64_t channel, Sums sums) const {
    maps[channel] = from_batch
                        ? forward.from_batch(channel, sums, convert<double>(x[channel * inner]))
                        : forward.from_running(channel);
  }
};

template <class Real>
struct SettleBackward {
  ChannelBackward<Real> backward;
  Affine<Real>* maps;

  __device__ void operator()(int64_t channel, Sums sums) const {
    maps[channel] = backward(channel, sums);
  }
};

template <class Real>
struct StoreLayerGradients {
  Real* weight_grad;
  Real* bias_grad;

  __device__ void operator()(int64_t column, Sums sums) const {
    if (weight_grad != nullptr) weight_grad[column] = static_cast<Real>(sums.second);
    if (bias_grad != nullptr) bias_grad[column] = static_cast<Real>(sums.first);
  }
};

struct CudaNorm final : NormKernels {
  void batch_norm(const AxisSplit& split, bool from_batch, const NormForward& pass,
                  const RunningStatistics& running) const override {
    const Tensor& x = pass.x;
    const Tensor maps = allocate_maps(split, x);
    dispatch_pack(packed_length(split), {x, pass.y}, [&]<class T, int N>() {
      const Tensor sums =
          from_batch ? sum_channels<T, N>(split, x, {}, Pivot::first_element, {}) : Tensor();
      settle_channels(x.device(), split.size, sums,
                      SettleForward<T>{{split, pass, running},
                                       from_batch,
                                       data_or_null<T>(x),
                                       split.inner,
                                       data_or_null<Affine<Compute<T>>>(maps)});
      map_channels<T, N>(split, x, {}, maps, pass.y);
    });
  }

  void batch_norm_backward(const AxisSplit& split, bool from_batch,
                           const NormBackward& pass) const override {
    const Tensor& x = pass.x;
    const Tensor& grad = pass.y_grad;
    const Tensor maps = allocate_maps(split, x);
    dispatch_pack(packed_length(split), {x, grad, pass.x_grad}, [&]<class T, int N>() {
      using Real = Compute<T>;
      const ChannelBackward<Real> backward(split, from_batch, pass);
      const Tensor sums =
          backward.needs_sums()
              ? sum_channels<T, N>(split, x, grad, Pivot::channel_mean, pass.statistics)
              : Tensor();
      settle_channels(x.device(), split.size, sums,
                      SettleBackward<Real>{backward, data_or_null<Affine<Real>>(maps)});
      if (!pass.x_grad.defined()) return;
      map_channels<T, N>(split, from_batch ? x : grad, from_batch ? grad : Tensor(), maps,
                         pass.x_grad);
    });
  }

  void layer_norm(int64_t size, bool centers, const NormForward& pass) const override {
    dispatch_pack(size, {pass.x, pass.weight, pass.bias, pass.y}, [&]<class T, int N>() {
      using Real = Compute<T>;
      const RowTeams<N> teams(pass.x.numel() / size, size);
      launch(pass.x.device(), normalize_layers<T, N>, teams.grid(), teams.block(), teams, centers,
             data_or_null<const T>(pass.x), data_or_null<const Real>(pass.weight),
             data_or_null<const Real>(pass.bias), pass.eps,
             data_or_null<Statistics>(pass.statistics), data_or_null<T>(pass.y));
    });
  }

  void layer_norm_backward(int64_t size, bool centers, const NormBackward& pass) const override {
    const Tensor& x = pass.x;
    const int64_t rows = x.numel() / size;
    dispatch_pack(size, {x, pass.y_grad, pass.weight, pass.x_grad}, [&]<class T, int N>() {
      using Real = Compute<T>;
      if (pass.x_grad.defined()) {
        const RowTeams<N> teams(rows, size);
        launch(x.device(), differentiate_layers<T, N>, teams.grid(), teams.block(), teams, centers,
               data_or_null<const T>(x), data_or_null<const T>(pass.y_grad),
               data_or_null<const Real>(pass.weight),
               data_or_null<const Statistics>(pass.statistics), data_or_null<T>(pass.x_grad));
      }
      if (!pass.weight_grad.defined() && !pass.bias_grad.defined()) return;
      const Tensor sums =
          sum_channels<T, N>({rows, size, 1}, x, pass.y_grad, Pivot::row_mean, pass.statistics);
      settle_channels(x.device(), size, sums,
                      StoreLayerGradients<Real>{data_or_null<Real>(pass.weight_grad),
                                                data_or_null<Real>(pass.bias_grad)});
    });
  }
};

}  // namespace

const NormKernels& norm_kernels() { return immortal<CudaNorm>(); }

}  // namespace spool::detail::cuda
