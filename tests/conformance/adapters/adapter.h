// Adapters turn a case's attributes and inputs into a call of spool's public API.
//
// They leave all checking to the library: only an error that spool throws counts as a refusal.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include <spool/core/tensor.h>
#include <spool/ops/common/window.h>
#include <spool/ops/sparse/csr.h>

namespace spool::conformance {

using Tensors = std::map<std::string, Tensor>;

/// What a case passes to its op. Asking for something that it lacks fails the case.
class Arguments {
 public:
  Arguments(const nlohmann::json& attributes, const Tensors& inputs)
      : attributes_(attributes), inputs_(inputs) {}

  /// On the device under test, and needing a gradient if the case expects one.
  const Tensor& input(const std::string& name) const;
  /// Unset if the case has none.
  Tensor optional_input(const std::string& name) const;
  /// From the inputs NAME.shape, NAME.indices and NAME.values.
  CsrMatrix sparse(const std::string& name) const;

  bool flag(const std::string& name) const;
  std::int64_t integer(const std::string& name) const;
  Ints integers(const std::string& name) const;
  double real(const std::string& name) const;
  /// The value that `choices` gives for a string attribute.
  template <class T>
  T choice(const std::string& name, const std::map<std::string, T>& choices) const {
    const auto found = choices.find(text(name));
    if (found == choices.end()) throw_unknown_choice(name);
    return found->second;
  }

  Layout layout() const;
  Padding padding() const;

 private:
  std::string text(const std::string& name) const;
  [[noreturn]] void throw_unknown_choice(const std::string& name) const;

  const nlohmann::json& attributes_;
  const Tensors& inputs_;
};

/// By op. Each returns the op's outputs, named as in the case without `out.`.
using Adapters = std::map<std::string, Tensors (*)(const Arguments&)>;

Adapters cholesky_adapters();
Adapters concat_adapters();
Adapters conv_adapters();
Adapters ctc_adapters();
Adapters loss_adapters();
Adapters matmul_adapters();
Adapters norm_adapters();
Adapters pool_adapters();
Adapters sparse_adapters();

/// Those of every family.
const Adapters& all_adapters();

}  // namespace spool::conformance
