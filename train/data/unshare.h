// Makes an element the only owner of its tensors' memory, so that a write to it changes neither the
// dataset nor another element.
#pragma once

#include <cstdlib>
#include <type_traits>

#include <spool/train/data/structure.h>

namespace spool::data::detail {

/// Replaces the values by a copy, unless nothing else can reach them or they need a gradient.
void unshare(Tensor& x);
void unshare(CsrMatrix& s);

// C++20 cannot list a struct's members, but it can tell how many initialisers an aggregate takes,
// and a structured binding then names them. These two are never converted, but a constexpr
// constructor may refer to the conversion, and so it needs a body.

struct AnyMember {
  template <class U>
  operator U() const {
    std::abort();
  }
};

template <class T>
struct AnyBaseOf {
  template <class U>
    requires std::is_base_of_v<U, T>
  operator U() const {
    std::abort();
  }
};

/// An aggregate with no base class, and no member that is const or a reference.
template <class T>
concept SimpleStruct =
    std::is_class_v<T> && std::is_aggregate_v<T> && std::is_move_assignable_v<T> &&
    !requires { T{AnyBaseOf<T>(), {}}; } && !requires { T{AnyBaseOf<T>()}; };

/// Calls `visit` with the members, if there are at most eight and each can be made from {}. Unlike
/// AnyMember, {} stands for a whole array. The members come as const, since one may be a bit-field.
template <SimpleStruct T, class Visit>
void visit_members(T& x, const Visit& visit) {
#define SPOOL_IF_TAKES(...)                                                \
  if constexpr (                                                           \
      requires { T{__VA_ARGS__}; } && !requires { T{__VA_ARGS__, {}}; } && \
      !requires { T{__VA_ARGS__, AnyMember()}; })
#define SPOOL_VISIT(...)     \
  {                          \
    auto& [__VA_ARGS__] = x; \
    visit(__VA_ARGS__);      \
  }
  // clang-format off
  SPOOL_IF_TAKES({})                             SPOOL_VISIT(a)
  SPOOL_IF_TAKES({}, {})                         SPOOL_VISIT(a, b)
  SPOOL_IF_TAKES({}, {}, {})                     SPOOL_VISIT(a, b, c)
  SPOOL_IF_TAKES({}, {}, {}, {})                 SPOOL_VISIT(a, b, c, d)
  SPOOL_IF_TAKES({}, {}, {}, {}, {})             SPOOL_VISIT(a, b, c, d, e)
  SPOOL_IF_TAKES({}, {}, {}, {}, {}, {})         SPOOL_VISIT(a, b, c, d, e, f)
  SPOOL_IF_TAKES({}, {}, {}, {}, {}, {}, {})     SPOOL_VISIT(a, b, c, d, e, f, g)
  SPOOL_IF_TAKES({}, {}, {}, {}, {}, {}, {}, {}) SPOOL_VISIT(a, b, c, d, e, f, g, h)
  // clang-format on
#undef SPOOL_VISIT
#undef SPOOL_IF_TAKES
}

/// A container that owns its elements, unlike a span, and is not made of itself, unlike JSON.
template <class T>
concept OwningContainer = requires(T& x) {
  typename T::allocator_type;
  requires !std::same_as<typename T::value_type, T>;
  x.begin();
};

/// Unshares the tensors that `value` holds by value. It does not follow pointers, and sees into a
/// class with private members only through `fields`.
template <class T>
void unshare(T& value) {
  [[maybe_unused]] const auto each = [](auto&... parts) { (unshare(parts), ...); };
  if constexpr (std::is_const_v<T> || std::is_trivially_destructible_v<T>) {
    return;
  } else if constexpr (HasFields<T>) {
    std::apply(each, fields(value));
  } else if constexpr (std::is_array_v<T>) {
    for (auto& element : value) unshare(element);
  } else if constexpr (OwningContainer<T>) {
    if constexpr (!std::is_trivially_destructible_v<typename T::value_type>) {
      for (auto& element : value) unshare(element);
    }
  } else if constexpr (TupleLike<T>) {
    if constexpr (requires { std::get<0>(value); }) std::apply(each, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) unshare(*value);
  } else if constexpr (requires { value.valueless_by_exception(); }) {
    visit(each, value);
  } else if constexpr (SimpleStruct<T>) {
    visit_members(value,
                  []<class... M>(const M&... members) { (unshare(const_cast<M&>(members)), ...); });
  }
}

}  // namespace spool::data::detail
