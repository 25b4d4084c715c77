// Gradient bucketing: all-reduces gradients while a backward pass is still producing them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <spool/train/distributed/group.h>

namespace spool::detail {

/// Packs tensors into flat buffers. Each is sent when it and all before it are full, so all ranks
/// send in one order, whatever order their tensors came in. Use it inside Group::collective.
class Buckets {
 public:
  Buckets(Group& group, std::int64_t bucket_bytes) : group_(group), bucket_bytes_(bucket_bytes) {}

  /// Makes a place for a tensor like `model`, and returns its number. Call it before any `put`.
  std::size_t reserve(const Tensor& model);
  /// Fills a place with `values` times `scale`, or with zeros if `values` is unset. Once per place.
  void put(std::size_t place, const Tensor& values, double scale);
  /// Waits for the sums. Every place has been filled.
  void finish();
  /// After finish: the sum for a place, as a view, in its wire dtype.
  Tensor sum(std::size_t place) const;

 private:
  struct Bucket {
    DType dtype;
    Device device;
    std::int64_t size = 0;
    std::size_t unfilled = 0;
    Tensor values = Tensor();
  };
  struct Place {
    std::size_t bucket;
    std::int64_t offset;
    Shape shape;
  };

  Group& group_;
  std::int64_t bucket_bytes_;
  std::vector<Bucket> buckets_;
  std::vector<Place> places_;
  std::size_t sent_ = 0;
};

}  // namespace spool::detail
