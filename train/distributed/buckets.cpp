#include <spool/train/distributed/buckets.h>

#include <algorithm>

#include <spool/core/layout.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/detail/kernels.h>

namespace spool::detail {

std::size_t Buckets::reserve(const Tensor& model) {
  const DType dtype = wire_dtype(model.dtype());
  auto bucket = std::find_if(buckets_.rbegin(), buckets_.rend(), [&](const Bucket& other) {
    return other.dtype == dtype && other.device == model.device();
  });
  if (bucket == buckets_.rend() || bucket->size * size_of(dtype) >= bucket_bytes_) {
    buckets_.push_back({dtype, model.device()});
    bucket = buckets_.rbegin();
  }
  places_.push_back(
      {static_cast<std::size_t>(&*bucket - buckets_.data()), bucket->size, model.shape()});
  bucket->size += model.numel();
  ++bucket->unfilled;
  return places_.size() - 1;
}

void Buckets::put(std::size_t place, const Tensor& values, double scale) {
  const OpScope scope("fill bucket");
  Bucket& bucket = buckets_[places_[place].bucket];
  if (!bucket.values.defined())
    bucket.values = allocate({bucket.size}, bucket.dtype, bucket.device);
  const Tensor part = sum(place);
  // A scale of 0 must give 0 even for NaN, which is the mean loss of an empty batch.
  if (!values.defined() || scale == 0) {
    fill(part, 0);
  } else if (part.numel() > 0) {
    backend(bucket.device)
        .elementwise.map(function_of<fn::Multiply>, bucket.dtype, part,
                         {packed(values, bucket.dtype), scale});
  }
  --bucket.unfilled;

  for (; sent_ < buckets_.size() && buckets_[sent_].unfilled == 0; ++sent_) {
    const Bucket& full = buckets_[sent_];
    if (full.size == 0) continue;
    group_.transport(full.device).start_all_reduce(as_reals(full.values), distributed::Reduce::sum);
  }
}

void Buckets::finish() {
  const OpScope scope("wait for buckets");
  for (const Bucket& bucket : buckets_) group_.transport(bucket.device).finish();
}

Tensor Buckets::sum(std::size_t place) const {
  const auto& [bucket, offset, shape] = places_[place];
  return view(buckets_[bucket].values, shape, contiguous_strides(shape), offset);
}

}  // namespace spool::detail
