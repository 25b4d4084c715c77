#pragma once

#include <utility>

#include <spool/core/digest.h>
#include <spool/core/scalar.h>

namespace spool::detail {

/// While one exists, it hashes what its thread records, so that two runs of a function can be
/// compared: the ops, the values of their constant operands, and how often each operand has been
/// written to.
class Fingerprint {
 public:
  Fingerprint() : outer_(std::exchange(innermost, this)) {}
  Fingerprint(const Fingerprint&) = delete;
  Fingerprint& operator=(const Fingerprint&) = delete;
  ~Fingerprint() { innermost = outer_; }

  /// This thread's innermost, or null.
  static Fingerprint* current() { return innermost; }

  /// An op, and then its inputs, its number operands and the tensors that it saves.
  void add_op(const char* name) { digest.add(name); }
  void add_input(const Tensor& x);
  void add_number(const Scalar& number);
  void add_saved(const Tensor& x);

  Digest digest;

 private:
  [[gnu::tls_model("initial-exec")]] static constinit inline thread_local Fingerprint* innermost =
      nullptr;

  Fingerprint* outer_;
};

}  // namespace spool::detail
