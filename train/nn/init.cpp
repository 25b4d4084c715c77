#include <spool/train/nn/init.h>

#include <cmath>

#include <spool/autograd/grad_mode.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/ops/create/random.h>
#include <spool/ops/elementwise/arithmetic.h>

namespace spool::nn {
namespace {

struct Fans {
  double in;
  double out;
};

Fans fans_of(const char* op, const Tensor& weight) {
  detail::check_floating(op, "the weight", weight);
  if (weight.rank() < 2) {
    detail::fail("{}: the weight has shape {}, but needs two axes or more", op, weight.shape());
  }
  const double cells = weight.shape().sub(2, weight.rank()).numel();
  return {cells * weight.size(1), cells * weight.size(0)};
}

double xavier_variance(const char* op, const Tensor& weight, double gain) {
  const Fans fans = fans_of(op, weight);
  detail::check_finite(op, "the gain", gain);
  return gain * gain * 2 / (fans.in + fans.out);
}

double kaiming_variance(const char* op, const Tensor& weight, const KaimingOptions& options) {
  const Fans fans = fans_of(op, weight);
  detail::check_finite(op, "the slope", options.slope);
  return 2 / ((1 + options.slope * options.slope) * (options.fan_out ? fans.out : fans.in));
}

void draw_uniform(const Tensor& weight, double variance) {
  const NoGrad unrecorded;
  const Tensor unit = rand_like(weight, {.dtype = compute_dtype(weight.dtype())});
  assign(weight, (2 * unit - 1) * std::sqrt(3 * variance));
}

void draw_normal(const Tensor& weight, double variance) {
  const NoGrad unrecorded;
  assign(weight, randn_like(weight) * std::sqrt(variance));
}

}  // namespace

void xavier_uniform(const Tensor& weight, double gain) {
  draw_uniform(weight, xavier_variance("xavier_uniform", weight, gain));
}

void xavier_normal(const Tensor& weight, double gain) {
  draw_normal(weight, xavier_variance("xavier_normal", weight, gain));
}

void kaiming_uniform(const Tensor& weight, const KaimingOptions& options) {
  draw_uniform(weight, kaiming_variance("kaiming_uniform", weight, options));
}

void kaiming_normal(const Tensor& weight, const KaimingOptions& options) {
  draw_normal(weight, kaiming_variance("kaiming_normal", weight, options));
}

}  // namespace spool::nn
