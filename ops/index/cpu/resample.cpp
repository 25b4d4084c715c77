// SpMM along the middle axis of [outer, size, inner]. Vectors run along the inner axis. Where that
// is short, as it is along an image's width, a group of lines is transposed to lengthen it.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/index/cpu/resample.h>

#define HWY_TARGET_INCLUDE "spool/ops/index/cpu/resample.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_halves-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

template <class T>
struct Matrix {
  explicit Matrix(const CsrMap& csr)
      : starts(csr.starts.data<int64_t>()),
        sources(csr.sources.data<int64_t>()),
        weights(csr.weights.data<T>()) {}

  const int64_t* starts;
  const int64_t* sources;
  const T* weights;
};

/// `count` neighbouring vectors of one row of the result.
template <int count, class D, class T>
HWY_INLINE void sum_terms(D d, Matrix<T> map, int64_t row, T* out, const T* in, int64_t inner) {
  constexpr int64_t lanes = hn::MaxLanes(D());
  hn::Vec<D> sums[count];
  for (auto& sum : sums) sum = hn::Zero(d);
  for (int64_t j = map.starts[row]; j < map.starts[row + 1]; ++j) {
    const T* const source = in + map.sources[j] * inner;
    for (int i = 0; i < count; ++i) {
      sums[i] = hn::MulAdd(hn::Set(d, map.weights[j]), hn::LoadU(d, source + i * lanes), sums[i]);
    }
  }
  for (int i = 0; i < count; ++i) hn::StoreU(sums[i], d, out + i * lanes);
}

/// The rows [begin, end) of one line, in vectors of at most `most_lanes`. The last vector of a row
/// may overlap the one before.
template <class T, std::size_t most_lanes = hn::MaxLanes(hn::ScalableTag<T>())>
void map_rows(Matrix<T> map, int64_t begin, int64_t end, T* out, const T* in, int64_t inner) {
  const hn::CappedTag<T, most_lanes> d;
  constexpr int64_t lanes = most_lanes;
  if constexpr (lanes > 1) {
    if (inner < lanes) return map_rows<T, most_lanes / 2>(map, begin, end, out, in, inner);
  }
  for (int64_t row = begin; row < end; ++row) {
    T* const to = out + row * inner;
    int64_t i = 0;
    for (; i + 4 * lanes <= inner; i += 4 * lanes) sum_terms<4>(d, map, row, to + i, in + i, inner);
    for (; i < inner; i += lanes) {
      const int64_t at = std::min(i, inner - lanes);
      sum_terms<1>(d, map, row, to + at, in + at, inner);
    }
  }
}

#if SPOOL_HAS_VECTORS

/// map_rows for 16-bit floats, whose rows hold at least two vectors. The sums are in float32.
template <class Half>
void map_rows_of_halves(Matrix<float> map, int64_t begin, int64_t end, Half* out, const Half* in,
                        int64_t inner) {
  using simd::Halves;
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t i = 0; i < inner; i += 2 * Halves::lanes) {
      const int64_t at = std::min(i, inner - 2 * Halves::lanes);
      auto first = hn::Zero(Halves::d);
      auto second = first;
      for (int64_t j = map.starts[row]; j < map.starts[row + 1]; ++j) {
        const Half* const source = in + map.sources[j] * inner + at;
        const auto weight = hn::Set(Halves::d, map.weights[j]);
        first = hn::MulAdd(weight, Halves::load(source), first);
        second = hn::MulAdd(weight, Halves::load(source + Halves::lanes), second);
      }
      Halves::store(first, second, out + row * inner + at);
    }
  }
}

#endif

/// Calls `kernel`, which is like map_rows, on all the lines from `first_line` on, in parallel.
template <class T, class Kernel>
void map_lines(Kernel kernel, T* values, const T* table, const CsrMap& csr, const Lookup lookup,
               int64_t first_line) {
  const Matrix<Compute<T>> map(csr);
  const int64_t count = lookup.count;
  const int64_t inner = lookup.inner;
  const int64_t terms = csr.sources.numel() / count + 1;
  const int64_t done = first_line * count;
  parallel_for(lookup.outer * count - done, inner * terms, [&](int64_t begin, int64_t end) {
    for (int64_t line = (done + begin) / count; line * count < done + end; ++line) {
      const int64_t first = line * count - done;
      kernel(map, std::max<int64_t>(begin - first, 0), std::min(end - first, count),
             values + line * count * inner, table + line * lookup.size * inner, inner);
    }
  });
}

/// out[rows, columns] from in[columns, rows].
template <class T>
void transpose(T* out, const T* in, int64_t rows, int64_t columns) {
  const cpu::StridedCopies copies = cpu::strided_copies(sizeof(T));
  if (!copies.transpose(reinterpret_cast<std::byte*>(out), columns,
                        reinterpret_cast<const std::byte*>(in), rows, rows, columns)) {
    copies.gather(out, in, rows, 1, columns, rows);
  }
}

template <class T>
void resample_as(T* values, const T* table, const CsrMap& csr, const Lookup lookup) {
  const Matrix<T> map(csr);
  const int64_t count = lookup.count;
  const int64_t inner = lookup.inner;
  const int64_t in_line = lookup.size * inner;
  const int64_t out_line = count * inner;

  constexpr int64_t group = 16;
  // Transposing reads every cell, which a map that skips most of them does not repay.
  const bool transposes = inner < 8 && lookup.size <= 4 * csr.sources.numel();
  const int64_t groups = transposes ? lookup.outer / group : 0;
  parallel_for(groups, group * (in_line + out_line), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Tensor scratch = allocate({group * (in_line + out_line)}, dtype_of<T>, Device::cpu());
    T* const in = scratch.data<T>();
    T* const out = in + group * in_line;
    for (int64_t line = begin * group; line < end * group; line += group) {
      transpose(in, table + line * in_line, in_line, group);
      map_rows(map, 0, count, out, in, inner * group);
      transpose(values + line * out_line, out, group, out_line);
    }
  });
  map_lines(map_rows<T>, values, table, csr, lookup, groups * group);
}

void resample(const Tensor& values, const Tensor& table, const CsrMap& map, const Lookup& lookup) {
  if (is_half(table.dtype())) {
#if SPOOL_HAS_VECTORS
    if (lookup.inner >= 2 * simd::Halves::lanes) {
      return dispatch<Types<Float16, BFloat16>>(table.dtype(), [&]<class T>() {
        map_lines(map_rows_of_halves<T>, values.data<T>(), table.data<T>(), map, lookup, 0);
      });
    }
#endif
    const Tensor wide = allocate(values.shape(), DType::float32, values.device());
    resample(wide, packed(table, DType::float32), map, lookup);
    return copy(values, wide);
  }
  dispatch<NativeFloats>(table.dtype(), [&]<class T>() {
    resample_as(values.data<T>(), table.data<T>(), map, lookup);
  });
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(resample);

void cpu::resample(const Tensor& values, const Tensor& table, const CsrMap& map,
                   const Lookup& lookup) {
  HWY_DYNAMIC_DISPATCH(resample)(values, table, map, lookup);
}

}  // namespace spool::detail
#endif
