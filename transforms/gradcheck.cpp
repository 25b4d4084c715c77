// Prepares a check's inputs, and leaves the caller's state as it was found.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>

#include <spool/autograd/grad_mode.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/transforms/detail/checker/checker.h>
#include <spool/transforms/gradcheck.h>

std::ostream& spool::operator<<(std::ostream& stream, const GradcheckResult& result) {
  return stream << result.report();
}

namespace spool::detail {
namespace {

void check_options(const GradcheckOptions& options) {
  if (options.order < 1) fail("gradcheck: the order is {}, but must be at least 1", options.order);
  if (options.step && (*options.step <= 0 || !std::isfinite(*options.step))) {
    fail("gradcheck: the step is {}, but must be positive and finite", *options.step);
  }
  for (const double bound :
       {options.atol.value_or(0), options.rtol.value_or(0), options.repeat_tolerance}) {
    if (!(bound >= 0)) fail("gradcheck: a tolerance is {}, but must not be negative", bound);
  }
}

bool is_broadcast(const Tensor& x) {
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.strides()[axis] == 0 && x.shape()[axis] > 1) return x.numel() > 0;
  }
  return false;
}

/// A copy that keeps x's strides, so that a fault which depends on them is still there to find.
Tensor copy_with_strides(const Tensor& x) {
  if (x.is_contiguous() || is_broadcast(x)) return copy_of(x);
  Tensor twin = view(allocate({extent_of(x.shape(), x.strides())}, x), x.shape(), x.strides());
  copy(twin, x);
  return twin;
}

/// `places` has the row-major place of each stored entry in a batch of [n, n] matrices, in order.
Mirrors mirrors_among(const std::vector<std::int64_t>& places, std::int64_t n) {
  Mirrors mirrors;
  for (const std::int64_t place : places) {
    const std::int64_t image = place + (place % n - place / n % n) * (n - 1);
    const auto found = std::ranges::lower_bound(places, image);
    mirrors.push_back(found != places.end() && *found == image ? found - places.begin() : -1);
  }
  return mirrors;
}

std::vector<Mirrors> find_mirrors(const ValuesAndPatterns& inputs, const Ints& hermitian) {
  std::vector<Mirrors> mirrors(inputs.values.size());
  for (const std::int64_t i : hermitian) {
    if (i < 0 || i >= std::ssize(mirrors) || !inputs.values[i].defined()) {
      fail("gradcheck: `hermitian` names input {}, which is unset or outside [0, {})", i,
           mirrors.size());
    }
    const CsrPattern& pattern = inputs.patterns[i];
    const Shape& shape = pattern.defined() ? pattern.shape() : inputs.values[i].shape();
    if (shape.rank() < 2 || shape[shape.rank() - 2] != shape.back()) {
      fail("gradcheck: input {} has shape {}, but a Hermitian one is [..., N, N]", i, shape);
    }
    std::vector<std::int64_t> places(inputs.values[i].numel());
    if (pattern.defined()) {
      const auto coordinates = pattern.indices().to_vector<std::int64_t>();
      for (std::size_t c = 0; c < coordinates.size(); ++c) {
        std::int64_t& place = places[c / shape.size()];
        place = place * shape.back() + coordinates[c];
      }
    } else {
      std::iota(places.begin(), places.end(), 0);
    }
    mirrors[i] = mirrors_among(places, shape.back());
  }
  return mirrors;
}

/// Makes tensors need a gradient until the end of the scope.
class TemporaryLeaves {
 public:
  TemporaryLeaves() = default;
  TemporaryLeaves(const TemporaryLeaves&) = delete;
  TemporaryLeaves& operator=(const TemporaryLeaves&) = delete;
  ~TemporaryLeaves() {
    for (const Tensor& x : changed_) x.set_requires_grad(false);
  }

  void add(const Tensor& x) {
    if (!x.requires_grad()) changed_.push_back(x.set_requires_grad(true));
  }

 private:
  std::vector<Tensor> changed_;
};

/// Says where in its matrix a value lies, if it is one of a sparse input's or output's.
std::string locate(const char* noun, const std::vector<CsrPattern>& patterns, std::size_t which,
                   const Shape& element) {
  if (which >= patterns.size() || !patterns[which].defined()) return "";
  const Tensor coordinates = narrow_view(patterns[which].indices(), 0, element[0], 1);
  return fmt::format("\n  {} {} is sparse, and its value {} is the entry at {}", noun, which,
                     element, Shape(coordinates.to_vector<std::int64_t>()));
}

bool same_patterns(const std::vector<CsrPattern>& a, const std::vector<CsrPattern>& b) {
  return std::ranges::equal(a, b, [](const CsrPattern& p, const CsrPattern& q) {
    return p.defined() == q.defined() && (!p.defined() || p == q);
  });
}

}  // namespace

void ValuesAndPatterns::add(const CsrMatrix& s) {
  if (!s.defined()) fail("gradcheck: a sparse input or output is an unset matrix");
  add(s.values(), s.pattern());
}

GradcheckResult check_gradients(const CheckedFunction& function, const ValuesAndPatterns& inputs,
                                bool captured, const GradcheckOptions& options) {
  check_options(options);
  const std::vector<Mirrors> mirrors = find_mirrors(inputs, options.hermitian);
  TemporaryLeaves leaves;
  std::vector<Tensor> variables = inputs.values;
  for (std::size_t i = 0; i < variables.size(); ++i) {
    Tensor& x = variables[i];
    if (!x.defined() || !is_differentiable(x.dtype())) continue;
    if (!captured) x = copy_with_strides(x);
    if (!x.is_leaf() || is_broadcast(x)) {
      fail(
          "gradcheck: captured input {} is {}, so it cannot be perturbed in place; let the "
          "function take its inputs as an argument",
          i, x.is_leaf() ? "broadcast" : "not a leaf");
    }
    leaves.add(x);
  }

  const GradMode recording(true);
  const RandomState state = random_state();
  const RandomScope scope(state);
  std::vector<CsrPattern> output_patterns;
  const auto call = [&](const std::vector<Tensor>& arguments) {
    ValuesAndPatterns outputs = function(arguments);
    if (output_patterns.empty()) output_patterns = outputs.patterns;
    if (outputs.patterns.size() == output_patterns.size() &&
        !same_patterns(outputs.patterns, output_patterns)) {
      fail("gradcheck: the pattern of a sparse output changed when an input was perturbed");
    }
    return std::move(outputs.values);
  };
  GradcheckResult result =
      check_orders(Subject({call, variables, captured, state, mirrors}), options);
  if (!result.mismatch()) return result;
  // Above the first order, the outputs are the gradients of the inputs.
  const GradientMismatch& at = *result.mismatch();
  return {GradcheckResult::Verdict::failed,
          result.report() + locate("input", inputs.patterns, at.input, at.input_index) +
              locate("output", at.order == 1 ? output_patterns : inputs.patterns, at.output,
                     at.output_index),
          at};
}

}  // namespace spool::detail
