#include "run.h"

#include <fmt/format.h>

#include <spool/autograd/backward.h>
#include <spool/autograd/convert.h>
#include <spool/core/error.h>
#include <spool/ops/create/create.h>

#include "adapters/adapter.h"
#include "compare.h"

namespace spool::conformance {
namespace {

template <class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  throw std::runtime_error(fmt::format(format, std::forward<Values>(values)...));
}

const Tensor& output_named(const Tensors& outputs, const std::string& name) {
  if (!outputs.contains(name)) fail("the op has no output {}", name);
  return outputs.at(name);
}

void require_match(const Case& test, Device device, const std::string& name, const Tensor& actual,
                   const Tensor& expected) {
  if (actual.device() != device) fail("{} is on {}", name, to_string(actual.device()));
  if (const auto how = difference(actual, expected, test.rtol, test.atol)) {
    fail("{} {}", name, *how);
  }
}

Tensors call(const Case& test, Device device, Tensors& inputs) {
  for (const auto& [name, value] : test.inputs) {
    inputs[name] = clone(to(value, device)).set_requires_grad(test.gradients.contains(name));
  }
  return all_adapters().at(test.op)(Arguments(test.attributes, inputs));
}

void require_refusal(const Case& test, Device device) {
  try {
    Tensors inputs;
    call(test, device, inputs);
  } catch (const DeviceError&) {
    throw;  // A fault on the device is a crash, however politely it is reported.
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    synchronize(device);
    return;
  }
  fail("the call was accepted, but must be refused: {}", *test.error);
}

void run_backward(const Case& test, Device device, const Tensors& outputs) {
  std::vector<Tensor> roots;
  std::vector<Tensor> seeds;
  for (const auto& [name, cotangent] : test.cotangents) {
    const Tensor& output = output_named(outputs, name);
    if (!output.requires_grad()) continue;
    roots.push_back(output);
    seeds.push_back(to(cotangent, device));
  }
  if (!roots.empty()) backward(roots, seeds, {});
}

}  // namespace

void run_case(const Case& test, Device device) {
  if (!all_adapters().contains(test.op)) fail("the op {} is not implemented", test.op);
  if (test.error) return require_refusal(test, device);

  Tensors inputs;
  const Tensors outputs = call(test, device, inputs);
  for (const auto& [name, expected] : test.outputs) {
    require_match(test, device, "out." + name, output_named(outputs, name), expected);
  }
  if (test.cotangents.empty()) return;

  run_backward(test, device, outputs);
  for (const auto& [name, expected] : test.gradients) {
    const Tensor& input = inputs.at(name);
    require_match(test, device, "grad." + name, input.has_grad() ? input.grad() : zeros_like(input),
                  expected);
  }
}

}  // namespace spool::conformance
