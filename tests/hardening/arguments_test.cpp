// Every function is called with each of its arguments spoiled in many ways. It may accept the
// result, but if it refuses, it must do so in its own name.
#include <spool/core/dispatch.h>
#include <spool/spool.h>

#include "hardening/calls.h"
#include "support/testing.h"

namespace spool::test {
namespace {

struct Spoiled {
  std::string how;
  Tensor tensor;
};

std::vector<Spoiled> spoiled_forms(const Tensor& original) {
  const Tensor x = detach(original);
  std::vector<Spoiled> forms{{"on the CPU", to(x, Device::cpu())},
                             {"as a scalar", select(flatten(x), 0, 0)},
                             {"with an axis more", unsqueeze(x, 0)},
                             {"with an axis less", select(x, 0, 0)}};
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    forms.emplace_back("longer on axis " + std::to_string(axis), concat({x, x}, axis));
    forms.emplace_back("shorter on axis " + std::to_string(axis), slice(x, axis, 1));
    forms.emplace_back("empty on axis " + std::to_string(axis), slice(x, axis, 0, 0));
  }
  for (int index = 0; index < detail::dtype_count; ++index) {
    const auto dtype = static_cast<DType>(index);
    forms.emplace_back("as " + std::string(to_string(dtype)), astype(x, dtype));
  }
  if (x.dtype() == DType::int64) {
    for (const std::int64_t far : {INT64_MIN, -1000L, 1000L, 1L << 32, INT64_MAX - 10}) {
      forms.emplace_back("plus " + std::to_string(far), x + far);
    }
  } else if (x.dtype() != DType::boolean) {
    forms.emplace_back("NaN", x * nan);
  }
  for (const Spoiled& form : forms) {
    const DType dtype = form.tensor.dtype();
    form.tensor.set_requires_grad(original.requires_grad() && is_differentiable(dtype));
  }
  return forms;
}

/// The message with which the call is refused, or nothing.
std::optional<std::string> refusal(const Call& call, std::size_t index, const Tensor& replacement) {
  Tensors arguments = call.arguments;
  arguments[index] = replacement;
  try {
    run_through(call, arguments);
  } catch (const InvalidArgument& error) {
    return error.what();
  } catch (const NotPositiveDefinite& error) {
    return error.what();
  } catch (const NoSuchMatrix&) {
    return std::nullopt;
  }
  return std::nullopt;
}

bool is_from(const Call& call, const std::string& message) {
  return message.starts_with(call.name + std::string(": "));
}

TEST_CASE("every function refuses an unset argument that it needs, in its own name") {
  for (const Call& call : all_calls()) {
    INFO(call.name);
    REQUIRE_NOTHROW(run_through(call, call.arguments));
    for (std::size_t index = 0; index < call.arguments.size(); ++index) {
      const std::optional<std::string> message = refusal(call, index, Tensor());
      INFO("argument " << index << ": " << message.value_or("accepted"));
      CHECK((message ? is_from(call, *message) : index >= call.first_optional));
    }
  }
}

TEST_CASE("every function takes a wrong shape, dtype, device or index, or refuses it by name") {
  for (const Call& call : all_calls()) {
    for (std::size_t index = 0; index < call.arguments.size(); ++index) {
      for (const auto& [how, tensor] : spoiled_forms(call.arguments[index])) {
        INFO(call.name << " with argument " << index << ' ' << how);
        std::optional<std::string> message;
        CHECK_NOTHROW(message = refusal(call, index, tensor));
        INFO(message.value_or("accepted"));
        CHECK((!message || is_from(call, *message)));
      }
    }
  }
}

}  // namespace
}  // namespace spool::test
