#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/crowded_rows.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/radix_sort.h>
#include <spool/core/cpu/random.h>
#include <spool/core/cpu/walk.h>
#include <spool/core/deferred.h>
#include <spool/core/dispatch.h>
#include <spool/core/kernels.h>
#include <spool/core/layout.h>

namespace spool::detail::cpu {
namespace {

struct Assign {
  template <class To, class From>
  void operator()(To& out, From in) const {
    out = convert<To>(in);
  }
};

struct Accumulate {
  template <class To, class From>
  void operator()(To& out, From in) const {
    out = To(Compute<To>(out) + Compute<From>(in));
  }
};

struct Refresh {
  template <HalfPrecision T>
  void operator()(float& master, T rounded) const {
    master = refreshed(master, rounded);
  }
};

/// The RunKernel for out = Op()(out, in), with loops that vectorise for the common steps.
template <class To, class From, class Op>
void run(std::byte* out_bytes, std::int64_t out_step, const std::byte* in_bytes,
         std::int64_t in_step, std::int64_t count) {
  To* __restrict out = reinterpret_cast<To*>(out_bytes);
  const From* __restrict in = reinterpret_cast<const From*>(in_bytes);
  if (out_step == 1 && in_step == 1) {
    if constexpr (std::same_as<Op, Assign> && requires { convert_run(out, in, count); }) {
      convert_run(out, in, count);
    } else if constexpr (std::same_as<Op, Refresh>) {
      refresh_run(out, in, count);
    } else if constexpr (std::same_as<To, From> && std::same_as<Op, Assign>) {
      std::memcpy(out, in, count * sizeof(To));
    } else {
      for (std::int64_t i = 0; i < count; ++i) Op()(out[i], in[i]);
    }
  } else if (std::same_as<To, From> && out_step == 1 && in_step == 0) {
    for (std::int64_t i = 0; i < count; ++i) Op()(out[i], in[0]);
  } else if (std::same_as<To, From> && out_step == 1 && in_step == -1) {
    for (std::int64_t i = 0; i < count; ++i) Op()(out[i], in[-i]);
  } else if (std::same_as<To, From> && out_step == 1 && in_step == 2) {
    for (std::int64_t i = 0; i < count; ++i) Op()(out[i], in[2 * i]);
  } else if (std::same_as<To, From>) {
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < count; ++i) Op()(out[i * out_step], in[i * in_step]);
  } else {
    for (std::int64_t i = 0; i < count; ++i) Op()(out[i * out_step], in[i * in_step]);
  }
}

RunKernel copy_kernel(DType to, DType from) {
  RunKernel kernel = nullptr;
  if (to == from) {
    dispatch_size(to, [&]<class T>() { kernel = run<T, T, Assign>; });
    return kernel;
  }
  dispatch<AllTypes>(to, [&]<class To>() {
    dispatch<AllTypes>(from, [&]<class From>() {
      if constexpr (!std::same_as<To, From>) kernel = run<To, From, Assign>;
    });
  });
  return kernel;
}

RunKernel add_kernel(DType to, DType from) {
  RunKernel kernel = nullptr;
  dispatch<Differentiables>(from, [&]<class T>() {
    kernel = to == from ? run<T, T, Accumulate> : run<Compute<T>, T, Accumulate>;
  });
  return kernel;
}

/// add_rows for a 16-bit float, whose running sum would stall: each row is rounded only once.
template <HalfPrecision T>
void add_half_rows(T* out, const std::int64_t* targets, const T* values, std::int64_t count,
                   std::int64_t width) {
  using Item = Keyed<std::uint64_t>;
  const SortedItems<Item> sorted(count, [=](std::int64_t i) {
    return Item{static_cast<std::uint64_t>(targets[i]), static_cast<std::uint64_t>(i)};
  });
  const Item* const items = sorted.data();
  // A thread takes the rows whose first term is in its range.
  parallel_for(count, 4 * width, [&](std::int64_t next, std::int64_t end) {
    while (next > 0 && next < end && items[next].key == items[next - 1].key) ++next;
    std::vector<float> sum(width);
    while (next < end) {
      const std::uint64_t target = items[next].key;
      T* row = out + target * width;
      for (std::int64_t i = 0; i < width; ++i) sum[i] = static_cast<float>(row[i]);
      for (; next < count && items[next].key == target; ++next) {
        const T* part = values + items[next].position * width;
        for (std::int64_t i = 0; i < width; ++i) sum[i] += static_cast<float>(part[i]);
      }
      for (std::int64_t i = 0; i < width; ++i) row[i] = T(sum[i]);
    }
  });
}

template <class T>
void add_short_rows(T* out, const std::int64_t* targets, const T* values, std::int64_t count,
                    std::int64_t width) {
  for (std::int64_t column = 0; column < width; ++column) {
    for (std::int64_t i = 0; i < count; ++i) {
      out[targets[i] * width + column] += values[i * width + column];
    }
  }
}

/// The blocks of a draw whose 16-bit values are those of float32, rounded.
template <HalfPrecision T>
void rounded_blocks(const RandomDraw& draw, std::int64_t begin, std::int64_t end, T* values) {
  constexpr std::int64_t tile = 384;
  float wide[tile * values_per_block<T>];
  for (std::int64_t block = begin; block < end; block += tile) {
    const std::int64_t count = std::min(tile, end - block);
    uniform_blocks(draw, block, block + count, wide);
    convert_run(values + (block - begin) * values_per_block<T>, wide, count * values_per_block<T>);
  }
}

struct HostKernels final : CoreKernels {
  void fill(const Tensor& out, const Scalar& value) const override {
    alignas(16) std::byte element[16] = {};
    dispatch<AllTypes>(out.dtype(), [&]<class T>() {
      const T converted = scalar_as<T>(value);
      std::memcpy(element, &converted, sizeof converted);
    });
    if (constexpr std::byte zeros[16] = {};
        out.is_contiguous() && std::ranges::equal(element, zeros)) {
      const std::int64_t size = size_of(out.dtype());
      return parallel_for(out.numel(), 1, [=, to = elements_of(out)](auto begin, auto end) {
        std::memset(to + begin * size, 0, (end - begin) * size);
      });
    }
    const RunKernel kernel = copy_kernel(out.dtype(), out.dtype());
    if (out.is_contiguous() && out.numel() <= work_per_thread) {
      kernel(elements_of(out), 1, element, 0, out.numel());
    } else {
      walk(out, Source{element, out.dtype(), Strides::filled(out.rank(), 0)}, kernel);
    }
  }

  void copy(const Tensor& out, const Tensor& in) const override {
    const RunKernel kernel = copy_kernel(out.dtype(), in.dtype());
    if (out.dtype() == in.dtype()) return walk_copying(out, in, kernel);
    walk(out, in, kernel);
  }

  void add(const Tensor& out, const Tensor& in) const override {
    walk(out, in, add_kernel(out.dtype(), in.dtype()));
  }

  void refresh(const Tensor& master, const Tensor& rounded) const override {
    dispatch<Types<Float16, BFloat16>>(
        rounded.dtype(), [&]<class T>() { walk(master, rounded, run<float, T, Refresh>); });
  }

  void add_rows(const Tensor& out, const Tensor& rows, const Tensor& values) const override {
    const RunKernel kernel = add_kernel(out.dtype(), out.dtype());
    const std::int64_t height = out.shape()[0];
    const std::int64_t width = out.numel() / height;
    const std::int64_t row_bytes = width * size_of(out.dtype());
    const std::int64_t* targets = rows.data<std::int64_t>();
    if (size_of(out.dtype()) == 2) {
      return dispatch<Types<Float16, BFloat16>>(out.dtype(), [&]<class T>() {
        add_half_rows(out.data<T>(), targets, values.data<T>(), rows.numel(), width);
      });
    }
    const auto target = [targets](std::int64_t i) { return targets[i]; };
    if (repays_sorting(height, width, rows.numel())) {
      return dispatch<NativeFloats>(real_dtype(out.dtype()), [&]<class T>() {
        sort_and_add_rows(static_cast<T*>(out.raw_data()), row_bytes / sizeof(T),
                          static_cast<const T*>(values.raw_data()), rows.numel(), target);
      });
    }
    if (is_single_precision(out.dtype()) &&
        try_add_crowded_rows(static_cast<float*>(out.raw_data()), height, row_bytes / sizeof(float),
                             static_cast<const float*>(values.raw_data()), rows.numel(), target)) {
      return;
    }
    // Deciding which thread owns a row would take longer than adding one this short.
    if (width < 4 && is_floating(out.dtype())) {
      return dispatch<NativeFloats>(out.dtype(), [&]<class T>() {
        add_short_rows(out.data<T>(), targets, values.data<T>(), rows.numel(), width);
      });
    }
    std::byte* const to = elements_of(out);
    const std::byte* const from = elements_of(values);
    // Threads are few here. Each owns some rows of `out` and reads the whole list, so each sum
    // keeps its order.
    const std::int64_t parts = std::min(height, ceil_div(values.numel(), work_per_thread));
    parallel_for(parts, work_per_thread, [&](std::int64_t begin, std::int64_t end) {
      const std::int64_t first = begin * ceil_div(height, parts);
      const std::int64_t limit = end * ceil_div(height, parts);
      for (std::int64_t i = 0; i < rows.numel(); ++i) {
        if (targets[i] < first || targets[i] >= limit) continue;
        kernel(to + targets[i] * row_bytes, 1, from + i * row_bytes, 1, width);
      }
    });
  }

  void digest(const Tensor& total, const Tensor& in, std::uint64_t salt) const override {
    const Words words(in);
    std::atomic<std::uint64_t> sum = words.hash_of_rest(salt);
    parallel_for(words.whole(), 4, [&](std::int64_t begin, std::int64_t end) {
      std::uint64_t part = 0;
      for (std::int64_t i = begin; i < end; ++i) part += words.hash(i, salt);
      sum += part;
    });
    *total.data<std::uint64_t>() += sum;
  }

  void sequence(const Tensor& out, const Scalar& start, const Scalar& step) const override {
    dispatch<Types<std::int64_t, double>>(out.dtype(), [&]<class T>() {
      // A product may pass the range of int64 where the sum does not, so integers wrap.
      using Arithmetic = std::conditional_t<std::integral<T>, std::uint64_t, T>;
      const auto first = scalar_as<Arithmetic>(start);
      const auto stride = scalar_as<Arithmetic>(step);
      T* values = out.data<T>();
      parallel_for_each(out.numel(), 1, [&](std::int64_t i) {
        values[i] = static_cast<T>(first + static_cast<Arithmetic>(i) * stride);
      });
    });
  }

  void random(const Tensor& out, const RandomDraw& draw) const override {
    dispatch<Join<Floats, Types<std::int64_t>>>(out.dtype(), [&]<class T>() {
      constexpr int lanes = values_per_block<T>;
      constexpr std::int64_t block_cost = 32;
      T* values = out.data<T>();
      const std::int64_t whole = out.numel() / lanes;
      parallel_for(whole, block_cost, [values, draw](std::int64_t begin, std::int64_t end) {
        if constexpr (std::floating_point<T>) {
          if (draw.kind != RandomDraw::Kind::normal)
            return uniform_blocks(draw, begin, end, values + lanes * begin);
        } else if constexpr (HalfPrecision<T>) {
          if (draw.kind == RandomDraw::Kind::bernoulli)
            return rounded_blocks(draw, begin, end, values + lanes * begin);
        }
        for (std::int64_t i = begin; i < end; ++i) random_block(draw, i, values + i * lanes);
      });
      T tail[lanes];
      random_block(draw, whole, tail);
      std::copy_n(tail, out.numel() % lanes, values + whole * lanes);
    });
  }
};

}  // namespace

const CoreKernels& core_kernels() { return immortal<HostKernels>(); }

}  // namespace spool::detail::cpu
