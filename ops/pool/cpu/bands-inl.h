// How the stencils cut their results into bands of rows, read the input of one, and write it.
//
// Highway compiles a file once for each target, hence the toggling include guard.
#if defined(SPOOL_POOL_BANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_POOL_BANDS_INL_H
#undef SPOOL_POOL_BANDS_INL_H
#else
#define SPOOL_POOL_BANDS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/vectors-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::bands {

using namespace cpu;
using namespace simd;
using std::int64_t;

using Values = hn::Vec<Full<float>>;
using Integers = hn::Vec<Full<std::int32_t>>;
inline constexpr Full<float> df;
inline constexpr Full<std::int32_t> di;
inline constexpr int64_t lanes = full_lanes<float>;
inline constexpr int64_t line = 64 / sizeof(float);
/// Vectors reach at most this far past either end of a row.
inline constexpr int64_t margin = 4 * lanes;

inline bool suits_stencil(const PoolGeometry& pool, DType dtype) {
  const auto& [depth, height, width] = pool.axes;
  const auto is_dilated = [](const WindowAxis& axis) { return axis.dilation > 1; };
  // Rows should nearly fill a vector. A band needs several to repay its set-up, all in the cache.
  const bool suits_bands =
      4 * width.output >= 3 * lanes && height.output >= 4 && width.input <= 8192;
  return dtype == DType::float32 && pool.inner() == 1 && !pool.adaptive && suits_bands &&
         std::ranges::none_of(pool.axes, is_dilated) && depth.kernel <= 3 &&
         (width.kernel == 2 || width.kernel == 3) && height.kernel == width.kernel &&
         width.stride <= 2 && height.stride == width.stride;
}

/// Calls `body<Kernel, Stride>()` with those of `axis`.
template <class Body>
auto with_window(const WindowAxis& axis, const Body& body) {
  if (axis.kernel == 2)
    return axis.stride == 1 ? body.template operator()<2, 1>() : body.template operator()<2, 2>();
  return axis.stride == 1 ? body.template operator()<3, 1>() : body.template operator()<3, 2>();
}

HWY_INLINE Integers broadcast(int64_t n) { return hn::Set(di, static_cast<std::int32_t>(n)); }

/// Keeps `vector` in a register. GCC would repeat its load or broadcast for each use, and on Zen 5
/// a load is slow if it is masked or crosses cache lines.
template <class V>
HWY_INLINE V in_register(V vector) {
#if HWY_TARGET == HWY_AVX3
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

/// Which `positions` lie in [0, size).
HWY_INLINE auto within(Integers positions, int64_t size) {
  return hn::RebindMask(
      df, hn::And(hn::Gt(positions, broadcast(-1)), hn::Lt(positions, broadcast(size))));
}

/// The divisors of the windows along one axis, with a margin on both sides.
class Divisors {
 public:
  explicit Divisors(const AxisSpans& windows) : padded_(windows.size() + 2 * margin, 1) {
    for (int64_t i = 0; i < windows.size(); ++i)
      padded_[margin + i] = static_cast<float>(windows[i].divisor);
  }
  const float* data() const { return padded_.data() + margin; }

 private:
  std::vector<float> padded_;
};

/// Some rows of one slice of a result.
struct Band {
  int64_t plane;
  int64_t z;
  Interval rows;
};

/// The input of a band: the same rows of neighbouring slices, each with a readable margin.
template <class T>
struct Block {
  const T* data;
  int64_t slice_pitch;
  int64_t row_pitch;
  Interval rows;

  HWY_INLINE bool has(int64_t y) const { return y >= rows.begin && y < rows.end; }
  HWY_INLINE const T* row(int64_t slice, int64_t y) const {
    return data + slice * slice_pitch + (y - rows.begin) * row_pitch;
  }
};

/// The sizes of a tensor's planes, cells or windows.
class Volume {
 public:
  Volume(const PoolGeometry& pool, int64_t WindowAxis::* size)
      : planes_(pool.outer()),
        depth_(pool.axes[0].*size),
        height_(pool.axes[1].*size),
        width_(pool.axes[2].*size) {}

  int64_t offset(int64_t plane, int64_t z, int64_t y) const {
    return ((plane * depth_ + z) * height_ + y) * width_;
  }

  /// Those of `rows` that exist. At the ends of the tensor, which has no margin, they are copied
  /// to `spare`.
  template <class T>
  Block<T> block(const T* tensor, int64_t plane, const Span& slices, Interval rows,
                 std::vector<T>& spare) const {
    rows = {std::clamp<int64_t>(rows.begin, 0, height_), std::clamp<int64_t>(rows.end, 0, height_)};
    const int64_t begin = offset(plane, slices.first, rows.begin);
    const int64_t end = offset(plane, slices.first + slices.count - 1, rows.end);
    const Block<T> in_place{tensor + begin, height_ * width_, width_, rows};
    if (begin >= margin && end + margin <= offset(planes_, 0, 0)) return in_place;
    const int64_t length = rows.size() * width_;
    spare.resize(slices.count * length + 2 * margin);
    for (int64_t i = 0; i < slices.count; ++i)
      std::copy_n(in_place.row(i, rows.begin), length, &spare[margin + i * length]);
    return {&spare[margin], length, width_, rows};
  }

 private:
  int64_t planes_;
  int64_t depth_;
  int64_t height_;
  int64_t width_;
};

/// A result in bands. Depth varies fastest, since the cache can keep the rows that neighbouring
/// slices share, but not whole slices.
class Banding {
 public:
  /// A row of the result stands for `cells_per_row` cells.
  Banding(int64_t planes, int64_t depth, int64_t height, int64_t cells_per_row)
      : planes_(planes),
        depth_(depth),
        height_(height),
        per_slice_(ceil_div(height, std::max(cells_per_band / cells_per_row, fewest_rows))),
        rows_(ceil_div(height, per_slice_)),
        lead_(ceil_div(cells_per_band / 2, rows_ * cells_per_row)) {}

  int64_t size() const { return planes_ * per_slice_ * depth_; }
  int64_t most_rows() const { return rows_; }
  /// How many bands ahead to prefetch.
  int64_t lead() const { return lead_; }
  Band operator[](int64_t index) const {
    const int64_t first = index / depth_ % per_slice_ * rows_;
    return {index / depth_ / per_slice_, index % depth_, {first, std::min(first + rows_, height_)}};
  }

 private:
  /// A band should fit in the L1 cache, and be much taller than the rows that it shares.
  static constexpr int64_t cells_per_band = 4096;
  static constexpr int64_t fewest_rows = 8;

  int64_t planes_;
  int64_t depth_;
  int64_t height_;
  int64_t per_slice_;
  int64_t rows_;
  int64_t lead_;
};

/// What is left to stream out of a finished band. `to` starts a cache line.
struct Backlog {
  float* to = nullptr;
  const float* from = nullptr;
  int64_t size = 0;

  /// Streams `Count` elements, rounded up to whole lines, if there are so many.
  template <int64_t Count>
  HWY_INLINE void advance() {
    constexpr int64_t step = (Count + line - 1) / line * line;
    if (size < step) return;
    for (int64_t i = 0; i < step; i += lanes) hn::Stream(hn::LoadU(df, from + i), df, to + i);
    *this = {to + step, from + step, size - step};
  }
};

/// One thread's writes. If it streams, bands are built in two buffers by turns, and each is
/// streamed out a little at a time while the next is computed.
class BandWriter {
 public:
  BandWriter(bool streams, int64_t largest_band) {
    if (!streams) return;
    const int64_t pitch = ceil_div(largest_band, line) * line;
    memory_ = allocate({2 * pitch}, DType::float32, Device::cpu());
    buffer_ = memory_.data<float>();
    other_ = buffer_ + pitch;
  }

  /// `compute(place, backlog)` writes the band at `place`, and returns what it left of the backlog.
  template <class Compute>
  void write(float* to, int64_t size, const Compute& compute) {
    backlog_ = compute(buffer_ != nullptr ? buffer_ : to, backlog_);
    if (buffer_ == nullptr) return;
    clear_backlog();
    const auto head =
        std::min<int64_t>(-reinterpret_cast<std::uintptr_t>(to) / sizeof(float) % line, size);
    std::copy_n(buffer_, head, to);
    backlog_ = {to + head, buffer_ + head, size - head};
    std::swap(buffer_, other_);
  }

  void finish() {
    if (buffer_ == nullptr) return;
    clear_backlog();
    hwy::FlushStream();
  }

 private:
  void clear_backlog() const {
    if (backlog_.size > 0) stream_out(backlog_.to, backlog_.from, backlog_.size * sizeof(float));
  }

  Tensor memory_;
  float* buffer_ = nullptr;
  float* other_ = nullptr;
  Backlog backlog_;
};

}  // namespace spool::detail::HWY_NAMESPACE::bands
HWY_AFTER_NAMESPACE();

#endif
