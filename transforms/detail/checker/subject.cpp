#include <algorithm>
#include <cmath>

#include <spool/autograd/forward_mode.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/transforms/detail/checker/subject.h>
#include <spool/transforms/detail/lenient_grad.h>

namespace spool::detail {
namespace {

std::vector<Coordinates> coordinates_of(const std::vector<Tensor>& tensors) {
  std::vector<Coordinates> lists;
  lists.reserve(tensors.size());
  for (const Tensor& x : tensors) {
    lists.push_back(coordinate_count(x) > 0 ? as_reals(x).to_vector<double>() : Coordinates());
  }
  return lists;
}

void write_coordinates(const Tensor& x, const Coordinates& values) {
  const Tensor reals = as_reals(x);
  copy(reals, tensor(values, reals.shape()));
}

void write_coordinate(const Tensor& x, std::size_t coordinate, double value) {
  const Tensor reals = as_reals(x);
  const Shape index = element_index(reals, coordinate);
  std::int64_t offset = 0;
  for (std::int64_t axis = 0; axis < index.rank(); ++axis) {
    offset += index[axis] * reals.strides()[axis];
  }
  fill(view(reals, {}, {}, offset), value);
}

Tensor with_coordinates(const Tensor& model, const Coordinates& values) {
  Tensor x = allocate(model.shape(), model);
  write_coordinates(x, values);
  return x;
}

/// The direction with a weight for each coordinate of x, and only its Hermitian part if x has
/// mirrors.
Direction full_direction(const Tensor& x, const Mirrors& mirrors, const Direction& direction) {
  Coordinates weights(coordinate_count(x));
  std::ranges::copy(direction.weights, weights.begin() + direction.first);
  Direction whole{direction.variable, 0, weights};
  const std::size_t parts = is_complex(x.dtype()) ? 2 : 1;
  for (std::size_t i = 0; i < mirrors.size() * parts; ++i) {
    if (mirrors[i / parts] < 0) continue;
    const double image = weights[mirrors[i / parts] * parts + i % parts];
    whole.weights[i] = (weights[i] + (i % parts == 0 ? image : -image)) / 2;
  }
  return whole;
}

}  // namespace

std::size_t coordinate_count(const Tensor& x) {
  if (!x.defined() || !is_differentiable(x.dtype())) return 0;
  return x.numel() * (is_complex(x.dtype()) ? 2 : 1);
}

Shape element_index(const Tensor& x, std::size_t coordinate) {
  auto position = static_cast<std::int64_t>(is_complex(x.dtype()) ? coordinate / 2 : coordinate);
  return unravel_index(position, x.shape());
}

std::string describe_coordinate(const Tensor& x, std::size_t coordinate) {
  const char* part = coordinate % 2 == 0 ? " (real part)" : " (imaginary part)";
  return to_string(element_index(x, coordinate)) + (is_complex(x.dtype()) ? part : "");
}

double rounded_to(DType dtype, double value) {
  switch (real_dtype(dtype)) {
    case DType::float32: return static_cast<float>(value);
    case DType::float16: return Float16(static_cast<float>(value));
    case DType::bfloat16: return BFloat16(static_cast<float>(value));
    default: return value;
  }
}

double Direction::dot(const Coordinates& gradient) const {
  double sum = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] != 0) sum += weights[i] * gradient[first + i];
  }
  return sum;
}

Subject::Subject(Definition definition, Strided strided)
    : definition_(std::move(definition)),
      strided_(strided),
      outputs_(call()),
      point_(coordinates_of(variables())),
      values_(coordinates_of(outputs_)) {
  definition_.mirrors.resize(variables().size());
}

std::vector<Tensor> Subject::call() const {
  const LayoutTrial layouts(strided_);
  set_random_state(definition_.state);
  if (strided_ != Strided::inputs || definition_.is_captured) {
    return definition_.function(variables());
  }
  std::vector<Tensor> spread = variables();
  for (Tensor& x : spread) x = with_gaps(x);
  return definition_.function(spread);
}

std::vector<Coordinates> Subject::evaluate() const {
  std::vector<Coordinates> results = coordinates_of(call());
  if (!std::ranges::equal(results, values_, {}, &Coordinates::size, &Coordinates::size)) {
    fail("gradcheck: the sizes of the function's outputs changed when an input was perturbed");
  }
  return results;
}

std::vector<Coordinates> Subject::pull_back(std::size_t output, const Coordinates& seed,
                                            bool create_graph) const {
  const LayoutTrial layouts(strided_);
  const Tensor& y = outputs_[output];
  std::vector<Coordinates> gradients = coordinates_of(lenient_grad(
      {y}, {LayoutTrial::gradient(with_coordinates(y, seed))}, variables(), create_graph));
  for (std::size_t i = 0; i < gradients.size(); ++i) gradients[i].resize(point_[i].size());
  return gradients;
}

std::vector<Coordinates> Subject::push_forward(std::size_t variable,
                                               const Coordinates& tangent) const {
  set_random_state(definition_.state);
  TangentLevel level(/*create_graph=*/false, /*cuts_tape=*/false);
  level.seed(variables()[variable], with_coordinates(variables()[variable], tangent));
  std::vector<Tensor> results = definition_.function(variables());
  for (Tensor& y : results) y = y.defined() ? level.tangent_of(y) : y;
  std::vector<Coordinates> tangents = coordinates_of(results);
  for (std::size_t i = 0; i < tangents.size(); ++i) tangents[i].resize(values_.at(i).size());
  return tangents;
}

Subject Subject::gradient(const std::vector<Coordinates>& seeds) const {
  Definition next = definition_;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    next.variables.push_back(outputs_[i].requires_grad()
                                 ? with_coordinates(outputs_[i], seeds[i]).set_requires_grad(true)
                                 : Tensor());
  }
  next.function = [function = definition_.function,
                   count = variables().size()](const std::vector<Tensor>& arguments) {
    const std::vector<Tensor> inputs(arguments.begin(), arguments.begin() + count);
    return lenient_grad(function(inputs), std::span(arguments).subspan(count), inputs, true);
  };
  return Subject(std::move(next));
}

// A full check perturbs each coordinate in turn, so moving one must not cost a pass over them all.
Perturbation::Perturbation(const Subject& subject, const Direction& direction, double distance)
    : subject_(subject) {
  const Tensor& x = subject.variables()[direction.variable];
  const Mirrors& mirrors = subject.definition_.mirrors[direction.variable];
  const bool is_single = direction.weights.size() == 1 && mirrors.empty();
  rounding_ = is_single ? direction : full_direction(x, mirrors, direction);

  const DType dtype = x.dtype();
  const double* start = subject.point()[direction.variable].data() + rounding_.first;
  Coordinates moved(start, start + rounding_.weights.size());
  for (std::size_t i = 0; i < moved.size(); ++i) {
    const double intended = distance * std::exchange(rounding_.weights[i], 0);
    if (intended == 0 || !std::isfinite(start[i])) continue;
    moved[i] = rounded_to(dtype, start[i] + intended);
    rounding_.weights[i] = moved[i] - start[i] - intended;
  }
  if (moved.size() == 1) {
    write_coordinate(x, rounding_.first, moved[0]);
  } else {
    write_coordinates(x, moved);
  }
}

Perturbation::~Perturbation() noexcept(false) {
  const Tensor& x = subject_.variables()[rounding_.variable];
  const Coordinates& point = subject_.point()[rounding_.variable];
  if (rounding_.weights.size() == 1) {
    write_coordinate(x, rounding_.first, point[rounding_.first]);
  } else {
    write_coordinates(x, point);
  }
}

}  // namespace spool::detail
