#include <dnnl.hpp>

#include <algorithm>
#include <memory>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include <spool/core/check.h>
#include <spool/core/cpu/onednn.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/conv/detail/plan_cache.h>

namespace spool::detail::cpu {
namespace {

using Description = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
constexpr auto f32 = dnnl::memory::data_type::f32;

const dnnl::engine& engine() {
  static const auto& instance = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return instance;
}

/// A primitive that owns no scratch memory can be run by several threads at once.
dnnl::primitive_attr with_user_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

Tensor allocate_for(const Description& description) {
  return allocate({description.get_size()}, DType::uint8, Device::cpu());
}

struct Step {
  dnnl::primitive primitive;
  Description scratch;

  Step() = default;
  explicit Step(const dnnl::primitive_desc_base& chosen)
      : primitive(chosen.get()), scratch(chosen.scratchpad_desc()) {}

  void run(dnnl::stream& stream, std::unordered_map<int, dnnl::memory> arguments) const {
    const Tensor memory = allocate_for(scratch);
    arguments.emplace(DNNL_ARG_SCRATCHPAD, dnnl::memory(scratch, engine(), memory.raw_data()));
    primitive.execute(stream, arguments);
    stream.wait();
  }
};

/// A tensor's layout in spool and the layout that the primitive wants, with a reorder if they
/// differ.
struct Argument {
  int id = 0;
  bool is_result = false;
  Description held;
  Description wanted;
  Step reorder;
};

struct Plan {
  Step convolution;
  Argument x;
  Argument weight;
  Argument y;
  Description bias;
  bool is_reference;
};

/// Where oneDNN has no kernel for a shape or a processor, it falls back on slow reference code.
/// Except on x86, the GEMM of its im2col method is such code too.
bool is_reference(const dnnl::primitive_desc_base& chosen) {
  const std::string_view name = chosen.impl_info_str();
  return name.starts_with("ref") || name.ends_with(":ref");
}

/// oneDNN lists sizes channels first, whatever their order in memory.
Description describe_images(Shape shape, Layout layout) {
  Strides strides = contiguous_strides(shape);
  if (layout == Layout::channels_last) {
    for (Shape* list : {&shape, &strides})
      std::rotate(list->begin() + 1, list->end() - 1, list->end());
  }
  return {Dims(shape.begin(), shape.end()), f32, Dims(strides.begin(), strides.end())};
}

Shape grouped_weight_shape(const Convolution& conv) {
  Shape shape = conv.weight_shape();
  if (conv.groups > 1) {
    shape[0] /= conv.groups;
    shape.insert(0, conv.groups);
  }
  return shape;
}

Description any_format(const Shape& shape) {
  return {Dims(shape.begin(), shape.end()), f32, dnnl::memory::format_tag::any};
}

/// Chooses an implementation. `hint` is the forward pass's choice, which the others follow.
template <class Primitive, class... Hint>
auto choose(const auto& problem, const Hint&... hint) {
  return std::apply(
      [&](const auto&... parts) {
#if DNNL_VERSION_MAJOR >= 3
        return
            typename Primitive::primitive_desc(engine(), parts..., hint..., with_user_scratchpad());
#else
        return typename Primitive::primitive_desc(typename Primitive::desc(parts...),
                                                  with_user_scratchpad(), engine(), hint...);
#endif
      },
      problem);
}

Argument connect(int id, bool is_result, const Description& held, const Description& wanted) {
  Argument argument{id, is_result, held, wanted, {}};
  if (held != wanted) {
    argument.reorder =
        Step(dnnl::reorder::primitive_desc(engine(), is_result ? wanted : held, engine(),
                                           is_result ? held : wanted, with_user_scratchpad()));
  }
  return argument;
}

Plan make_plan(ConvPass pass, const Convolution& conv, bool has_bias) {
  const Layout layout = conv.window.layout;
  const Description held_x = describe_images(conv.x_shape(), layout);
  const Description held_y = describe_images(conv.y_shape(), layout);
  const Description held_weight =
      describe_images(grouped_weight_shape(conv), Layout::channels_first);
  // The fast kernels read channels_last in place, and need channels_first reordered.
  const bool in_place = layout == Layout::channels_last;
  const Description x = in_place ? held_x : any_format(conv.x_shape());
  const Description y = in_place ? held_y : any_format(conv.y_shape());
  const Description weight = any_format(grouped_weight_shape(conv));
  const Description bias =
      has_bias ? describe_images({conv.filters}, Layout::channels_first) : Description();

  Dims stride, gaps, before, after;
  for (std::int64_t i = 3 - conv.window.rank; i < 3; ++i) {
    const WindowAxis& axis = conv.window.axes[i];
    stride.push_back(axis.stride);
    gaps.push_back(axis.dilation - 1);
    before.push_back(axis.before);
    after.push_back(axis.after);
  }
  // Direct, as Winograd's method is less accurate.
  constexpr auto direct = dnnl::algorithm::convolution_direct;
  constexpr auto training = dnnl::prop_kind::forward_training;
  const auto forward = choose<dnnl::convolution_forward>(
      std::tie(training, direct, x, weight, bias, y, stride, gaps, before, after));
  const auto backward = std::tie(direct, x, weight, y, stride, gaps, before, after);

  const auto plan_for = [&](const dnnl::primitive_desc_base& chosen, int x_id, int weight_id,
                            int y_id) {
    const auto argument = [&](int id, ConvPass writer, const Description& held) {
      return connect(id, pass == writer, held, chosen.query_md(dnnl::query::exec_arg_md, id));
    };
    return Plan{Step(chosen),
                argument(x_id, ConvPass::input_gradient, held_x),
                argument(weight_id, ConvPass::weight_gradient, held_weight),
                argument(y_id, ConvPass::forward, held_y),
                bias,
                is_reference(chosen)};
  };
  if (pass == ConvPass::forward) {
    return plan_for(forward, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST);
  }
  if (pass == ConvPass::input_gradient) {
    return plan_for(choose<dnnl::convolution_backward_data>(backward, forward), DNNL_ARG_DIFF_SRC,
                    DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST);
  }
  return plan_for(choose<dnnl::convolution_backward_weights>(backward, forward), DNNL_ARG_SRC,
                  DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST);
}

void execute(const Plan& plan, const ConvTensors& tensors) {
  struct Bound {
    const Argument& argument;
    const Tensor& held;
    Tensor reordered = {};
  };
  Bound bound[] = {{plan.x, tensors.x}, {plan.weight, tensors.weight}, {plan.y, tensors.y}};
  const auto wrap = [](const Description& description, const Tensor& tensor) {
    return dnnl::memory(description, engine(), tensor.raw_data());
  };
  dnnl::stream stream(engine());
  std::unordered_map<int, dnnl::memory> arguments;
  for (auto& [argument, held, reordered] : bound) {
    if (argument.reorder.primitive) reordered = allocate_for(argument.wanted);
    arguments[argument.id] = wrap(argument.wanted, reordered.defined() ? reordered : held);
    if (reordered.defined() && !argument.is_result) {
      argument.reorder.run(stream, {{DNNL_ARG_FROM, wrap(argument.held, held)},
                                    {DNNL_ARG_TO, arguments[argument.id]}});
    }
  }
  if (tensors.bias.defined()) arguments[DNNL_ARG_BIAS] = wrap(plan.bias, tensors.bias);
  plan.convolution.run(stream, arguments);
  for (const auto& [argument, held, reordered] : bound) {
    if (reordered.defined() && argument.is_result) {
      argument.reorder.run(stream, {{DNNL_ARG_FROM, arguments[argument.id]},
                                    {DNNL_ARG_TO, wrap(argument.held, held)}});
    }
  }
}

void convolve_on_one_thread(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  const bool has_bias = tensors.bias.defined();
  const OneDnnCall call;
  try {
    const auto plan = immortal<ConvPlanCache<Plan>>().find(pass, conv, {has_bias}, [&] {
      return std::make_shared<const Plan>(make_plan(pass, conv, has_bias));
    });
    if (plan->is_reference) return convolve_by_im2col(pass, conv, tensors);
    execute(*plan, tensors);
  } catch (const dnnl::error& error) {
    if (error.status == dnnl_unimplemented) return convolve_by_im2col(pass, conv, tensors);
    if (error.status == dnnl_out_of_memory) {
      fail<OutOfMemory>("conv: oneDNN has no memory for the input {}", conv.x_shape());
    }
    fail<Error>("conv: oneDNN failed on the input {} and the weight {}: {}", conv.x_shape(),
                conv.weight_shape(), error.what());
  }
}

}  // namespace

bool onednn_uses_avx2() {
  const dnnl::cpu_isa isa = dnnl::get_effective_cpu_isa();
  return isa == dnnl::cpu_isa::avx2 || isa == dnnl::cpu_isa::avx2_vnni;
}

void convolve_with_onednn(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  convolve_in_pieces(pass, conv, tensors, convolve_on_one_thread);
}

}  // namespace spool::detail::cpu
