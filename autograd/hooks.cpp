#include <algorithm>
#include <atomic>
#include <memory>

#include <spool/autograd/hooks.h>
#include <spool/autograd/node.h>
#include <spool/core/check.h>

namespace spool {

using namespace detail;

// A node's hooks are in the order of their ids. One that is removed leaves an empty function
// behind until the list is full, so that adding and removing hardly depend on its length.

HookId detail::add_hook(const Tensor& x, std::function<Tensor(const Tensor&)> hook) {
  static std::atomic<std::uint64_t> last_id = 0;
  if (!x.requires_grad()) fail("register_hook: the tensor does not require a gradient");
  std::vector<Hook>& hooks = node_of(x)->hooks;
  if (hooks.size() == hooks.capacity()) {
    std::erase_if(hooks, [](const Hook& other) { return !other.function; });
    hooks.reserve(2 * hooks.size());
  }
  const HookId id{++last_id};
  // A pass runs copies of the hooks, which must share their state with these.
  auto shared = std::make_shared<std::function<Tensor(const Tensor&)>>(std::move(hook));
  hooks.push_back({id.value, body_of(x).output,
                   [shared](const Tensor& gradient) { return (*shared)(gradient); }});
  return id;
}

void remove_hook(const Tensor& x, HookId id) {
  const std::span<Hook> hooks = x.requires_grad() ? node_of(x)->hooks : std::span<Hook>();
  const auto found = std::ranges::lower_bound(hooks, id.value, {}, &Hook::id);
  if (found == hooks.end() || found->id != id.value || !found->function) {
    fail("remove_hook: the tensor has no such hook");
  }
  found->function = nullptr;
}

}  // namespace spool
