// Reductions. A team of threads folds each slice; where that would leave the GPU idle, slices are
// cut into parts, and a second launch folds the parts' totals.
#include <cmath>
#include <cstdint>

#include <spool/core/raw.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/scan.h>
#include <spool/cuda/common/summation.h>
#include <spool/cuda/common/teams.h>
#include <spool/cuda/softmax/normalizer.h>
#include <spool/ops/reduce/detail/reducers.h>
#include <spool/ops/reduce/detail/shifted_sum.h>

namespace spool::detail::cuda {
namespace {

template <class Reducer>
struct FoldArguments {
  using Total = typename Reducer::Total;

  Reducer reducer;
  const typename Reducer::Input* x;  ///< Null in a second launch, which reads `parts` instead.
  const double* centers;
  Total* parts;  ///< [slices, gridDim.y of the first launch]
  Results results;
};

/// Folds this member's share of its slice.
template <class Reducer, class T>
__device__ auto fold_share(const Reducer& reducer, const Member<block_size>& member, const T* x,
                           double center) {
  auto total = reducer.identity;
  member.for_each(x, [&]<int N>(std::int64_t position, const Pack<T, N>& pack) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      total = reducer.merge(total, reducer.lift(pack.lane[i], position + i, center));
    }
  });
  return total;
}

template <class T>
__device__ Wide<T> fold_share(const SumReducer<T>& /*reducer*/, const Member<block_size>& member,
                              const T* x, double /*center*/) {
  Wide<T> sum = 0;
  sum_widely<T>([&]<class Number>(Number total) {
    member.for_each(x, [&]<int N>(std::int64_t /*position*/, const Pack<T, N>& pack) {
#pragma unroll
      for (const T term : pack.lane) total += Number(Compute<T>(term));
      total = renormalized(total);
    });
    sum = static_cast<Wide<T>>(total);
    return is_in_range(total);
  });
  return sum;
}

template <class T>
__device__ double fold_share(const SquaresReducer<T>& /*reducer*/, const Member<block_size>& member,
                             const T* x, double center) {
  double sum = 0;
  sum_widely<T>([&]<class Number>(Number /*zero*/) {
    const Number shift(-center);
    ProductSum<Number> squares;
    member.for_each(x, [&]<int N>(std::int64_t /*position*/, const Pack<T, N>& pack) {
#pragma unroll
      for (const T term : pack.lane) {
        const Number deviation = renormalized(Number(Compute<T>(term)) + shift);
        squares.add(deviation, deviation);
      }
      squares.renormalize();
    });
    sum = squares.value();
    return squares.in_range();
  });
  return sum;
}

template <class Reducer>
__global__ void fold_kernel(const __grid_constant__ Teams<> teams,
                            const __grid_constant__ FoldArguments<Reducer> args) {
  using Total = typename Reducer::Total;
  const Reducer& reducer = args.reducer;
  teams.for_each_slice([&](const Member<block_size>& member) {
    Total total = reducer.identity;
    if (args.x != nullptr) {
      const double center = args.centers != nullptr ? args.centers[member.slice] : 0;
      total = fold_share(reducer, member, args.x, center);
    } else {
      for (auto part = member.begin + member.rank; part < member.end; part += member.team_size) {
        total = reducer.merge(total, args.parts[member.offset_of(part)]);
      }
    }
    total = member.reduce(total, [&](Total a, Total b) { return reducer.merge(a, b); });
    if (!member.is_leader) return;
    if (gridDim.y > 1) {
      args.parts[member.slice * gridDim.y + blockIdx.y] = total;
    } else {
      args.results.set(member.slice, reducer, total);
    }
  });
}

/// Cuts the slices if they are too few to fill the GPU. Returns the number of parts.
template <int LargestBlock>
std::int64_t cut_to_fill(Teams<LargestBlock>& teams, Device device) {
  return teams.cut(std::int64_t{16} * multiprocessor_count(device), /*least_loads=*/16);
}

/// The teams of a second launch, which read `parts` totals for each slice.
Teams<> mergers_of(const void* totals, std::int64_t slices, std::int64_t parts) {
  // An element size of 16 bytes makes the members read one total at a time.
  return {slab_of({slices, parts, 1}), 16, {totals}};
}

template <class Reducer>
void reduce_slab(const Reducer& reducer, const FoldTask& task, const Tensor& out, const Tensor& x,
                 const Slab& slab) {
  using Total = typename Reducer::Total;
  constexpr std::int64_t total_bytes = sizeof(Total);
  const Device device = x.device();
  FoldArguments<Reducer> args{.reducer = reducer,
                              .x = static_cast<const typename Reducer::Input*>(x.raw_data()),
                              .centers = data_or_null<double>(task.centers),
                              .parts = nullptr,
                              .results = Results(task.fold, out, x)};
  Teams<> teams(slab, size_of(x.dtype()), {args.x});
  const std::int64_t parts = cut_to_fill(teams, device);
  if (parts == 1) {
    launch(device, fold_kernel<Reducer>, teams.grid(), teams.block(), teams, args);
    return;
  }
  const Tensor totals = allocate({out.numel(), parts, total_bytes}, DType::uint8, device);
  args.parts = static_cast<Total*>(totals.raw_data());
  launch(device, fold_kernel<Reducer>, teams.grid(), teams.block(), teams, args);
  args.x = nullptr;
  const Teams<> mergers = mergers_of(args.parts, out.numel(), parts);
  launch(device, fold_kernel<Reducer>, mergers.grid(), mergers.block(), mergers, args);
}

template <class T>
struct LogSumExpArrays {
  T* y;
  T* shifts;
  T* excesses;
  ShiftedSum* parts;  ///< [slices, gridDim.y of the first launch]

  __device__ void set(std::int64_t slice, T shift, T excess) const {
    y[slice] = log1p(excess) + shift;
    shifts[slice] = shift;
    excesses[slice] = excess;
  }
};

template <class T>
__global__ void __launch_bounds__(largest_team)
    log_sum_exp_kernel(const __grid_constant__ SliceTeams teams, LogSumExpArrays<T> out,
                       const T* x) {
  teams.for_each_slice([&](const SliceMember& member) {
    const Normalizer<T> found = normalizer_of</*HasFinitePeak=*/true>(member, x);
    if (!member.is_leader) return;
    if (gridDim.y > 1) {
      out.parts[member.slice * gridDim.y + blockIdx.y] = {found.peak, found.excess};
    } else {
      out.set(member.slice, found.peak, found.excess);
    }
  });
}

template <class T>
__global__ void merge_shifted_sums_kernel(const __grid_constant__ Teams<> teams,
                                          LogSumExpArrays<T> out) {
  teams.for_each_slice([&](const Member<block_size>& member) {
    auto total = ShiftedSum::none<T>();
    for (auto part = member.begin + member.rank; part < member.end; part += member.team_size) {
      total = total + out.parts[member.offset_of(part)];
    }
    total = member.reduce(total);
    if (!member.is_leader) return;
    out.set(member.slice, static_cast<T>(total.shift), static_cast<T>(total.excess));
  });
}

template <class T>
void log_sum_exp_as(const LogSumExpResults& out, const Tensor& x, const AxisSplit& split) {
  const Device device = x.device();
  SliceTeams teams(slab_of(split), sizeof(T), {x.raw_data()});
  const std::int64_t parts = cut_to_fill(teams, device);
  const Tensor totals =
      parts > 1 ? allocate({out.y.numel(), parts, 2}, DType::float64, device) : Tensor();
  const LogSumExpArrays<T> arrays{out.y.data<T>(), out.shift.data<T>(), out.excess.data<T>(),
                                  data_or_null<ShiftedSum>(totals)};
  launch(device, log_sum_exp_kernel<T>, teams.grid(), teams.block(), teams, arrays, x.data<T>());
  if (parts == 1) return;
  const Teams<> mergers = mergers_of(arrays.parts, out.y.numel(), parts);
  launch(device, merge_shifted_sums_kernel<T>, mergers.grid(), mergers.block(), mergers, arrays);
}

struct CudaReduce final : ReduceKernels {
  void reduce(const FoldTask& task, const Tensor& out, const Tensor& x,
              const Slab& slab) const override {
    dispatch_reducer<Floats>(
        task, x.dtype(), [&](const auto& reducer) { reduce_slab(reducer, task, out, x, slab); });
  }

  void cumsum(const Tensor& out, const Tensor& x, const AxisSplit& split, bool exclusive,
              bool reverse) const override {
    running_sums(out, x, split, exclusive, reverse);
  }

  void log_sum_exp(const LogSumExpResults& out, const Tensor& x,
                   const AxisSplit& split) const override {
    dispatch<NativeFloats>(x.dtype(), [&]<class T>() { log_sum_exp_as<T>(out, x, split); });
  }
};

}  // namespace

const ReduceKernels& reduce_kernels() { return immortal<CudaReduce>(); }

}  // namespace spool::detail::cuda
