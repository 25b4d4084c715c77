#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>

#include <spool/core/tensor.h>

namespace spool {

/// Names a hook so that it can be removed. Dropping the handle leaves the hook in place.
struct HookId {
  std::uint64_t value = 0;
};

namespace detail {
HookId add_hook(const Tensor& x, std::function<Tensor(const Tensor&)> hook);
}

/// Calls `hook` with x's whole gradient, dense, in each pass that computes it, before it is stored
/// or passed on. The hook returns a replacement, an unset tensor or nothing. It may write to its
/// argument, which shares memory with no other gradient. Hooks run in the order added, and one that
/// a hook on x adds or removes counts from the next pass. One that captures x keeps x alive until
/// it is removed.
template <class Hook>
HookId register_hook(const Tensor& x, Hook hook) {
  if constexpr (std::is_void_v<std::invoke_result_t<Hook&, const Tensor&>>) {
    return detail::add_hook(x, [observe = std::move(hook)](const Tensor& gradient) mutable {
      observe(gradient);
      return Tensor();
    });
  } else {
    return detail::add_hook(x, std::move(hook));
  }
}

/// Throws if x has no such hook.
void remove_hook(const Tensor& x, HookId id);

}  // namespace spool
