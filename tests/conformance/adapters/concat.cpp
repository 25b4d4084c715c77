#include <spool/ops/concat/concat.h>
#include <spool/ops/create/create.h>

#include "adapter.h"

namespace spool::conformance {
namespace {

std::vector<Tensor> numbered_inputs(const Arguments& arguments, const std::string& stem) {
  std::vector<Tensor> inputs(arguments.integer("count"));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = arguments.input(stem + std::to_string(i));
  }
  return inputs;
}

Tensors call_concat(const Arguments& arguments) {
  return {{"y", concat(numbered_inputs(arguments, "x"), arguments.integer("axis"))}};
}

Tensors call_concat_offset(const Arguments& arguments) {
  const std::vector<Tensor> inputs = numbered_inputs(arguments, "shape");
  std::vector<Shape> shapes;
  shapes.reserve(inputs.size());
  for (const Tensor& input : inputs) shapes.emplace_back(input.to_vector<std::int64_t>());

  Tensors outputs;
  for (const Shape& offset : concat_offset(shapes, arguments.integer("axis"))) {
    const std::vector<std::int64_t> entries(offset.begin(), offset.end());
    outputs.emplace("offset" + std::to_string(outputs.size()),
                    tensor(entries, {entries.size()}, {.device = inputs[0].device()}));
  }
  return outputs;
}

}  // namespace

Adapters concat_adapters() {
  return {{"concat", call_concat}, {"concat_offset", call_concat_offset}};
}

}  // namespace spool::conformance
