#include "ops.h"

#include <algorithm>
#include <iterator>

#include <spool/spool.h>

#include "words.h"

namespace bench {

using namespace spool;

DType dtype_named(const std::string& name) {
  static const std::map<std::string, DType> dtypes = {{"", DType::float32},
                                                      {"float32", DType::float32},
                                                      {"float64", DType::float64},
                                                      {"float16", DType::float16},
                                                      {"bfloat16", DType::bfloat16}};
  if (!dtypes.contains(name)) throw std::runtime_error("no dtype is named " + name);
  return dtypes.at(name);
}

Aggregation aggregation_named(const std::string& name) {
  if (name.empty() || name == "sum") return Aggregation::sum;
  if (name == "mean") return Aggregation::mean;
  if (name == "max") return Aggregation::max;
  if (name == "min") return Aggregation::min;
  throw std::runtime_error("no reduction is named " + name);
}

namespace {

/// The enumerator whose place is that of the setting among `names`; the first if it is not given.
template <class Enum>
Enum choice(const Setup& setup, const std::string& key, const Words& names) {
  if (setup.text(key).empty()) return Enum();
  const auto found = std::ranges::find(names, setup.text(key));
  if (found == names.end()) throw std::runtime_error("no " + key + " is named " + setup.text(key));
  return static_cast<Enum>(found - names.begin());
}

/// A case's settings, parsed before the clock starts.
struct Settings {
  explicit Settings(const Setup& setup)
      : axis(setup.integer("axis")),
        axes(integers(setup.text("axes"), ',')),
        number(number_of(setup, "number")),
        count(static_cast<std::int64_t>(number)),
        kernel(setup.integer("kernel")),
        stride(setup.integer("stride", 1)),
        padding(setup.integer("padding")),
        dilation(setup.integer("dilation", 1)),
        groups(setup.integer("groups", 1)),
        to(dtype_named(setup.text("to"))),
        layout(setup.is("layout", "last") ? Layout::channels_last : Layout::channels_first),
        scatter{.reduce = aggregation_named(setup.text("reduce")),
                .include_self = setup.integer("self", 1) != 0},
        border(choice<PadMode>(setup, "border", {"constant", "replicate", "reflect", "circular"})),
        resizing{.mode = choice<Interpolation>(setup, "method",
                                               {"nearest", "nearest-exact", "linear", "cubic"}),
                 .antialias = setup.is("antialias", "on"),
                 .layout = layout} {}

  std::int64_t axis;
  Ints axes;
  double number;
  std::int64_t count, kernel, stride, padding, dilation, groups;
  DType to;
  Layout layout;
  ScatterOptions scatter;
  PadMode border;
  ResizeOptions resizing;
};

using X = const Tensors&;
using S = const Settings&;
using Op = std::function<Tensor(X, S)>;

Op unary(Tensor (*f)(const Tensor&)) {
  return [f](X x, S) { return f(x[0]); };
}

/// With one operand, the other is the number.
Op binary(Tensor (*f)(const Operand&, const Operand&)) {
  return [f](X x, S s) { return x.size() > 1 ? f(x[0], x[1]) : f(x[0], s.number); };
}

template <class Options>
Op reduction(Tensor (*f)(const Tensor&, const Options&)) {
  return [f](X x, S s) { return f(x[0], {.axes = s.axes}); };
}

template <class Options>
Op pooling(Tensor (*f)(const Tensor&, const Options&)) {
  return [f](X x, S s) {
    return f(x[0],
             {.kernel = s.kernel, .stride = s.stride, .padding = s.padding, .layout = s.layout});
  };
}

template <class Options>
Op loss(Tensor (*f)(const Tensor&, const Tensor&, const Options&)) {
  return [f](X x, S) { return f(x[0], x[1], {}); };
}

Tensor optional(X x, std::size_t index) { return index < x.size() ? x[index] : Tensor(); }

template <class Options>
Op convolution(Tensor (*f)(const Tensor&, const Tensor&, const Tensor&, const Options&)) {
  return [f](X x, S s) {
    return f(x[0], x[1], optional(x, 2),
             {.stride = s.stride,
              .padding = s.padding,
              .dilation = s.dilation,
              .groups = s.groups,
              .layout = s.layout});
  };
}

/// Running statistics, if there are any, are used in place of the batch's.
Tensor normalise_batch(X x, S s) {
  return batch_norm(x[0], x[1], x[2], optional(x, 3), optional(x, 4),
                    {.training = x.size() == 3, .layout = s.layout});
}

/// The last two operands say how far each sample's frames and labels fall short of the most.
Tensor ctc(X x, S /*settings*/) {
  return ctc_loss(x[0], x[1], x[0].size(0) - x[2], x[1].size(1) - x[3], {.blank = -1});
}

/// The sides draw different positions, so they give the weights at those.
Op weights_drawn(bool replacement) {
  return [replacement](X x, S s) {
    return take_along_axis(x[0], multinomial(x[0], s.count, {.replacement = replacement}), -1);
  };
}

/// Message passing: a base, the nodes' features, and the edges' sources and targets.
Tensor aggregate(X x, S s) { return index_reduce(x[0], x[3], gather(x[1], x[2]), 0, s.scatter); }

/// Of tanh(a x), by x.
Tensor layer_jacobian(X x, S /*settings*/) {
  return jacobian([&](X in) { return tanh(matmul(x[0], in[0])); }, {x[1]})[0];
}

const Op& op_named(const std::string& name) {
  static const std::map<std::string, Op> ops = {
      {"abs", unary(spool::abs)},
      {"lgamma", unary(spool::lgamma)},
      {"digamma", unary(spool::digamma)},
      {"polygamma", [](X x, S s) { return polygamma(s.count, x[0]); }},
      {"erfc", unary(spool::erfc)},
      {"erfinv", unary(spool::erfinv)},
      {"log_ndtr", unary(spool::log_ndtr)},
      {"logaddexp", binary(spool::logaddexp)},
      {"xlogy", binary(spool::xlogy)},
      {"jacobian", layer_jacobian},
      {"exp", unary(spool::exp)},
      {"expm1", unary(spool::expm1)},
      {"log", unary(spool::log)},
      {"log1p", unary(spool::log1p)},
      {"log2", unary(spool::log2)},
      {"sqrt", unary(spool::sqrt)},
      {"rsqrt", unary(spool::rsqrt)},
      {"square", unary(spool::square)},
      {"reciprocal", unary(spool::reciprocal)},
      {"sin", unary(spool::sin)},
      {"cos", unary(spool::cos)},
      {"tan", unary(spool::tan)},
      {"asin", unary(spool::asin)},
      {"atan", unary(spool::atan)},
      {"sinh", unary(spool::sinh)},
      {"tanh", unary(spool::tanh)},
      {"erf", unary(spool::erf)},
      {"isfinite", unary(spool::isfinite)},
      {"relu", unary(relu)},
      {"sigmoid", unary(sigmoid)},
      {"silu", unary(silu)},
      {"gelu", unary(gelu)},
      {"gelu_tanh", unary(gelu_tanh)},
      {"softplus", unary(softplus)},
      {"leaky_relu", [](X x, S) { return leaky_relu(x[0]); }},
      {"elu", [](X x, S) { return elu(x[0]); }},
      {"add", binary(add)},
      {"multiply", binary(multiply)},
      {"divide", binary(divide)},
      {"remainder", binary(spool::remainder)},
      {"pow", binary(spool::pow)},
      {"atan2", binary(spool::atan2)},
      {"maximum", binary(maximum)},
      {"less", binary(less)},
      {"equal", binary(equal)},
      {"clamp", [](X x, S) { return clamp(x[0], -1, 1); }},
      {"where",
       [](X x, S s) { return where(x[0], x[1], x.size() > 2 ? Operand(x[2]) : s.number); }},
      {"astype", [](X x, S s) { return astype(x[0], s.to); }},

      {"contiguous", unary(contiguous)},
      {"flip", [](X x, S s) { return flip(x[0], s.axes); }},
      {"tril", [](X x, S) { return tril(x[0]); }},
      {"triu", [](X x, S) { return triu(x[0]); }},
      {"pad",
       [](X x, S s) {
         return pad(x[0], {s.padding, s.padding}, {s.padding, s.padding}, {.mode = s.border});
       }},
      {"roll", [](X x, S s) { return roll(x[0], s.count, s.axis); }},
      {"tile", [](X x, S s) { return tile(x[0], s.axes); }},
      {"repeat_interleave", [](X x, S s) { return repeat_interleave(x[0], s.count, s.axis); }},
      {"slice", [](X x, S s) { return slice(x[0], s.axis, 1, -1, s.stride); }},
      {"concat", [](X x, S s) { return concat(x, s.axis); }},
      {"stack", [](X x, S s) { return stack(x, s.axis); }},

      {"sum", reduction(sum)},
      {"mean", reduction(mean)},
      {"prod", reduction(prod)},
      {"max", reduction(spool::max)},
      {"argmax", reduction(argmax)},
      {"any", reduction(any)},
      {"logsumexp", reduction(logsumexp)},
      {"var", reduction(var)},
      {"norm", reduction(spool::norm)},
      {"cumsum", [](X x, S s) { return cumsum(x[0], s.axis); }},

      {"gather", [](X x, S s) { return gather(x[0], x[1], {.axis = s.axis}); }},
      {"index_add", [](X x, S s) { return index_add(x[0], x[1], x[2], s.axis); }},
      {"take_along_axis", [](X x, S s) { return take_along_axis(x[0], x[1], s.axis); }},
      {"scatter_add", [](X x, S s) { return scatter_add(x[0], x[1], x[2], s.axis); }},
      {"index_copy", [](X x, S s) { return index_copy(x[0], x[1], x[2], s.axis); }},
      {"scatter", [](X x, S s) { return scatter(x[0], x[1], x[2], s.axis); }},
      {"index_reduce", [](X x, S s) { return index_reduce(x[0], x[1], x[2], s.axis, s.scatter); }},
      {"scatter_reduce",
       [](X x, S s) { return scatter_reduce(x[0], x[1], x[2], s.axis, s.scatter); }},
      {"aggregate", aggregate},
      {"bincount", [](X x, S) { return bincount(x[0], {.weights = optional(x, 1)}); }},
      {"unique", unary(spool::unique)},
      {"unique_all", [](X x, S) { return unique_all(x[0]).inverse; }},
      {"searchsorted", [](X x, S) { return searchsorted(x[0], x[1]); }},
      {"masked_fill", [](X x, S s) { return masked_fill(x[0], x[1], s.number); }},
      {"masked_select", [](X x, S) { return masked_select(x[0], x[1]); }},
      {"nonzero", unary(nonzero)},
      {"argsort", [](X x, S) { return argsort(x[0]); }},
      {"one_hot", [](X x, S s) { return one_hot(x[0], s.count); }},

      {"multinomial", weights_drawn(false)},
      {"multinomial_with_replacement", weights_drawn(true)},
      {"dropout", [](X x, S s) { return dropout(x[0], s.number); }},
      {"channel_dropout",
       [](X x, S s) { return channel_dropout(x[0], s.number, {.layout = s.layout}); }},

      {"softmax", [](X x, S s) { return softmax(x[0], s.axis); }},
      {"log_softmax", [](X x, S s) { return log_softmax(x[0], s.axis); }},
      {"cross_entropy",
       [](X x, S s) { return cross_entropy(x[0], x[1], {.label_smoothing = s.number}); }},
      {"nll_loss", loss(nll_loss)},
      {"mse_loss", loss(mse_loss)},
      {"bce", loss(binary_cross_entropy)},
      {"bce_with_logits", loss(binary_cross_entropy_with_logits)},
      {"l1_loss", loss(l1_loss)},
      {"huber_loss", loss(huber_loss)},
      {"cosine_similarity", loss(cosine_similarity)},
      {"normalize", [](X x, S) { return normalize(x[0]); }},
      {"ctc_loss", ctc},
      {"ctc_greedy_decode",
       [](X x, S) { return ctc_greedy_decode(x[0], x[0].size(0) - x[1]).labels; }},

      {"batch_norm", normalise_batch},
      {"layer_norm", [](X x, S) { return layer_norm(x[0], optional(x, 1), optional(x, 2)); }},
      {"rms_norm", [](X x, S) { return rms_norm(x[0], optional(x, 1), {.eps = 1e-6}); }},
      {"group_norm",
       [](X x, S s) {
         return group_norm(x[0], s.groups, optional(x, 1), optional(x, 2), {.layout = s.layout});
       }},
      {"weight_norm", [](X x, S) { return weight_norm(x[0], x[1]); }},
      {"matmul", [](X x, S) { return matmul(x[0], x[1]); }},
      {"linear", [](X x, S) { return linear(x[0], x[1], optional(x, 2)); }},
      {"attention",
       [](X x, S) {
         return scaled_dot_product_attention(x[0], x[1], x[2], {.bias = optional(x, 3)});
       }},
      {"causal_attention",
       [](X x, S) { return scaled_dot_product_attention(x[0], x[1], x[2], {.causal = true}); }},
      {"conv", convolution(conv)},
      {"conv_transpose", convolution(conv_transpose)},
      {"resize", [](X x, S s) { return resize(x[0], s.count, s.resizing); }},
      {"max_pool", pooling(max_pool)},
      {"avg_pool", pooling(avg_pool)},
      {"adaptive_max_pool",
       [](X x, S s) { return adaptive_max_pool(x[0], s.kernel, {.layout = s.layout}); }},
      {"adaptive_avg_pool",
       [](X x, S s) { return adaptive_avg_pool(x[0], s.kernel, {.layout = s.layout}); }},
  };
  if (!ops.contains(name)) throw std::runtime_error("the sweep has no op named " + name);
  return ops.at(name);
}

/// x with axis `from` moved to `to`.
Tensor moved(const Tensor& x, std::int64_t from, std::int64_t to) {
  Shape axes;
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) axes.push_back(axis);
  axes.erase(from);
  axes.insert(to, from);
  return permute(x, axes);
}

Tensor channels_last(const Tensor& x) { return clone(moved(x, 1, x.rank() - 1)); }
Tensor channels_first(const Tensor& x) { return moved(x, x.rank() - 1, 1); }

/// The same values, laid out in memory as the operand's tags say.
Tensor stored(const Tensor& x, const OperandText& operand) {
  if (const auto order = operand.tag("order")) {
    Shape axes;
    Shape inverse = x.shape();
    for (const char digit : *order) {
      inverse[digit - '0'] = axes.rank();
      axes.push_back(digit - '0');
    }
    return permute(clone(permute(x, axes)), inverse);
  }
  if (operand.tag("step")) return select(stack({x, x}, -1), -1, 0);
  if (operand.tag("part")) return slice(concat({x, x, x}, -1), -1, 0, x.size(-1));
  return x;
}

Tensors operands_of(const Setup& setup, const Tensors& inputs) {
  Tensors operands;
  for (const std::string& text : split(setup.text("operands"), ';')) {
    const OperandText operand(text);
    DType dtype = dtype_named(setup.text("dtype"));
    if (operand.tag("index")) dtype = DType::int64;
    if (operand.tag("bool")) dtype = DType::boolean;
    Tensor x = stored(astype(inputs[operands.size()], dtype), operand);
    if (operand.tag("sorted")) x = sort(x).values;
    if (operand.tag("shuffled")) x = argsort(x);
    if (operands.empty() && setup.is("layout", "last")) x = channels_last(x);
    const bool is_variable =
        is_floating(x.dtype()) && !operand.tag("const") && !setup.is("pass", "forward");
    operands.push_back(detach(x).set_requires_grad(is_variable));
  }
  return operands;
}

/// The case's op with its settings, and under autocast if it asks for that.
std::function<Tensor(X)> bound_op(const Setup& setup) {
  auto call = [&op = op_named(setup.text("op")), settings = Settings(setup)](X x) {
    return op(x, settings);
  };
  if (setup.text("autocast").empty()) return call;
  return [call, dtype = dtype_named(setup.text("autocast"))](X x) {
    const Autocast guard(dtype);
    return call(x);
  };
}

}  // namespace

Tensors constant_operands(const Setup& setup, const Tensors& inputs) {
  Tensors operands = operands_of(setup, inputs);
  for (Tensor& x : operands) x = clone(detach(x));
  return operands;
}

Shape result_shape(const Setup& setup, const Tensors& inputs) {
  const Tensor y = bound_op(setup)(operands_of(setup, inputs));
  return setup.is("layout", "last") ? channels_first(y).shape() : y.shape();
}

Step sweep_step(const Setup& setup, const Tensors& inputs) {
  const Tensors operands = operands_of(setup, inputs);
  Tensors variables;
  std::ranges::copy_if(operands, std::back_inserter(variables), &Tensor::requires_grad);
  const bool is_last = setup.is("layout", "last");
  const auto op = bound_op(setup);
  const Tensor seed =
      astype(is_last ? channels_last(inputs.back()) : inputs.back(), op(operands).dtype());
  return [=] {
    const Tensor y = op(operands);
    Tensors outputs = y.requires_grad() ? grad(y, variables, {.seed = seed}) : Tensors();
    outputs.push_back(y);
    if (is_last) {  // The peer's shapes are channels-first in either layout.
      if (y.requires_grad() && operands[0].requires_grad()) outputs[0] = channels_first(outputs[0]);
      outputs.back() = channels_first(y);
    }
    return outputs;
  };
}

}  // namespace bench
