// Sorting rows. A short row gets a bitonic sort in shared memory. The top k of a long row come from
// a tournament, in which each piece of the row sends its best k to the next round. A full sort of
// long rows uses the radix sort.
#include <algorithm>
#include <cstdint>

#include <spool/core/raw.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/common/sort.h>
#include <spool/cuda/index/order.h>
#include <spool/ops/index/detail/sort_key.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

/// How many elements a block sorts at once.
constexpr int most_slots = 2048;

/// Cuts the entrants of each row into pieces, and keeps the first `count` of each piece in order.
struct Round {
  Round(int64_t row_count, int64_t entrant_count, int64_t wanted)
      : rows(row_count),
        entrants(entrant_count),
        count(wanted),
        width(lanes_for(entrants, most_slots)),
        slots(std::max(width, 2 * block_size)),
        pieces(ceil_div(entrants, width)),
        winners((pieces - 1) * count + std::min(count, entrants - (pieces - 1) * width)) {}

  int64_t rows;
  int64_t entrants;
  int64_t count;
  int width;  ///< Of a piece; a power of two.
  int slots;  ///< Of a block, which takes several pieces if they are short.
  int64_t pieces;
  int64_t winners;
};

/// Batcher's bitonic network, on each run of `width` among a block's `slots` keys.
template <class Key>
__device__ void sort_runs(Key* keys, int* origins, int slots, int width) {
  for (int merged = 2; merged <= width; merged *= 2) {
    for (int distance = merged / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (int pair = static_cast<int>(threadIdx.x); pair < slots / 2; pair += block_size) {
        const int low = 2 * pair - (pair & (distance - 1));
        // Mirroring the first step of a merge lets every comparison put the lesser key first.
        const int high = low ^ (2 * distance == merged ? merged - 1 : distance);
        const Key key = keys[low];
        const int origin = origins[low];
        if (key > keys[high] || (key == keys[high] && origin > origins[high])) {
          keys[low] = keys[high];
          keys[high] = key;
          origins[low] = origins[high];
          origins[high] = origin;
        }
      }
    }
  }
  __syncthreads();
}

/// `entrants` holds positions in the rows of x. It is null in the first round, which takes them
/// all.
template <class T>
__global__ void round_kernel(Round round, const T* x, int64_t size, bool descending,
                             const int64_t* entrants, int64_t* winners) {
  __shared__ SortKey<T> keys[most_slots];
  __shared__ int origins[most_slots];
  const int64_t per_block = round.slots / round.width;
  for (int64_t first = blockIdx.x * per_block; first < round.rows * round.pieces;
       first += gridDim.x * per_block) {
    const auto for_each_slot = [&](const auto& visit) {
      for (int slot = static_cast<int>(threadIdx.x); slot < round.slots; slot += block_size) {
        const int64_t piece = first + slot / round.width;
        const int64_t row = piece / round.pieces;
        visit(slot, row, piece - row * round.pieces, slot % round.width);
      }
    };
    // Negative for the padding, which has the last key and the last origins, and so stays last.
    const auto position_of = [&](int64_t row, int64_t piece, int place) -> int64_t {
      const int64_t entrant = piece * round.width + place;
      if (row >= round.rows || entrant >= round.entrants) return -1;
      return entrants != nullptr ? entrants[row * round.entrants + entrant] : entrant;
    };
    for_each_slot([&](int slot, int64_t row, int64_t piece, int place) {
      const int64_t position = position_of(row, piece, place);
      keys[slot] = position < 0 ? ~SortKey<T>{0} : sort_key(x[row * size + position], descending);
      origins[slot] = place;
    });
    sort_runs(keys, origins, round.slots, round.width);
    for_each_slot([&](int slot, int64_t row, int64_t piece, int place) {
      const int64_t position = place < round.count ? position_of(row, piece, origins[slot]) : -1;
      if (position >= 0) winners[row * round.winners + piece * round.count + place] = position;
    });
  }
}

template <class T>
void hold_tournament(const Tensor& positions, const Tensor& x, bool descending) {
  const int64_t size = x.size(1);
  for (Tensor entrants; !entrants.is(positions);) {
    const Round round(x.size(0), entrants.defined() ? entrants.size(1) : size, positions.size(1));
    const Tensor winners =
        round.pieces == 1 ? positions : allocate({round.rows, round.winners}, positions);
    launch(x.device(), round_kernel<T>,
           blocks_for(round.rows * round.pieces, round.slots / round.width), block_size, round,
           x.data<T>(), size, descending, data_or_null<int64_t>(entrants), winners.data<int64_t>());
    entrants = winners;
  }
}

/// Writes a key for each element of x, taken in `order` unless that is null: the row in the high 32
/// bits, and in the low 32 the bits of sort_key from `shift` up.
template <class T>
__global__ void key_kernel(int64_t* keys, int64_t total, const T* x, Divisor size, bool descending,
                           int shift, const int64_t* order) {
  for (auto i = grid_index(); i < total; i += grid_size()) {
    const T value = x[order != nullptr ? order[i] : i];
    keys[i] = size.quotient(i) << 32 | static_cast<unsigned>(sort_key(value, descending) >> shift);
  }
}

/// Composes the permutations `earlier`, which may be null, and `last` into positions within rows.
__global__ void position_kernel(int64_t* positions, int64_t total, Divisor count, int64_t size,
                                const int64_t* earlier, const int64_t* last) {
  for (auto i = grid_index(); i < total; i += grid_size()) {
    int64_t row = i;
    const int64_t place = count.take(row);
    const int64_t listed = last[row * size + place];
    positions[i] = (earlier != nullptr ? earlier[listed] : listed) - row * size;
  }
}

template <class T>
void sort_by_radix(const Tensor& positions, const Tensor& x, bool descending) {
  const auto sort_by_half = [&](int shift, const Tensor& earlier) {
    const Tensor keys = allocate({x.numel()}, positions);
    launch(x.device(), key_kernel<T>, blocks_for(x.numel()), block_size, keys.data<int64_t>(),
           x.numel(), x.data<T>(), Divisor(x.size(1)), descending, shift,
           data_or_null<int64_t>(earlier));
    return sorted_order(keys, x.size(0) << 32);
  };
  constexpr bool is_wide = sizeof(T) == 8;
  const Tensor earlier = is_wide ? sort_by_half(0, {}) : Tensor();
  const Tensor last = sort_by_half(is_wide ? 32 : 0, earlier);
  launch(x.device(), position_kernel, blocks_for(positions.numel()), block_size,
         positions.data<int64_t>(), positions.numel(), Divisor(positions.size(1)), x.size(1),
         data_or_null<int64_t>(earlier), last.data<int64_t>());
}

}  // namespace

void order_rows(const Tensor& positions, const Tensor& x, bool descending) {
  dispatch<SortedTypes>(x.dtype(), [&]<class T>() {
    if (x.size(1) <= most_slots || positions.size(1) <= most_slots / 4) {
      hold_tournament<T>(positions, x, descending);
    } else {
      sort_by_radix<T>(positions, x, descending);
    }
  });
}

}  // namespace spool::detail::cuda
