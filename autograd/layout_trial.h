// Lets gradcheck choose the memory layout of the tensors that custom ops receive.
#pragma once

#include <cstdint>

#include <spool/core/tensor.h>

namespace spool::detail {

/// Which tensors may have strides. Custom ops receive all others contiguous.
enum class Strided : std::uint8_t { nothing, inputs, gradients };

/// Sets the layouts on this thread until the end of the scope. Every tensor that a custom op then
/// receives is followed by enough memory that reading it as if it were contiguous stays in bounds.
class LayoutTrial {
 public:
  [[nodiscard]] explicit LayoutTrial(Strided strided);
  LayoutTrial(const LayoutTrial&) = delete;
  LayoutTrial& operator=(const LayoutTrial&) = delete;
  ~LayoutTrial();

  static bool is_running();
  /// What a custom op receives in place of x. Outside a trial, that is x.
  static Tensor input(const Tensor& x);
  static Tensor gradient(const Tensor& x);

 private:
  Strided strided_;
  const LayoutTrial* outer_;
};

/// A recorded copy of x with gaps between its elements and between its rows.
Tensor with_gaps(const Tensor& x);

}  // namespace spool::detail
