#include <spool/core/cpu/simd.h>

#include <cstdint>
#include <limits>

#include <spool/core/cpu/random.h>

#define HWY_TARGET_INCLUDE "spool/core/cpu/random.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#if HWY_TARGET != HWY_SCALAR

constexpr hn::ScalableTag<std::uint64_t> blocks;
constexpr hn::Repartition<std::uint32_t, decltype(blocks)> words;
constexpr std::int64_t lanes = hn::MaxLanes(blocks);
using Wide = hn::Vec<decltype(blocks)>;

/// `philox` of one block in each lane. A word is the low half of its lane, and the high half is
/// never read, which saves masking.
struct Generator {
  HWY_INLINE Generator() {}  // An implicit one would not be compiled for the target.

  HWY_INLINE void start(std::uint64_t draw, Wide block) {
    word[0] = block;
    word[1] = hn::ShiftRight<32>(word[0]);
    word[2] = hn::Set(blocks, draw);
    word[3] = hn::Set(blocks, draw >> 32);
  }

  HWY_INLINE void mix(Wide first_key, Wide second_key) {
    const Wide first = hn::MulEven(hn::BitCast(words, word[0]), hn::Set(words, 0xD2511F53U));
    const Wide second = hn::MulEven(hn::BitCast(words, word[2]), hn::Set(words, 0xCD9E8D57U));
    word[0] = hn::Xor(hn::ShiftRight<32>(second), hn::Xor(word[1], first_key));
    word[2] = hn::Xor(hn::ShiftRight<32>(first), hn::Xor(word[3], second_key));
    word[1] = second;
    word[3] = first;
  }

  /// RandomBits::wide.
  HWY_INLINE Wide wide(std::int64_t half) const {
    const Wide high = hn::ShiftLeft<32>(word[2 * half + 1]);
    return hn::BitCast(blocks,
                       hn::OddEven(hn::BitCast(words, high), hn::BitCast(words, word[2 * half])));
  }

  Wide word[4];
};

/// unit_value of each T's worth of the bits.
template <class T>
HWY_INLINE auto unit_values(Wide bits) {
  constexpr int digits = std::numeric_limits<T>::digits;
  const hn::Repartition<T, decltype(blocks)> reals;
  const auto kept = hn::ShiftRight<8 * sizeof(T) - digits>(
      hn::BitCast(hn::RebindToUnsigned<decltype(reals)>(), bits));
  return hn::Mul(hn::ConvertTo(reals, hn::BitCast(hn::RebindToSigned<decltype(reals)>(), kept)),
                 hn::Set(reals, T(1) / T(std::int64_t{1} << digits)));
}

/// Does a whole number of batches, and returns the first block that is left.
template <class T>
std::int64_t whole_batches(RandomDraw draw, std::int64_t block, std::int64_t end, T* values) {
  const hn::Repartition<T, decltype(blocks)> reals;
  // Each round waits for the one before, so several generators take turns.
  constexpr std::int64_t turns = lanes >= 8 ? 4 : 3;
  const auto probability = hn::Set(reals, static_cast<T>(draw.probability));
  const auto success = hn::Set(reals, static_cast<T>(draw.scale));
  Wide counter = hn::Iota(blocks, block);
  for (; block + turns * lanes <= end; block += turns * lanes) {
    Generator generators[turns];
    for (Generator& generator : generators) {
      generator.start(draw.index, counter);
      counter = hn::Add(counter, hn::Set(blocks, lanes));
    }
    for (std::uint64_t round = 0; round < 10; ++round) {
      const Wide first_key = hn::Set(blocks, draw.seed + round * 0x9E3779B9U);
      const Wide second_key = hn::Set(blocks, (draw.seed >> 32) + round * 0xBB67AE85U);
      for (Generator& generator : generators) generator.mix(first_key, second_key);
    }
    std::uint64_t bits[2 * turns * lanes];
    for (int i = 0; i < turns; ++i) {
      hn::StoreInterleaved2(generators[i].wide(0), generators[i].wide(1), blocks,
                            bits + 2 * lanes * i);
    }
    for (int i = 0; i < 2 * turns; ++i) {
      auto value = unit_values<T>(hn::LoadU(blocks, bits + i * lanes));
      if (draw.kind == RandomDraw::Kind::bernoulli) {
        value = hn::IfThenElseZero(hn::Lt(value, probability), success);
      }
      hn::StoreU(value, reals, values);
      values += hn::Lanes(reals);
    }
  }
  return block;
}

#endif

template <class T>
void uniform_blocks(const RandomDraw& draw, std::int64_t begin, std::int64_t end, T* values) {
  std::int64_t block = begin;
#if HWY_TARGET != HWY_SCALAR
  block = whole_batches(draw, begin, end, values);
#endif
  for (; block < end; ++block)
    random_block(draw, block, values + values_per_block<T> * (block - begin));
}

void uniform_floats(const RandomDraw& draw, std::int64_t begin, std::int64_t end, float* values) {
  uniform_blocks(draw, begin, end, values);
}
void uniform_doubles(const RandomDraw& draw, std::int64_t begin, std::int64_t end, double* values) {
  uniform_blocks(draw, begin, end, values);
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(uniform_floats);
HWY_EXPORT(uniform_doubles);

void cpu::uniform_blocks(const RandomDraw& draw, std::int64_t begin, std::int64_t end,
                         float* values) {
  HWY_DYNAMIC_DISPATCH(uniform_floats)(draw, begin, end, values);
}
void cpu::uniform_blocks(const RandomDraw& draw, std::int64_t begin, std::int64_t end,
                         double* values) {
  HWY_DYNAMIC_DISPATCH(uniform_doubles)(draw, begin, end, values);
}

}  // namespace spool::detail
#endif
