#include <cstdint>

#include <spool/cuda/common/collective.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/core/core.h>

namespace spool::detail::cuda {
namespace {

/// Integer addition is associative, so the order of the blocks does not matter.
__global__ void digest_kernel(unsigned long long* total, Words words, std::uint64_t salt) {
  unsigned long long sum = 0;
  for (auto i = grid_index(); i < words.whole(); i += grid_size()) sum += words.hash(i, salt);
  if (grid_index() == 0) sum += words.hash_of_rest(salt);
  sum = block_reduce(sum);
  if (threadIdx.x == 0) atomicAdd(total, sum);
}

}  // namespace

void CudaCore::digest(const Tensor& total, const Tensor& in, std::uint64_t salt) const {
  const Words words(in);
  launch(in.device(), digest_kernel, blocks_for(words.whole() + 1, std::int64_t{16} * block_size),
         block_size, static_cast<unsigned long long*>(total.raw_data()), words, salt);
}

}  // namespace spool::detail::cuda
