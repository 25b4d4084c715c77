// The alpha and beta recursions, which are serial in time: a block takes one sample's frames.
//
// Position i of the lattice pairs label i with the blank before it. The backward sweep is the
// forward one with labels and frames both reversed, and runs beside it in a block of its own.
#pragma once

#include <cstdint>

#include <spool/cuda/ctc/scaled.h>
#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail::cuda {

template <class T>
struct alignas(16) StatePair {
  Scaled<T> blank;
  Scaled<T> label;
};

/// The device memory through which the loss's kernels hand on their results.
template <class T>
struct Lattices {
  CtcTargetRows targets;
  std::int64_t batch;
  std::int64_t frames;
  bool from_logits;
  T* losses;
  CtcNormalizer<T>* normalizers;  ///< [B, T]
  Scaled<T>* emissions;           ///< [B, T, most_slots]: exp(score - peak).
  /// [B, 2, T, longest + 1]: what enters each position from the frames before it, and from those
  /// after it, in each sweep's own order and only within the band. Null if there is no gradient.
  StatePair<T>* entries;

  __host__ __device__ int directions() const { return entries != nullptr ? 2 : 1; }
  __device__ Scaled<T>* emissions_at(std::int64_t b, std::int64_t t) const {
    return emissions + (b * frames + t) * targets.most_slots;
  }
  __device__ StatePair<T>* entries_at(std::int64_t b, int direction, std::int64_t step) const {
    return entries + ((b * 2 + direction) * frames + step) * (targets.longest + 1);
  }
};

/// From the normalizers and emissions, writes the losses and entries.
template <class T>
void sweep(Device device, const Lattices<T>& lattices);

}  // namespace spool::detail::cuda
