#pragma once

#include <cstdint>
#include <set>
#include <string>

#include <spool/core/options.h>
#include <spool/train/distributed/world.h>

namespace spool::distributed {

struct DataParallelOptions {
  ByName by_name = ByName();
  /// Gradients travel in buckets of at least this size. Smaller ones are sent sooner, and larger
  /// ones pay the network's latency less often.
  std::int64_t bucket_bytes = 4 << 20;
};

struct AverageOptions {
  ByName by_name = ByName();
  /// This rank's share of the average, against the other ranks' weights. Where batches differ in
  /// size and the loss is their mean, give the size.
  double weight = 1;
};

/// Keeps the copies of a module on all ranks equal, by giving them all the same gradients. The
/// world and the module must outlive it.
class DataParallel {
 public:
  /// Collective: gives the module rank 0's parameters and buffers.
  DataParallel(World& world, nn::Module& module, const DataParallelOptions& options = {});

  /// Collective: spool::backward(loss), after which each parameter's stored gradient is the average
  /// of the ranks'. Buckets travel while the rest of the pass runs.
  ///
  /// The average covers what was stored before, so to accumulate over several batches, use
  /// spool::backward for all but the last. A rank with no gradient for a parameter counts as zero,
  /// and if none has one, none is stored. A gradient that is row-sparse on all ranks stays so.
  /// Now and then it compares the ranks' parameters, and throws if they have drifted apart. Once
  /// that or the pass has thrown on one rank, the job can only end.
  void backward(const Tensor& loss, const AverageOptions& options = {});

 private:
  World& world_;
  const nn::Module& module_;
  DataParallelOptions options_;
  /// The parameters whose latest gradient was row-sparse on some rank. They get no bucket.
  std::set<std::string> sparse_;
  std::uint64_t steps_ = 0;
};

}  // namespace spool::distributed
