#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/prefetch.h>
#include <spool/core/dispatch.h>
#include <spool/core/kernels.h>
#include <spool/ops/optim/detail/kernels.h>

#define HWY_TARGET_INCLUDE "spool/ops/optim/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_vector-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include <spool/ops/optim/detail/steps-inl.h>

template <class Real>
struct Arrays {
  Real* values;
  const Real* gradient;
  Real* first;
  Real* second;
};

template <class D, class Step, class Real>
HWY_INLINE void update_lanes(D d, const Step& step, const Arrays<Real>& arrays, std::int64_t i) {
  using V = simd::Vector<D>;
  V w = hn::LoadU(d, arrays.values + i);
  V first = arrays.first != nullptr ? hn::LoadU(d, arrays.first + i) : hn::Zero(d);
  V second = arrays.second != nullptr ? hn::LoadU(d, arrays.second + i) : hn::Zero(d);
  update(step, w, V(hn::LoadU(d, arrays.gradient + i)), first, second);
  // The average of a dead unit's gradient decays to a subnormal number and sticks there, which
  // makes every later step many times slower on some processors.
  first = choose(abs(first) < std::numeric_limits<Real>::min(), 0, first);
  hn::StoreU(w.raw, d, arrays.values + i);
  if (arrays.first != nullptr) hn::StoreU(first.raw, d, arrays.first + i);
  if (arrays.second != nullptr) hn::StoreU(second.raw, d, arrays.second + i);
}

/// The arguments are copies, so that the compiler knows that the stores do not alias them.
template <class Step, class Real>
void update_run(const Step step, const Arrays<Real> arrays, std::int64_t count) {
  const hn::ScalableTag<Real> d;
  const std::int64_t lanes = hn::Lanes(d);
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) update_lanes(d, step, arrays, i);
  for (; i < count; ++i) update_lanes(hn::CappedTag<Real, 1>(), step, arrays, i);
}

/// Updates the elements [begin, end) of one parameter. Their gradient starts `shift` further on.
template <class T, class Step>
void update_range(const Step& step, const ParameterUpdate& update, std::int64_t begin,
                  std::int64_t end, std::int64_t shift = 0) {
  using Real = Compute<T>;
  T* const values = static_cast<T*>(update.values);
  const T* const gradient = static_cast<const T*>(update.gradient);
  const auto average = [&](int which, std::int64_t offset) {
    Real* const start = static_cast<Real*>(update.averages[which]);
    return start != nullptr ? start + offset : nullptr;
  };
  if constexpr (!HalfPrecision<T>) {
    update_run(
        step,
        Arrays<T>{values + begin, gradient + (begin + shift), average(0, begin), average(1, begin)},
        end - begin);
  } else {
    constexpr std::int64_t tile = 512;
    float wide_gradient[tile];
    for (std::int64_t at = begin; at < end; at += tile) {
      const std::int64_t count = std::min(tile, end - at);
      float* const master = update.master + at;
      cpu::refresh_run(master, values + at, count);
      cpu::convert_run(wide_gradient, gradient + (at + shift), count);
      update_run(step, Arrays<float>{master, wide_gradient, average(0, at), average(1, at)}, count);
      cpu::convert_run(values + at, master, count);
    }
  }
}

/// Shares out the elements of all the arrays, laid end to end, so that small ones keep the threads
/// busy too. Each thread calls its own copy of `body(array, begin, end)`.
template <class Array, class Body>
void for_each_range(std::span<const Array> arrays, std::int64_t cost, const Body& shared_body) {
  std::int64_t count = 0;
  for (const Array& array : arrays) count += array.count;
  parallel_for(count, cost, [&](std::int64_t begin, std::int64_t end) {
    Body body = shared_body;
    for (auto array = arrays.begin(); end > 0; ++array) {
      if (begin < array->count) {
        body(*array, std::max<std::int64_t>(begin, 0), std::min(end, array->count));
      }
      begin -= array->count;
      end -= array->count;
    }
  });
}

/// Applies the entries [begin, end) of a row-sparse gradient.
template <class Rule>
void update_rows(DType dtype, const RowUpdate& update, const Rule& rule, std::int64_t begin,
                 std::int64_t end) {
  dispatch<Floats>(dtype, [&]<class T>() {
    const auto step = rule.template at<Compute<T>>(update.arrays.step);
    const ParameterUpdate& arrays = update.arrays;
    for (std::int64_t i = begin; i < end; ++i) {
      // The rows are scattered through a table that seldom fits the cache.
      if (const std::int64_t ahead = i + 8; ahead < end && update.firsts[ahead] == ahead) {
        const std::int64_t later = update.rows[ahead] * update.width;
        cpu::prefetch_row(static_cast<const T*>(arrays.values) + later, update.width);
        for (const void* kept :
             {arrays.averages[0], arrays.averages[1], static_cast<void*>(arrays.master)}) {
          if (kept == nullptr) continue;
          cpu::prefetch_row(static_cast<const Compute<T>*>(kept) + later, update.width);
        }
      }
      if (update.firsts[i] != i) continue;
      const std::int64_t start = update.rows[i] * update.width;
      update_range<T>(step, update.arrays, start, start + update.width, i * update.width - start);
    }
  });
}

/// An element takes about `cost` simple operations.
template <class Rule>
void update_all(const Updates& updates, const Rule& rule, std::int64_t cost) {
  dispatch<Floats>(updates.dtype, [&]<class T>() {
    auto body = [steps = StepCache<Compute<T>, Rule>(rule)](
                    const ParameterUpdate& update, std::int64_t begin, std::int64_t end) mutable {
      update_range<T>(steps.at(update.step), update, begin, end);
    };
    for_each_range(updates.parameters, cost, body);
  });
  for (const RowUpdate& update : updates.by_rows) {
    parallel_for(update.arrays.count / update.width, cost * update.width,
                 [&](std::int64_t begin, std::int64_t end) {
                   update_rows(updates.dtype, update, rule, begin, end);
                 });
  }
}

/// Returns whether all the results are finite. The loop has no branch, so that it is vectorised.
template <class T>
bool multiply_run(T* values, std::int64_t count, Compute<T> factor) {
  int overflows = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const Compute<T> product = Compute<T>(values[i]) * factor;
    overflows |= int{!std::isfinite(product)};
    values[i] = T(product);
  }
  return overflows == 0;
}

struct CpuOptim final : OptimKernels {
  void sgd(const Updates& updates, const SgdRule& rule) const override {
    update_all(updates, rule, 1);
  }
  void adam(const Updates& updates, const AdamRule& rule) const override {
    update_all(updates, rule, 2);
  }
  void unscale(const Unscaling& work) const override {
    std::atomic<bool> has_overflowed = false;
    dispatch<Floats>(work.dtype, [&]<class T>() {
      const Compute<T> factor = 1 / Compute<T>(*work.scale);
      for_each_range(work.gradients, 1, [&](const ScaledGradient& gradient, auto begin, auto end) {
        T* const first = static_cast<T*>(gradient.values) + begin;
        if (!multiply_run(first, end - begin, factor)) has_overflowed = true;
      });
    });
    if (has_overflowed) *work.has_overflowed = true;
  }
  void find_firsts(const Tensor& firsts, const Tensor& rows,
                   std::int64_t /*row_count*/) const override {
    std::int64_t* const out = firsts.data<std::int64_t>();
    const std::int64_t* const row = rows.data<std::int64_t>();
    // A hash table with linear probing, of the first entry for each row. It is at most half full.
    const int bits = std::bit_width(static_cast<std::uint64_t>(rows.numel())) + 1;
    std::vector<std::int64_t> table(std::size_t{1} << bits, -1);
    for (std::int64_t i = 0; i < rows.numel(); ++i) {
      std::size_t slot = hash_word(row[i], 0) >> (64 - bits);
      while (table[slot] >= 0 && row[table[slot]] != row[i]) slot = (slot + 1) & (table.size() - 1);
      if (table[slot] < 0) table[slot] = i;
      out[i] = table[slot];
    }
  }
};

const OptimKernels& optim_kernels() { return immortal<CpuOptim>(); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(optim_kernels)
#endif
