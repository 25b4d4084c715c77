// batch_norm takes three launches in each direction: partial sums, an affine map for each channel
// from their totals, and applying those maps. All sums are in double, as on the CPU.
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
struct FinalizeForward {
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
struct FinalizeBackward {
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
  void batch_norm(const AxisSplit& split, bool from_batch, const NormForward& args,
                  const RunningStatistics& running) const override {
    const Tensor& x = args.x;
    const Tensor maps = allocate_maps(split, x);
    dispatch_pack(packed_length(split), {x, args.y}, [&]<class T, int N>() {
      const Tensor sums =
          from_batch ? sum_channels<T, N>(split, x, {}, Pivot::first_element, {}) : Tensor();
      finalize_channels(x.device(), split.size, sums,
                        FinalizeForward<T>{{split, args, running},
                                           from_batch,
                                           data_or_null<T>(x),
                                           split.inner,
                                           data_or_null<Affine<Compute<T>>>(maps)});
      map_channels<T, N>(split, x, {}, maps, args.y);
    });
  }

  void batch_norm_backward(const AxisSplit& split, bool from_batch,
                           const NormBackward& args) const override {
    const Tensor& x = args.x;
    const Tensor& grad = args.y_grad;
    const Tensor maps = allocate_maps(split, x);
    dispatch_pack(packed_length(split), {x, grad, args.x_grad}, [&]<class T, int N>() {
      using Real = Compute<T>;
      const ChannelBackward<Real> backward(split, from_batch, args);
      const Tensor sums =
          backward.needs_sums()
              ? sum_channels<T, N>(split, x, grad, Pivot::channel_mean, args.statistics)
              : Tensor();
      finalize_channels(x.device(), split.size, sums,
                        FinalizeBackward<Real>{backward, data_or_null<Affine<Real>>(maps)});
      if (!args.x_grad.defined()) return;
      map_channels<T, N>(split, from_batch ? x : grad, from_batch ? grad : Tensor(), maps,
                         args.x_grad);
    });
  }

  void layer_norm(int64_t size, bool centers, const NormForward& args) const override {
    dispatch_pack(size, {args.x, args.weight, args.bias, args.y}, [&]<class T, int N>() {
      using Real = Compute<T>;
      const RowTeams<N> teams(args.x.numel() / size, size);
      launch(args.x.device(), normalize_layers<T, N>, teams.grid(), teams.block(), teams, centers,
             data_or_null<const T>(args.x), data_or_null<const Real>(args.weight),
             data_or_null<const Real>(args.bias), args.eps,
             data_or_null<Statistics>(args.statistics), data_or_null<T>(args.y));
    });
  }

  void layer_norm_backward(int64_t size, bool centers, const NormBackward& args) const override {
    const Tensor& x = args.x;
    const int64_t rows = x.numel() / size;
    dispatch_pack(size, {x, args.y_grad, args.weight, args.x_grad}, [&]<class T, int N>() {
      using Real = Compute<T>;
      if (args.x_grad.defined()) {
        const RowTeams<N> teams(rows, size);
        launch(x.device(), differentiate_layers<T, N>, teams.grid(), teams.block(), teams, centers,
               data_or_null<const T>(x), data_or_null<const T>(args.y_grad),
               data_or_null<const Real>(args.weight),
               data_or_null<const Statistics>(args.statistics), data_or_null<T>(args.x_grad));
      }
      if (!args.weight_grad.defined() && !args.bias_grad.defined()) return;
      const Tensor sums =
          sum_channels<T, N>({rows, size, 1}, x, args.y_grad, Pivot::row_mean, args.statistics);
      finalize_channels(x.device(), size, sums,
                        StoreLayerGradients<Real>{data_or_null<Real>(args.weight_grad),
                                                  data_or_null<Real>(args.bias_grad)});
    });
  }
};

}  // namespace

const NormKernels& norm_kernels() { return immortal<CudaNorm>(); }

}  // namespace spool::detail::cuda
