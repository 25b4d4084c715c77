// Wide memory accesses, and cheap index arithmetic.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include <spool/core/dispatch.h>

namespace spool::detail::cuda {

/// N neighbours that are loaded or stored as one, from an address aligned to their total size.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T lane[N];
};

/// How many T fill the widest access, of 16 bytes.
template <class T>
inline constexpr int widest_pack = 16 / sizeof(T);

template <int N, class T>
__device__ Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
__device__ void store(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

/// The pack whose lane i is `value(i)`.
template <class T, int N, class Value>
__device__ Pack<T, N> make_pack(const Value& value) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.lane[i] = static_cast<T>(value(i));
  return pack;
}

template <class To, int N, class From>
__device__ Pack<To, N> convert_lanes(const From (&lanes)[N]) {
  return make_pack<To, N>([&](int i) { return lanes[i]; });
}

/// Stores `value(i)` in the i-th of N neighbours.
template <int N, class T, class Value>
__device__ void store_each(T* to, const Value& value) {
  store(to, make_pack<T, N>(value));
}

/// Calls `body<T, N>()` for the T in List whose dtype is `dtype`. N is the widest pack if
/// `is_wide`, and otherwise 1.
template <class List, class Body>
void dispatch_pack(DType dtype, bool is_wide, const Body& body) {
  dispatch<List>(dtype, [&]<class T>() {
    is_wide ? body.template operator()<T, widest_pack<T>>() : body.template operator()<T, 1>();
  });
}

inline bool is_aligned(const void* address, std::int64_t bytes = 16) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

/// Binary search for the last index in [0, count) at which `holds` is true. It must be true at 0,
/// and stay false once it has been false.
template <class Index, class Predicate>
__device__ Index last_where(Index count, const Predicate& holds) {
  Index first = 0;
  while (count > 1) {
    const Index half = count / 2;
    if (holds(first + half)) first += half;
    count -= half;
  }
  return first;
}

/// Divides by a positive number that is known before the launch. Dividends below 2^31 take a
/// multiplication and a shift (Granlund and Montgomery, 1994), and larger ones a real division.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::int64_t divisor) : value_(divisor) {
    if (divisor > INT32_MAX) return;
    while ((std::int64_t{1} << shift_) < divisor) ++shift_;
    magic_ = static_cast<unsigned>((((std::int64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  __host__ __device__ std::int64_t value() const { return value_; }
  /// Both the dividend and the divisor must be below 2^31.
  __device__ int quotient(int dividend) const {
    return static_cast<int>((__umulhi(dividend, magic_) + dividend) >> shift_);
  }
  __device__ std::int64_t quotient(std::int64_t dividend) const {
    return (dividend | value_) <= INT32_MAX ? quotient(static_cast<int>(dividend))
                                            : dividend / value_;
  }
  /// Divides `index`, an int or an int64, in place, and returns the remainder.
  template <class Index>
  __device__ Index take(Index& index) const {
    const Index whole = index;
    index = quotient(whole);
    return whole - index * static_cast<Index>(value_);
  }

 private:
  std::int64_t value_ = 1;
  unsigned magic_ = 1;
  unsigned shift_ = 0;
};

}  // namespace spool::detail::cuda
