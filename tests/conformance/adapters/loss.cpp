#include <spool/ops/loss/loss.h>
#include <spool/ops/softmax/softmax.h>

#include "adapter.h"

namespace spool::conformance {
namespace {

Tensors call_softmax(const Arguments& arguments) {
  return {{"y", softmax(arguments.input("x"), arguments.integer("axis"))}};
}

Tensors call_log_softmax(const Arguments& arguments) {
  return {{"y", log_softmax(arguments.input("x"), arguments.integer("axis"))}};
}

Tensors call_cross_entropy(const Arguments& arguments) {
  const auto reduction = arguments.choice<Reduction>(
      "reduction", {{"none", Reduction::none}, {"sum", Reduction::sum}, {"mean", Reduction::mean}});
  const CrossEntropyOptions options{.reduction = reduction,
                                    .ignore_index = arguments.integer("ignore_index"),
                                    .label_smoothing = arguments.real("label_smoothing")};
  return {{"loss", cross_entropy(arguments.input("logits"), arguments.input("targets"), options)}};
}

}  // namespace

Adapters loss_adapters() {
  return {{"softmax", call_softmax},
          {"log_softmax", call_log_softmax},
          {"cross_entropy", call_cross_entropy}};
}

}  // namespace spool::conformance
