#pragma once

#include <mutex>
#include <vector>

#include <spool/autograd/gradient_sum.h>
#include <spool/autograd/node.h>

namespace spool::detail {

/// Where the tape ends, and a tensor's gradient is stored. Any thread may call any member.
class Leaf final : public Node {
 public:
  Leaf() : Node("a leaf", 0) {}
  /// A leaf has no rule.
  void vjp(Backward& /*tape*/) override {}

  /// Adds a pass's gradient, which is not empty, and empties it.
  void accumulate(GradientSum& gradient);
  void clear();

  bool has_gradient();
  bool is_sparse();
  /// These are unset where the test above fails.
  Tensor dense();
  RowSparse sparse();

 private:
  bool has_dense() const { return dense_.defined() || master_.defined(); }
  /// Drops the forms of the gradient that a write to another has made stale.
  void notice_writes();
  void make_dense();
  void start_dense(GradientSum& gradient);
  void add_to_dense(const GradientSum& gradient);

  std::mutex mutex_;
  // Each of these three is absent or the whole gradient. Reading one form makes it from another,
  // and both are then kept until somebody writes to one.
  Tensor dense_;
  /// In float32, for a 16-bit leaf whose gradient has several terms.
  Tensor master_;
  std::vector<RowSparse> sparse_;
  /// The versions of dense_, and of the values of sparse_[0], when the forms last agreed.
  std::uint32_t dense_version_ = 0;
  std::uint32_t sparse_version_ = 0;
};

}  // namespace spool::detail
