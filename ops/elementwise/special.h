// The special functions of statistics. They take any real dtype, and integers give float32. Each
// keeps its relative accuracy far into both tails, and so do its derivatives.
#pragma once

#include <cstdint>

#include <spool/core/operand.h>

namespace spool {

/// log |Gamma(x)|, which is +inf at the poles 0, -1, -2, ...
Tensor lgamma(const Tensor& x);
/// Its derivative. That is -inf at 0, +inf at -0 and NaN at the other poles.
Tensor digamma(const Tensor& x);
/// The n-th derivative of digamma, for n from 0 to 170. For n above 0, a pole gives the limit from
/// the right.
Tensor polygamma(std::int64_t n, const Tensor& x);

/// 1 - erf(x)
Tensor erfc(const Tensor& x);
/// The inverse of erf: infinite at -1 and 1, and NaN beyond.
Tensor erfinv(const Tensor& x);
/// The logarithm of the standard normal distribution function. Derivatives go up to order 32.
Tensor log_ndtr(const Tensor& x);

/// log(exp(a) + exp(b)), without overflow. Equal infinities share the gradient.
Tensor logaddexp(const Operand& a, const Operand& b);
/// a log(b), but 0 where a is 0 and b is not NaN. If b is then at most 0, both gradients are 0.
Tensor xlogy(const Operand& a, const Operand& b);

}  // namespace spool
