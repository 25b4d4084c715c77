// The checks that guard `recompute` and custom ops raise no false alarm on any function.
#include <spool/spool.h>

#include "hardening/calls.h"
#include "support/testing.h"

namespace spool::test {
namespace {

std::vector<Call> differentiable_calls() {
  std::vector<Call> calls = function_calls();
  std::erase_if(calls, [](const Call& call) { return !call.run(call.arguments).requires_grad(); });
  return calls;
}

Tensors leaves_of(const Call& call) {
  Tensors leaves = call.arguments;
  std::erase_if(leaves, [](const Tensor& x) { return !x.requires_grad(); });
  return leaves;
}

TEST_CASE("every function gives the same gradients under recompute") {
  for (const Call& call : differentiable_calls()) {
    CAPTURE(call.name);
    const auto run = [&] { return 2 * call.run(call.arguments); };
    const auto gradients = [&](const auto& function) {
      const RandomScope draws({.seed = 1});
      const Tensor y = function();
      return grad(y, leaves_of(call), {.seed = ones_like(y), .allow_unused = true});
    };
    const Tensors direct = gradients(run);
    Tensors replayed;
    CHECK_NOTHROW(replayed = gradients([&] { return recompute(run); }));
    for (std::size_t i = 0; i < replayed.size(); ++i) {
      if (direct[i].defined()) CHECK_THAT(replayed[i], close_to(direct[i]));
    }
  }
}

TEST_CASE("a custom op's backward may call any function, and still have a derivative") {
  for (const Call& call : differentiable_calls()) {
    CAPTURE(call.name);
    const Tensor x = leaf({3});
    const Tensor y = custom_op(
        "square", {x},
        [](Context& context, const Tensors& in) {
          context.save(in[0]);
          return square(in[0]);
        },
        [&](Context& context, const Tensor& g) {
          call.run(call.arguments);
          return Tensors{2 * g * context.saved(0)};
        });
    const Tensor slope = grad(sum(y), {x}, {.create_graph = true})[0];
    CHECK_NOTHROW(grad(sum(slope), {x}));
  }
}

}  // namespace
}  // namespace spool::test
