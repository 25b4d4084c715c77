#pragma once

#include <spool/core/op_scope.h>

namespace spool::detail {

/// Notices, until the end of the scope, whether the calling code takes a tensor that needs a
/// gradient off the tape: by reading its elements, detaching it, or computing with it under NoGrad.
/// What spool's ops do inside themselves does not count.
class TapeWatch final : Inspector {
 public:
  TapeWatch() : outer_(set_inspector(this)) {}
  TapeWatch(const TapeWatch&) = delete;
  TapeWatch& operator=(const TapeWatch&) = delete;
  ~TapeWatch() override { set_inspector(outer_); }

  bool was_left() const { return was_left_; }

 private:
  void inspect(const Tensor& values, Origin origin, TensorList inputs) const override;
  void notice_escape() const override { was_left_ = true; }

  ExposedOps one_by_one_;
  const Inspector* outer_;
  mutable bool was_left_ = false;
};

}  // namespace spool::detail
