// The kernels that tensors and the tape themselves need.
//
// Rules for every family's kernels: the op has checked the arguments and allocated the outputs;
// all tensors are on one device; work is queued on its current stream; nothing is recorded; and
// the same input gives the same bits.
#pragma once

#include <spool/core/backend.h>
#include <spool/core/philox.h>
#include <spool/core/portable.h>
#include <spool/core/scalar.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// What CoreKernels::refresh makes of one element. Comparing bits tells -0 from 0.
template <class Half>
SPOOL_HOST_DEVICE float refreshed(float master, Half rounded) {
  return Half(master).bits == rounded.bits ? master : static_cast<float>(rounded);
}

/// SplitMix64's output function, of a word and a key.
SPOOL_HOST_DEVICE constexpr std::uint64_t hash_word(std::uint64_t word, std::uint64_t key) {
  std::uint64_t x = word + key * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

/// The bytes of a contiguous tensor that is aligned to 8, as the terms of CoreKernels::digest.
struct Words {
  explicit Words(const Tensor& x) : data(x.raw_data()), bytes(x.numel() * size_of(x.dtype())) {}

  SPOOL_HOST_DEVICE std::int64_t whole() const { return bytes / 8; }
  SPOOL_HOST_DEVICE std::uint64_t hash(std::int64_t i, std::uint64_t salt) const {
    return hash_word(static_cast<const std::uint64_t*>(data)[i], salt + i);
  }
  /// Of the bytes after the last whole word.
  SPOOL_HOST_DEVICE std::uint64_t hash_of_rest(std::uint64_t salt) const {
    std::uint64_t rest = 0;
    for (std::int64_t i = 8 * whole(); i < bytes; ++i) {
      rest = rest << 8 | static_cast<const std::uint8_t*>(data)[i];
    }
    return hash_word(rest, salt + whole());
  }

  const void* data;
  std::int64_t bytes;
};

/// No `out` is empty, or has two elements at one address. Any dtype and strides unless stated.
struct CoreKernels {
  virtual ~CoreKernels() = default;

  virtual void fill(const Tensor& out, const Scalar& value) const = 0;
  /// out = convert(in). Equal shapes, no overlap. Here alone, `in` may have negative strides.
  virtual void copy(const Tensor& out, const Tensor& in) const = 0;
  /// out += in. Equal shapes, no overlap. `out` has the differentiable dtype of `in`, or its
  /// compute dtype.
  virtual void add(const Tensor& out, const Tensor& in) const = 0;
  /// master = rounded, wherever the float32 `master` does not round to the 16-bit `rounded`.
  virtual void refresh(const Tensor& master, const Tensor& rounded) const = 0;
  /// out[rows[i]] += values[i], in an order that depends only on `rows`. All are contiguous and
  /// not empty; `rows` is int64 and in range; `out` has the differentiable dtype of `values`.
  virtual void add_rows(const Tensor& out, const Tensor& rows, const Tensor& values) const = 0;
  /// Adds the hashes of all the Words of `in` to the uint64 scalar `total`.
  virtual void digest(const Tensor& total, const Tensor& in, std::uint64_t salt) const = 0;
  /// out[i] = start + i * step. `out` is contiguous, and int64 or float64.
  virtual void sequence(const Tensor& out, const Scalar& start, const Scalar& step) const = 0;
  /// Fills a contiguous `out` from random_block.
  virtual void random(const Tensor& out, const RandomDraw& draw) const = 0;
};

}  // namespace spool::detail
