// Tells whether two runs of some code met the same values, without keeping the values.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include <spool/core/tensor.h>

namespace spool::detail {

/// A 64-bit hash of a sequence of words, texts and tensors. Only value() waits for a GPU.
class Digest {
 public:
  Digest() = default;
  explicit Digest(const Tensor& x) { add(x); }
  Digest(Digest&&) = default;
  Digest& operator=(Digest&&) = default;

  void add(std::uint64_t word);
  void add(std::string_view text);
  /// Its dtype, its shape and the bits of its elements.
  void add(const Tensor& x);
  /// One that is complete.
  void add(const Digest& other);

  std::uint64_t value() const;

 private:
  class Total;

  std::uint64_t on_host_ = 0;
  std::vector<std::shared_ptr<const Total>> on_gpus_;
  /// Whether the last of those is this digest's own to add to.
  bool owns_last_ = false;
};

/// Declares that other code may write to x's storage from now on.
void mark_shared(const Tensor& x);
/// For a tensor that the tape saved before that call: whether its storage has changed since.
bool changed_since_shared(const Tensor& x);

}  // namespace spool::detail
