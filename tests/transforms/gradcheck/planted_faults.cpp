#include "planted_faults.h"

#include <spool/spool.h>

#include <cmath>

namespace spool::test {
namespace {

using Tensors = std::vector<Tensor>;

double factor_of(Fault fault, double size) {
  switch (fault) {
    case Fault::zero: return 0;
    case Fault::sign: return -1;
    case Fault::half: return 0.5;
    case Fault::nine_tenths: return 0.9;
    case Fault::off_by_one: return size / (size - 1);
    default: return 1;
  }
}

Tensor wrong_gradient(const Tensor& g, Fault fault, std::int64_t element) {
  if (fault == Fault::strides) {
    return clone(wrap(g.raw_data(), g.dtype(), g.shape(), {.device = g.device()}));
  }
  if (fault == Fault::one_element) {
    const Tensor places = reshape(arange(g.numel(), {.device = g.device()}), g.shape());
    return where(places == element, 2 * g, g);
  }
  return g * factor_of(fault, static_cast<double>(g.numel()));
}

template <class Body>
GradcheckResult check_classifier(const Trial& trial, Body body, const Shape& input,
                                 std::int64_t features) {
  nn::Linear head(features, 4);
  Tensors parameters;
  for (nn::Module* module : std::initializer_list<nn::Module*>{&body, &head}) {
    module->cast_to(trial.dtype);
    module->move_to(trial.device);
    for (const Tensor& parameter : module->parameters()) parameters.push_back(parameter);
  }
  const Tensor x = randn(input, {.dtype = trial.dtype, .device = trial.device});
  const Tensor labels = randint(0, 4, {input[0]}, {.device = trial.device});
  const auto loss = [&] {
    Tensor hidden;
    if constexpr (std::same_as<Body, nn::Lstm>) {
      hidden = body(x).output;
    } else {
      hidden = body(x);
    }
    hidden = with_fault(reshape(hidden, {input[0], features}), trial.fault);
    return cross_entropy(head(hidden), labels);
  };
  return gradcheck(loss, parameters, {.fast = trial.fast});
}

}  // namespace

std::string_view name_of(Fault fault) {
  constexpr std::string_view names[] = {"right", "zero",        "sign",        "0.5",
                                        "0.9",   "n - 1 for n", "one element", "strides"};
  return names[static_cast<int>(fault)];
}

std::string_view name_of(Network network) {
  constexpr std::string_view names[] = {"ReLU MLP", "convolution, batch norm, ReLU, max pooling",
                                        "transformer layer with dropout", "LSTM"};
  return names[static_cast<int>(network)];
}

Tensor with_fault(const Tensor& x, Fault fault, std::int64_t element) {
  if (fault == Fault::none) return x;
  return custom_op(
      "planted", {x}, [](Context&, const Tensors& in) { return in[0]; },
      [=](Context&, const Tensor& g) { return Tensors{wrong_gradient(g, fault, element)}; });
}

Outcome check_mean(const Trial& trial, std::int64_t size, double scale) {
  const RandomScope draws({.seed = trial.seed});
  const TensorOptions options{.dtype = trial.dtype, .device = trial.device};
  const Tensor x = randn({size}, options);
  const Tensor y = randn({size}, options);
  const auto element = randint(0, size, {}).item<std::int64_t>();
  const auto function = [&](const Tensors& in, Fault fault) {
    const Tensor h = with_fault(in[0], fault, element);
    return scale * mean(trial.seed % 2 == 0 ? square(h - y) : y * tanh(h));
  };
  Outcome outcome{gradcheck([&](const Tensors& in) { return function(in, trial.fault); }, {x},
                            {.fast = trial.fast})};

  const GradcheckResolution& resolution = outcome.result.resolution();
  if (trial.fault == Fault::one_element) {
    const Tensor right =
        jacobian([&](const Tensors& in) { return function(in, Fault::none); }, {x})[0];
    outcome.is_below_resolution = abs(select(right, 0, element)).item<double>() <= resolution.entry;
  } else if (trial.fault != Fault::strides) {
    outcome.is_below_resolution =
        std::abs(factor_of(trial.fault, static_cast<double>(size)) - 1) <= resolution.scale;
  }
  return outcome;
}

GradcheckResult check_network(const Trial& trial, Network network) {
  const RandomScope draws({.seed = trial.seed});
  switch (network) {
    case Network::relu_mlp:
      return check_classifier(
          trial, nn::Sequential{nn::Linear(8, 24), relu, nn::Linear(24, 16), relu}, {16, 8}, 16);
    case Network::convolutional:
      return check_classifier(
          trial,
          nn::Sequential{nn::Conv(2, 4, {3, 3}), nn::BatchNorm(4), relu, nn::MaxPool({.kernel = 2}),
                         nn::Conv(4, 4, {3, 3}), relu, nn::MaxPool({.kernel = 2})},
          {6, 2, 14, 14}, 16);
    case Network::transformer:
      return check_classifier(trial, nn::TransformerEncoderLayer(8, 2, {.feedforward = 12}),
                              {4, 3, 8}, 24);
    default: return check_classifier(trial, nn::Lstm(4, 6), {4, 5, 4}, 30);
  }
}

}  // namespace spool::test
