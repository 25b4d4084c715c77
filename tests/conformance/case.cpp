#include "case.h"

#include <charconv>
#include <cmath>
#include <set>
#include <stdexcept>

#include <spool/io/safetensors.h>
#include <spool/ops/create/create.h>

namespace spool::conformance {
namespace {

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

const std::string& entry(const Metadata& metadata, const std::string& key) {
  require(metadata.contains(key), "its metadata has no " + key);
  return metadata.at(key);
}

double tolerance(const Metadata& metadata, const std::string& key) {
  const std::string& text = entry(metadata, key);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && end == text.data() + text.size() && std::isfinite(value),
          key + " is not a finite number: " + text);
  return value;
}

Tensor from_parts(const Tensor& parts, const std::string& name) {
  require(parts.rank() > 0 && parts.size(-1) == 2 && size_of(parts.dtype()) >= 4 &&
              is_floating(parts.dtype()),
          name + " is listed as complex, but is not pairs of F32 or F64");
  const DType dtype = parts.dtype() == DType::float32 ? DType::complex64 : DType::complex128;
  return detail::from_host(parts.raw_data(), parts.numel() / 2, dtype,
                           parts.shape().sub(0, parts.rank() - 1), {});
}

Case parse(const std::filesystem::path& path) {
  const Metadata metadata = load_safetensors_metadata(path);
  Case test;
  test.op = entry(metadata, "op");
  test.attributes = nlohmann::json::parse(entry(metadata, "attrs"));
  test.rtol = tolerance(metadata, "rtol");
  test.atol = tolerance(metadata, "atol");
  if (metadata.contains("error")) test.error = metadata.at("error");

  const std::set<std::string> complex = nlohmann::json::parse(entry(metadata, "complex"));
  const std::map<std::string, Tensors*> groups = {{"in", &test.inputs},
                                                  {"out", &test.outputs},
                                                  {"cotangent", &test.cotangents},
                                                  {"grad", &test.gradients}};
  for (const auto& [name, value] : load_safetensors(path)) {
    const auto dot = name.find('.');
    const auto group = groups.find(name.substr(0, dot));
    require(group != groups.end(), "the tensor " + name + " has no known prefix");
    group->second->emplace(name.substr(dot + 1),
                           complex.contains(name) ? from_parts(value, name) : value);
  }

  require(test.error || !test.outputs.empty(), "it expects neither an output nor an error");
  for (const auto& [name, gradient] : test.gradients) {
    require(test.inputs.contains(name), "it has a gradient but no input named " + name);
  }
  return test;
}

}  // namespace

Case read_case(const std::filesystem::path& path) try {
  return parse(path);
} catch (const std::exception& error) {
  throw std::runtime_error(std::string("the case cannot be read: ") + error.what());
}

}  // namespace spool::conformance
