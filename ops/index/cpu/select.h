// Top-k selection on the calling thread.
#pragma once

#include <cstdint>
#include <tuple>

#include <spool/core/cpu/radix_sort.h>

namespace spool::detail::cpu {

/// An element's sort key and its position.
using Ranked = Keyed<std::uint64_t>;

/// How many items of scratch it takes to select `count` elements.
constexpr std::int64_t selection_room(std::int64_t count) { return 4 * count + 256; }

/// Returns the first `count`, in stable order, of the elements [begin, end) of `row`. They are at
/// least one and at most half of them. The result lies within `scratch`.
template <class T>
using Select = const Ranked* (*)(Ranked* scratch, const T* row, std::int64_t begin,
                                 std::int64_t end, std::int64_t count, bool descending);

/// For each of SortedTypes.
using Selections =
    std::tuple<Select<float>, Select<double>, Select<std::int64_t>, Select<std::uint64_t>>;

/// The loops for the best instruction set that this processor has.
Selections selections();

}  // namespace spool::detail::cpu
