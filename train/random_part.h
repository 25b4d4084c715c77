// The random state in a checkpoint. docs/checkpoints.md describes its tensors.
#pragma once

#include <cstdint>
#include <vector>

#include <spool/core/random_state.h>
#include <spool/io/tensor_map.h>

namespace spool::detail {

class RandomPart {
 public:
  /// This process's state and, in a distributed job, the other ranks'.
  static TensorMap state();

  /// Throws an InvalidArgument unless state() could have given `state`.
  explicit RandomPart(const TensorMap& state);
  /// Gives this rank its own state back.
  void restore() const;

 private:
  RandomState of_writer_;
  std::int64_t writer_ = 0;
  std::vector<RandomState> of_ranks_;
};

}  // namespace spool::detail
