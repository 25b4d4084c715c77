// Checks gradients against central finite differences, and tangents against the gradients.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <spool/core/options.h>
#include <spool/core/tensor.h>
#include <spool/ops/sparse/csr.h>

namespace spool {

struct GradcheckOptions {
  ByName by_name = ByName();
  /// 2 also checks the gradient's own gradients, for the inputs and for the seed; and so on.
  int order = 1;
  /// Compares a few directional derivatives for each input and output, instead of every entry of
  /// the Jacobian too. A mismatch is then narrowed down to one entry for the report.
  bool fast = false;
  /// The step of the first finite difference, and the largest. Unset, steps follow the function.
  std::optional<double> step = std::nullopt;
  /// An entry is right if |analytic - numeric| <= atol + rtol * |numeric|. Unless both are set, the
  /// measured error of the finite difference is allowed too, `atol` is 0 and `rtol` follows the
  /// dtype: docs/autograd.md has the table.
  std::optional<double> atol = std::nullopt;
  std::optional<double> rtol = std::nullopt;
  /// How far two backward passes of one graph may differ.
  double repeat_tolerance = 0;
  /// The positions of inputs, dense or sparse, that stand for Hermitian matrices. An entry then
  /// moves together with its stored mirror image, and the two must share the gradient equally.
  Ints hermitian = Ints();
};

/// The entry of the Jacobian at which a check failed.
struct GradientMismatch {
  int order = 1;
  std::size_t input = 0;
  Shape input_index = Shape();
  std::size_t output = 0;
  Shape output_index = Shape();
  double analytic = 0;
  double numeric = 0;
};

/// The smallest errors that a check could have seen, where it was least sensitive.
struct GradcheckResolution {
  double entry = 0;  ///< In one entry of the Jacobian.
  double scale = 0;  ///< In a factor on the whole gradient of one input: 0.01 is 1%.
};

class GradcheckResult {
 public:
  enum class Verdict : std::uint8_t { passed, failed, inconclusive };

  GradcheckResult(Verdict verdict, std::string report,
                  std::optional<GradientMismatch> mismatch = {},
                  GradcheckResolution resolution = {})
      : verdict_(verdict),
        report_(std::move(report)),
        mismatch_(std::move(mismatch)),
        resolution_(resolution) {}

  /// Whether it passed.
  explicit operator bool() const { return verdict_ == Verdict::passed; }
  /// GoogleTest's AssertionResult, so that a failed EXPECT_TRUE prints the report.
  template <class Assertion>
    requires requires(const Assertion& assertion) { assertion.failure_message(); }
  operator Assertion() const {
    return Assertion(static_cast<bool>(*this)) << report_;
  }
  /// Whether rounding or a kink kept it from telling a right gradient from a wrong one.
  bool inconclusive() const { return verdict_ == Verdict::inconclusive; }
  /// What was checked and how finely; on failure the input, the element, both values and a likely
  /// cause.
  const std::string& report() const { return report_; }
  /// The entry that the report shows, if a derivative was wrong.
  const std::optional<GradientMismatch>& mismatch() const { return mismatch_; }
  /// For a check that passed or was inconclusive.
  const GradcheckResolution& resolution() const { return resolution_; }

 private:
  Verdict verdict_;
  std::string report_;
  std::optional<GradientMismatch> mismatch_;
  GradcheckResolution resolution_;
};

/// Writes the report.
std::ostream& operator<<(std::ostream& stream, const GradcheckResult& result);

namespace detail {

/// The checker sees a sparse matrix as its values. The pattern of a dense tensor is unset.
struct ValuesAndPatterns {
  void add(const Tensor& x, const CsrPattern& pattern = {}) {
    values.push_back(x);
    patterns.push_back(pattern);
  }
  void add(const CsrMatrix& s);
  template <class Range>
    requires requires(const Range& range) { range.begin(); }
  void add(const Range& range) {
    for (const auto& element : range) add(element);
  }
  template <class... T>
  void add(const std::tuple<T...>& tuple) {
    std::apply([this](const T&... element) { (add(element), ...); }, tuple);
  }

  std::vector<Tensor> values;
  std::vector<CsrPattern> patterns;
};

template <class T>
ValuesAndPatterns values_and_patterns(const T& arguments) {
  ValuesAndPatterns parts;
  parts.add(arguments);
  return parts;
}

inline Tensor with_values(const Tensor& /*model*/, const Tensor& values) { return values; }
inline CsrMatrix with_values(const CsrMatrix& model, const Tensor& values) {
  return model.with_values(values);
}

using CheckedFunction = std::function<ValuesAndPatterns(const std::vector<Tensor>&)>;
GradcheckResult check_gradients(const CheckedFunction& function, const ValuesAndPatterns& inputs,
                                bool captured, const GradcheckOptions& options);

/// `call(function, values)` hands the function its arguments, unless it takes none.
template <class Function, class Inputs, class Call>
GradcheckResult check_function(Function& function, const Inputs& inputs,
                               const GradcheckOptions& options, const Call& call) {
  constexpr bool captured = std::is_invocable_v<Function&>;
  const auto outputs = [&](const std::vector<Tensor>& values) {
    if constexpr (captured) {
      return values_and_patterns(function());
    } else {
      return values_and_patterns(call(function, values));
    }
  };
  return check_gradients(outputs, values_and_patterns(inputs), captured, options);
}

}  // namespace detail

/// Checks the gradient of every floating or complex output of `function`, which returns a Tensor,
/// a CsrMatrix, or a vector or tuple of them, for every floating or complex input, on whatever
/// device they are.
///
/// A function of `const std::vector<Tensor>&` is given copies of the inputs. A function of no
/// arguments must have captured them, as a model does its parameters; they must be leaves, and are
/// perturbed in place. Every call sees the same random state. The inputs' values and gradients and
/// that state are left as they were found, though other effects of the function, such as running
/// statistics, are not undone. A non-finite output, or nothing to check, is a failure. An
/// exception from the function or its backward passes through, unless a step led to it: that is
/// taken for the edge of the function's domain.
template <class Function>
GradcheckResult gradcheck(Function&& function, TensorList inputs,
                          const GradcheckOptions& options = {}) {
  return detail::check_function(
      function, inputs, options,
      [](auto& f, const std::vector<Tensor>& values) { return f(values); });
}

/// The same for sparse inputs, whose stored values are perturbed. The function takes a
/// `const std::vector<CsrMatrix>&`, or nothing.
template <class Function>
GradcheckResult gradcheck(Function&& function, CsrList inputs,
                          const GradcheckOptions& options = {}) {
  return detail::check_function(function, inputs, options,
                                [&](auto& f, const std::vector<Tensor>& values) {
                                  std::vector<CsrMatrix> matrices;
                                  for (const CsrMatrix& s : inputs)
                                    matrices.push_back(s.with_values(values[matrices.size()]));
                                  return f(std::as_const(matrices));
                                });
}

/// The same for a tuple of tensors and sparse matrices. The function takes one argument for each,
/// or none: `gradcheck([](const CsrMatrix& s, const Tensor& x) { ... }, std::tuple(s, x))`.
template <class Function, class... Inputs>
  requires(sizeof...(Inputs) > 0)
GradcheckResult gradcheck(Function&& function, const std::tuple<Inputs...>& inputs,
                          const GradcheckOptions& options = {}) {
  return detail::check_function(
      function, inputs, options, [&](auto& f, const std::vector<Tensor>& values) {
        return [&]<std::size_t... I>(std::index_sequence<I...>) {
          return f(detail::with_values(std::get<I>(inputs), values[I])...);
        }(std::index_sequence_for<Inputs...>());
      });
}

}  // namespace spool
