#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/kernels.h>

#define HWY_TARGET_INCLUDE "spool/core/cpu/copy_loops.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_halves-inl.h>
#include <spool/core/cpu/simd_transpose-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

template <class Half>
void widen(float* to, const Half* from, int64_t count) {
  int64_t i = 0;
#if SPOOL_HAS_VECTORS
  using simd::Halves;
#pragma GCC unroll 4
  for (; i + Halves::lanes <= count; i += Halves::lanes) {
    hn::StoreU(Halves::load(from + i), Halves::d, to + i);
  }
#endif
  for (; i < count; ++i) to[i] = from[i];
}

template <class Half>
void narrow(Half* to, const float* from, int64_t count) {
  int64_t i = 0;
#if SPOOL_HAS_VECTORS
  using simd::Halves;
  for (; i + 2 * Halves::lanes <= count; i += 2 * Halves::lanes) {
    Halves::store(hn::LoadU(Halves::d, from + i), hn::LoadU(Halves::d, from + i + Halves::lanes),
                  to + i);
  }
#endif
  for (; i < count; ++i) to[i] = Half(from[i]);
}

/// Nearly always nothing else has changed the rounded values, which one comparison shows.
template <class Half>
void refresh(float* master, const Half* rounded, int64_t count) {
  constexpr int64_t tile = 512;
  for (int64_t at = 0; at < count; at += tile) {
    const int64_t length = std::min(tile, count - at);
    Half expected[tile];
    narrow(expected, master + at, length);
    if (std::memcmp(expected, rounded + at, length * sizeof(Half)) == 0) continue;
    for (int64_t i = at; i < at + length; ++i) master[i] = refreshed(master[i], rounded[i]);
  }
}

void stream(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int64_t line = 64;
  constexpr int64_t lead = 2 << 10;
  const hn::ScalableTag<std::uint32_t> d;
  constexpr int64_t vector = hn::MaxLanes(d) * sizeof(std::uint32_t);
  int64_t done = std::min<int64_t>(-reinterpret_cast<std::uintptr_t>(to) % line, bytes);
  std::memcpy(to, from, done);
  for (; done + line <= bytes; done += line) {
    __builtin_prefetch(from + done + lead, 0, 2);
    for (int64_t i = done; i < done + line; i += vector) {
      hn::Stream(hn::LoadU(d, reinterpret_cast<const std::uint32_t*>(from + i)), d,
                 reinterpret_cast<std::uint32_t*>(to + i));
    }
  }
  std::memcpy(to + done, from + done, bytes - done);
  hwy::FlushStream();
}

void reverse(std::byte* to, const std::byte* from, int64_t count, int64_t bytes) {
  const std::byte* end = from + count * bytes;  // Of the pixels that are left.
#if SPOOL_HAS_VECTORS
  // One shuffle reverses the whole pixels among the last 16 bytes. The next store overwrites the
  // rest of its result.
  const hn::Full128<std::uint8_t> d;
  const int64_t step = 16 / bytes * bytes;
  std::uint8_t sources[16] = {};
  for (int64_t i = 0, within = 0; i < 16; ++i, within = within + 1 < bytes ? within + 1 : 0) {
    if (i < step) sources[i] = static_cast<std::uint8_t>(16 - (i - within) - bytes + within);
  }
  const auto order = hn::LoadU(d, sources);
#pragma GCC unroll 4
  for (; end - from >= 16; end -= step, to += step) {
    const auto pixels = hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(end - 16));
    hn::StoreU(hn::TableLookupBytes(pixels, order), d, reinterpret_cast<std::uint8_t*>(to));
  }
#endif
  for (; end != from; end -= bytes, to += bytes) std::memcpy(to, end - bytes, bytes);
}

/// Fills `count` elements, at least a vector's worth, with `vector_at(i)` from each i. The last
/// vector may overlap the one before.
template <class T, class VectorAt>
HWY_INLINE void fill_with(T* to, int64_t count, const VectorAt& vector_at) {
  const hn::ScalableTag<T> d;
  const int64_t last = count - hn::MaxLanes(d);
#pragma GCC unroll 4
  for (int64_t i = 0; i < last; i += hn::MaxLanes(d)) hn::StoreU(vector_at(i), d, to + i);
  hn::StoreU(vector_at(last), d, to + last);
}

#if SPOOL_HAS_VECTORS
template <int stride, class T>
HWY_INLINE void fill_with_every(T* to, const T* from, int64_t count) {
  const hn::ScalableTag<T> d;
  const auto evens = [=](const T* pair) HWY_ATTR {
    return hn::ConcatEven(d, hn::LoadU(d, pair + hn::MaxLanes(d)), hn::LoadU(d, pair));
  };
  fill_with(to, count, [=](int64_t i) HWY_ATTR {
    const T* const start = from + stride * i;
    if constexpr (stride == 2) {
      return evens(start);
    } else if constexpr (stride == 4) {
      return hn::ConcatEven(d, evens(start + 2 * hn::MaxLanes(d)), evens(start));
    } else {
      hn::Vec<decltype(d)> parts[3];
      hn::LoadInterleaved3(d, start, parts[0], parts[1], parts[2]);
      return parts[0];
    }
  });
}
#endif

template <class T>
void gather(void* out, const void* in, int64_t rows, int64_t row_stride, int64_t columns,
            int64_t stride) {
  auto* to = static_cast<T*>(out);
  const auto* from = static_cast<const T*>(in);
  const hn::ScalableTag<T> d;
  constexpr int64_t lanes = hn::MaxLanes(d);
  for (; rows > 0; --rows, to += columns, from += row_stride) {
    if (columns >= lanes && stride == 0) {
      fill_with(to, columns, [value = *from, d](int64_t) HWY_ATTR { return hn::Set(d, value); });
    } else if (columns >= lanes && stride == 1) {
      fill_with(to, columns, [=](int64_t i) HWY_ATTR { return hn::LoadU(d, from + i); });
#if SPOOL_HAS_VECTORS
    } else if (columns >= lanes && stride == -1 && sizeof(T) > 1) {
      if constexpr (sizeof(T) > 1) {  // Not every release of Highway reverses bytes.
        fill_with(to, columns, [=](int64_t i) HWY_ATTR {
          return hn::Reverse(d, hn::LoadU(d, from - i - (lanes - 1)));
        });
      }
    } else if (columns > lanes && stride >= 2 && stride <= 4) {
      // The loads end past their last element, where for the row's last there may be no memory.
      if (stride == 2) fill_with_every<2>(to, from, columns - 1);
      if (stride == 3) fill_with_every<3>(to, from, columns - 1);
      if (stride == 4) fill_with_every<4>(to, from, columns - 1);
      to[columns - 1] = from[stride * (columns - 1)];
#endif
    } else {
      const T* element = from;
      for (T* next = to; next != to + columns; element += stride) *next++ = *element;
    }
  }
}

/// The last square along each side may overlap the one before.
template <class T, class D = hn::ScalableTag<T> >
bool transpose(std::byte* out, int64_t out_pitch, const std::byte* in, int64_t in_pitch,
               int64_t rows, int64_t columns) {
  const D d;
  constexpr int64_t side = hn::MaxLanes(d);
  if (side == 1 || rows < side || columns < side) {
    if constexpr (side * sizeof(T) > 32) {
      return transpose<T, hn::Half<D> >(out, out_pitch, in, in_pitch, rows, columns);
    }
    return false;
  }
  for (int64_t next_row = 0; next_row < rows; next_row += side) {
    const int64_t row = std::min(next_row, rows - side);
    for (int64_t next_column = 0; next_column < columns; next_column += side) {
      const int64_t column = std::min(next_column, columns - side);
      const T* from = reinterpret_cast<const T*>(in) + column * in_pitch + row;
      T* to = reinterpret_cast<T*>(out) + row * out_pitch + column;
      hn::Vec<decltype(d)> square[side];
      simd::load_transposed(d, [=](int i) { return from + i * in_pitch; }, square);
#pragma GCC unroll 16
      for (int i = 0; i < side; ++i) hn::StoreU(square[i], d, to + i * out_pitch);
    }
  }
  return true;
}

void widen_float16(float* to, const Float16* from, int64_t count) { widen(to, from, count); }
void widen_bfloat16(float* to, const BFloat16* from, int64_t count) { widen(to, from, count); }
void narrow_float16(Float16* to, const float* from, int64_t count) { narrow(to, from, count); }
void narrow_bfloat16(BFloat16* to, const float* from, int64_t count) { narrow(to, from, count); }
void refresh_float16(float* to, const Float16* from, int64_t count) { refresh(to, from, count); }
void refresh_bfloat16(float* to, const BFloat16* from, int64_t count) { refresh(to, from, count); }

cpu::StridedCopies strided_copies(int64_t element_size) {
  if (element_size == 1) return {gather<std::uint8_t>, nullptr};
  if (element_size == 2) return {gather<std::uint16_t>, nullptr};
  if (element_size == 4) return {gather<std::uint32_t>, transpose<std::uint32_t>};
  if (element_size == 8) return {gather<std::uint64_t>, transpose<std::uint64_t>};
  return {};
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(widen_float16);
HWY_EXPORT(widen_bfloat16);
HWY_EXPORT(narrow_float16);
HWY_EXPORT(narrow_bfloat16);
HWY_EXPORT(refresh_float16);
HWY_EXPORT(refresh_bfloat16);
HWY_EXPORT(stream);
HWY_EXPORT(reverse);
HWY_EXPORT(strided_copies);

void cpu::convert_run(float* to, const Float16* from, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(widen_float16)(to, from, count);
}
void cpu::convert_run(float* to, const BFloat16* from, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(widen_bfloat16)(to, from, count);
}
void cpu::convert_run(Float16* to, const float* from, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(narrow_float16)(to, from, count);
}
void cpu::convert_run(BFloat16* to, const float* from, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(narrow_bfloat16)(to, from, count);
}

void cpu::refresh_run(float* master, const Float16* rounded, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(refresh_float16)(master, rounded, count);
}
void cpu::refresh_run(float* master, const BFloat16* rounded, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(refresh_bfloat16)(master, rounded, count);
}

void cpu::stream_copy(std::byte* to, const std::byte* from, std::int64_t bytes) {
  HWY_DYNAMIC_DISPATCH(stream)(to, from, bytes);
}

void cpu::reverse_pixels(std::byte* to, const std::byte* from, std::int64_t count,
                         std::int64_t bytes) {
  HWY_DYNAMIC_DISPATCH(reverse)(to, from, count, bytes);
}

cpu::StridedCopies cpu::strided_copies(std::int64_t element_size) {
  return HWY_DYNAMIC_DISPATCH(strided_copies)(element_size);
}

}  // namespace spool::detail
#endif
