// A loop over each short row of b would end in a mispredicted branch, which costs as much as the
// row's arithmetic. So these loops first copy the rows into a queue, in chunks of a fixed size
// whose surplus the next chunk overwrites. One long loop then takes all that is queued.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include <spool/ops/sparse/cpu/spgemm_loops.h>

#define HWY_TARGET_INCLUDE "spool/ops/sparse/cpu/spgemm_loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using namespace cpu::sparse;

constexpr std::int64_t queue_size = 512;

/// How many entries of a ahead to prefetch the rows of b, whose order the hardware cannot predict.
/// Their offsets are prefetched twice as far ahead.
HWY_INLINE std::int64_t lead_after(const CsrView& a, std::int64_t row) {
  constexpr std::int64_t lead = 16;
  return a.offsets[row + 1] + 2 * lead <= a.entries ? lead : 0;
}

/// to[i] = map(from[i]), for `Count` elements.
template <std::int64_t Count, class T, class Map>
HWY_INLINE void map_chunk(T* to, const T* from, const Map& map) {
  constexpr hn::CappedTag<T, (Count & -Count)> d;
  for (std::int64_t i = 0; i < Count; i += lanes_of<decltype(d)>) {
    hn::StoreU(map(d, hn::LoadU(d, from + i)), d, to + i);
  }
}

template <std::int64_t Count, class T>
HWY_INLINE void copy_chunk(T* to, const T* from) {
  map_chunk<Count>(to, from, [](auto /*d*/, auto x) HWY_ATTR { return x; });
}

/// Adds the words of the rows of b to the set. If it `tracks` the words that it touches, it
/// returns their number.
template <bool queues, bool tracks>
HWY_INLINE std::int64_t insert_rows(const CsrView& a, std::int64_t row, const WordRange* b_rows,
                                    const ColumnWord* b_words, ColumnSet set) {
  constexpr std::int64_t chunk = 12;
  static_assert(chunk <= spgemm_slack);
  ColumnWord queue[queue_size + chunk];
  std::int64_t queued = 0;
  std::int64_t touched = 0;
  const auto insert = [&](ColumnWord word) {
    const std::uint32_t before = set.bitmap[word.number];
    set.bitmap[word.number] = before | word.bits;
    if constexpr (tracks) {
      set.touched[touched] = word.number;
      touched += before == 0 ? 1 : 0;
    }
  };
  const auto drain = [&] {
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < queued; ++i) insert(queue[i]);
    queued = 0;
  };
  const std::int64_t lead = lead_after(a, row);
  const std::int32_t* const last = a.indices + a.offsets[row + 1];
  for (const std::int32_t* k = a.indices + a.offsets[row]; k < last; ++k) {
    __builtin_prefetch(b_rows + k[2 * lead]);
    const ColumnWord* soon = b_words + b_rows[k[lead]].begin;
    __builtin_prefetch(soon);
    auto [begin, end] = b_rows[*k];
    if constexpr (queues) {
      __builtin_prefetch(soon + 8);
      do {
        copy_chunk<2 * chunk>(&queue[queued].number, &b_words[begin].number);
        queued += std::min(end - begin, chunk);
        if (queued >= queue_size) [[unlikely]]
          drain();
        begin += chunk;
      } while (begin < end);
    } else {
      std::for_each(b_words + begin, b_words + end, insert);
    }
  }
  drain();
  return touched;
}

/// The most numbers that rank_sort takes.
constexpr std::int64_t most_ranked = 8 * full_lanes<std::int32_t>;

/// Sorts distinct numbers into `out` by counting those below each, which takes no branch that
/// depends on them. `numbers` needs slack.
HWY_INLINE void rank_sort(std::uint32_t* out, const std::uint32_t* numbers, std::int64_t count) {
  constexpr Full<std::int32_t> d;
  constexpr std::int64_t lanes = full_lanes<std::int32_t>;
  const auto* keys = reinterpret_cast<const std::int32_t*>(numbers);
  std::int32_t ranks[most_ranked + 2 * lanes];
  for (std::int64_t first = 0; first < count; first += 2 * lanes) {
    const auto low = hn::LoadU(d, keys + first);
    const auto high = hn::LoadU(d, keys + first + lanes);
    auto of_low = hn::Zero(d);
    auto of_high = hn::Zero(d);
    for (std::int64_t i = 0; i < count; ++i) {
      // The sign of a difference, shifted across it, is -1 where the key is the smaller.
      const auto key = hn::Set(d, keys[i]);
      of_low = hn::Sub(of_low, hn::ShiftRight<31>(hn::Sub(key, low)));
      of_high = hn::Sub(of_high, hn::ShiftRight<31>(hn::Sub(key, high)));
    }
    hn::StoreU(of_low, d, ranks + first);
    hn::StoreU(of_high, d, ranks + first + lanes);
  }
  // The barrier keeps the compiler from using scatter instructions, which are slower.
  for (std::int64_t i = 0; i < count; ++i) {
    out[ranks[i]] = numbers[i];
    HWY_FENCE;
  }
}

/// Lists the touched words in order by scanning the bitmap, and returns their number.
HWY_NOINLINE std::int64_t scan_touched(ColumnSet set) {
  constexpr Full<std::uint32_t> d;
  std::uint32_t* out = set.touched;
  for_each_portion(d, set.words, [&](auto at) HWY_ATTR {
    const auto is_touched = hn::Ne(at.load(set.bitmap), hn::Zero(d));
    hn::StoreU(hn::Compress(hn::Iota(d, at.offset), is_touched), d, out);
    out += hn::CountTrue(d, is_touched);
  });
  return out - set.touched;
}

/// Lists the columns of a word. Returns the end of the list, past which it needs slack.
HWY_INLINE std::int32_t* list_word(ColumnWord word, std::int32_t* out) {
  const auto first = static_cast<std::int32_t>(word.number * columns_per_word);
  std::int32_t* const end = out + std::popcount(word.bits);
#if HWY_TARGET <= HWY_AVX3
  constexpr Full<std::int32_t> d;
  const auto list_half = [&](std::int32_t* to, int shift) HWY_ATTR {
    const auto columns = hn::Add(hn::Iota(d, shift), hn::Set(d, first)).raw;
    // Highway's Compress zeroes the spare lanes, a form that on AMD waits for the previous one.
    _mm512_storeu_si512(to, _mm512_mask_compress_epi32(columns, word.bits >> shift, columns));
  };
  list_half(out, 0);
  list_half(out + std::popcount(word.bits & 0xffff), 16);
#else
  for (; out < end; out += 4) {
    for (int i = 0; i < 4; ++i, word.bits &= word.bits - 1) {
      out[i] = first | std::countr_zero(word.bits);
    }
  }
#endif
  return end;
}

void list_columns(std::int32_t* out, const std::int32_t* end, const ColumnWord* words) {
  constexpr std::int64_t room = columns_per_word + spgemm_slack;
  while (end - out >= room) {
    __builtin_prefetch(out + 256, 1);
    out = list_word(*words++, out);
  }
  // What follows the list may be another thread's.
  while (out < end) {
    std::int32_t columns[room];
    out = std::copy(columns, list_word(*words++, columns), out);
  }
}

template <bool queues>
RowSize merge_words(const CsrView& a, std::int64_t row, std::int64_t terms, const WordRange* b_rows,
                    const ColumnWord* b_words, ColumnSet set, ColumnWord* out) {
  std::uint32_t ranked[most_ranked];
  const std::uint32_t* numbers = set.touched;
  std::int64_t count = 0;
  if (terms >= set.words) {
    insert_rows<queues, false>(a, row, b_rows, b_words, set);
    count = scan_touched(set);
  } else {
    count = insert_rows<queues, true>(a, row, b_rows, b_words, set);
    if (count > most_ranked) {
      const bool are_few = set.words > 16 * full_lanes<std::uint32_t> * count;
      are_few ? std::sort(set.touched, set.touched + count) : void(scan_touched(set));
    } else if (count > 1) {
      rank_sort(ranked, set.touched, count);
      numbers = ranked;
    }
  }
  std::int64_t columns = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    __builtin_prefetch(out + i + 128, 1);
    const ColumnWord word{numbers[i], std::exchange(set.bitmap[numbers[i]], 0)};
    out[i] = word;
    columns += std::popcount(word.bits);
  }
  return {count, columns};
}

template <bool queues, class T>
void add_terms(T* sums, const TypedCsr<T>& a, std::int64_t row, const TypedCsr<T>& b,
               std::int64_t top) {
  constexpr std::int64_t chunk = 24;
  const std::int64_t* const b_offsets = b.offsets + top;
  const std::int32_t* const b_columns = b.indices;
  const T* const b_values = b.values;
  const std::int64_t b_entries = b.entries;
  std::int32_t columns[queue_size + chunk];
  T terms[queue_size + chunk];
  std::int64_t queued = 0;
  const auto drain = [&] {
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < queued; ++i) sums[columns[i]] += terms[i];
    queued = 0;
  };
  const std::int64_t lead = lead_after(a, row);
  const std::int32_t* const last = a.indices + a.offsets[row + 1];
  const T* scales = a.values + a.offsets[row];
  for (const std::int32_t* k = a.indices + a.offsets[row]; k < last; ++k) {
    __builtin_prefetch(b_offsets + k[2 * lead]);
    const std::int64_t soon = b_offsets[k[lead]];
    for (std::int64_t i = 0; i < (queues ? chunk : 1); i += 16) {
      __builtin_prefetch(b_columns + soon + i);
      __builtin_prefetch(b_values + soon + i);
    }
    const T scale = *scales++;
    std::int64_t f = b_offsets[*k];
    const std::int64_t end = b_offsets[*k + 1];
    if constexpr (!queues) {
      for (; f < end; ++f) sums[b_columns[f]] += scale * b_values[f];
      continue;
    }
    do {
      if (f + chunk <= b_entries) [[likely]] {
        copy_chunk<chunk>(columns + queued, b_columns + f);
        map_chunk<chunk>(terms + queued, b_values + f,
                         [&](auto d, auto x) HWY_ATTR { return hn::Mul(hn::Set(d, scale), x); });
      } else {
        std::copy(b_columns + f, b_columns + end, columns + queued);
        std::transform(b_values + f, b_values + end, terms + queued,
                       [&](T x) { return scale * x; });
      }
      queued += std::min(end - f, chunk);
      if (queued >= queue_size) [[unlikely]]
        drain();
      f += chunk;
    } while (f < end);
  }
  drain();
}

template <bool queues>
constexpr SpgemmLoops loops_for{
    merge_words<queues>, list_columns, {add_terms<queues, float>, add_terms<queues, double>}};
std::array<SpgemmLoops, 2> all_spgemm_loops() { return {loops_for<false>, loops_for<true>}; }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(all_spgemm_loops)
#endif
