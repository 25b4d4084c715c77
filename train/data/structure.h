// How `copy_to` and `batch` see into an element.
//
// They know tensors, sparse matrices, tuples, pairs, maps, and the like. To support a type of
// your own, give it one function, which argument-dependent lookup must find:
//
//   struct Example {
//     Tensor image, label;
//     friend auto fields(Example& e) { return std::tie(e.image, e.label); }
//   };
#pragma once

#include <concepts>
#include <cstddef>
#include <map>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <spool/core/tensor.h>
#include <spool/ops/create/create.h>
#include <spool/ops/sparse/csr.h>

namespace spool::data {

/// What `padded_batch` makes of a tensor.
struct Padded {
  Tensor values;   ///< [batch, the largest size on each axis...]
  Tensor lengths;  ///< int64 [batch]: the sizes of the first axis before padding; 1 for a scalar.

  friend auto fields(Padded& padded) { return std::tie(padded.values, padded.lengths); }
};

namespace detail {

template <class T>
concept HasFields = requires(T& value) { fields(value); };
template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };
template <class T>
concept MapLike = requires { typename T::mapped_type; };
template <class T>
concept Plain = std::is_arithmetic_v<T> || std::is_enum_v<T> || Element<T> ||
                std::convertible_to<const T&, std::string_view>;

/// The parts of an element that `copy_to` moves between devices.
struct DeviceParts {
  std::vector<Tensor*> tensors;
  std::vector<CsrMatrix*> matrices;
  std::vector<CsrPattern*> patterns;
};

template <class T>
void find_device_parts(T& value, DeviceParts& found) {
  const auto search = [&](auto&... parts) { (find_device_parts(parts, found), ...); };
  if constexpr (std::same_as<T, Tensor>) {
    found.tensors.push_back(&value);
  } else if constexpr (std::same_as<T, CsrMatrix>) {
    found.matrices.push_back(&value);
  } else if constexpr (std::same_as<T, CsrPattern>) {
    found.patterns.push_back(&value);
  } else if constexpr (HasFields<T>) {
    std::apply(search, fields(value));
  } else if constexpr (TupleLike<T>) {
    std::apply(search, value);
  } else if constexpr (MapLike<T>) {
    for (auto& entry : value) search(entry.second);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) search(*value);
  } else if constexpr (requires { value.begin(), value.end(); }) {
    if constexpr (!Plain<typename T::value_type>) {
      for (auto& element : value) search(element);
    }
  } else {
    static_assert(Plain<T>,
                  "copy_to cannot see the tensors in this type. Give it a function "
                  "`friend auto fields(T& x) { return std::tie(x.a, x.b); }`.");
  }
}

/// The two ways to make one batch of tensors.
struct Stack {
  Tensor operator()(TensorList tensors) const;
};
struct Pad {
  Padded operator()(TensorList tensors) const;
  Scalar value;
};

/// Whether the fields have exactly the types of their batches.
template <class Fields, class Batches>
inline constexpr bool can_hold = false;
template <class... T>
inline constexpr bool can_hold<std::tuple<T&...>, std::tuple<T...>> = true;

[[noreturn]] void throw_unequal_keys(std::size_t position);

template <class T, class Join>
auto collate(std::vector<T>&& items, const Join& join);

/// A tuple of batches, one for each part of the tuples that `parts_of` gives.
template <class T, class Parts, class Join>
auto collate_parts(std::vector<T>& items, const Parts& parts_of, const Join& join) {
  using Tuple = std::remove_cvref_t<decltype(parts_of(items[0]))>;
  const auto column = [&]<std::size_t I>(std::integral_constant<std::size_t, I>) {
    std::vector<std::remove_cvref_t<std::tuple_element_t<I, Tuple>>> parts;
    parts.reserve(items.size());
    for (T& item : items) parts.push_back(std::move(std::get<I>(parts_of(item))));
    return collate(std::move(parts), join);
  };
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    return std::make_tuple(column(std::integral_constant<std::size_t, I>())...);
  }(std::make_index_sequence<std::tuple_size_v<Tuple>>());
}

template <class T, class Join>
auto collate_maps(std::vector<T>& items, const Join& join) {
  using Values = std::vector<typename T::mapped_type>;
  std::map<typename T::key_type, decltype(collate(Values(), join))> batches;
  for (std::size_t i = 1; i < items.size(); ++i) {
    if (items[i].size() != items[0].size()) throw_unequal_keys(i);
  }
  for (const auto& entry : items[0]) {
    Values values;
    for (T& item : items) {
      const auto match = item.find(entry.first);
      if (match == item.end()) throw_unequal_keys(values.size());
      values.push_back(std::move(match->second));
    }
    batches.emplace(entry.first, collate(std::move(values), join));
  }
  return batches;
}

/// One batch of one or more items, by the rules that Dataset::batch states.
template <class T, class Join>
auto collate(std::vector<T>&& items, const Join& join) {
  if constexpr (std::same_as<T, Tensor>) {
    return join(items);
  } else if constexpr (std::same_as<T, CsrMatrix> && std::same_as<Join, Stack>) {
    return stack(items);
  } else if constexpr (Element<T>) {
    return tensor(items);
  } else if constexpr (HasFields<T>) {
    auto batches = collate_parts(items, [](T& item) { return fields(item); }, join);
    if constexpr (can_hold<decltype(fields(items[0])), decltype(batches)>) {
      T result = std::move(items[0]);
      fields(result) = std::move(batches);
      return result;
    } else {
      return batches;
    }
  } else if constexpr (TupleLike<T>) {
    return collate_parts(items, [](T& item) -> T& { return item; }, join);
  } else if constexpr (MapLike<T>) {
    return collate_maps(items, join);
  } else {
    return std::move(items);
  }
}

}  // namespace detail
}  // namespace spool::data
