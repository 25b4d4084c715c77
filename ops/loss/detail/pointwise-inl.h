// Each PointwiseLoss and its derivative. V is a T on a GPU, and a vector of T on the CPU.
//
// This is the body of a namespace, because vector code is compiled once for each instruction set.
// V needs the functions of <cmath>, and `choose` in place of `?:`.

/// Unlike fmax, it keeps a NaN.
template <class V>
SPOOL_HOST_DEVICE V at_least(V x, double least) {
  return choose(x < V(least), V(least), x);
}

/// x held to [-limit, limit]. It keeps a NaN too.
template <class V>
SPOOL_HOST_DEVICE V clipped(V x, double limit) {
  return choose(x > V(limit), V(limit), at_least(x, -limit));
}

template <class T, class V>
SPOOL_HOST_DEVICE V pointwise_loss(PointwiseLoss kind, V x, V target) {
  if (kind.formula == PointwiseLoss::squared_error) return (x - target) * (x - target);
  if (kind.formula == PointwiseLoss::absolute_error) return abs(x - target);
  if (kind.formula == PointwiseLoss::huber) {
    const V slope = clipped(x - target, kind.delta);
    return slope * (x - target - V(0.5) * slope);
  }
  if (kind.formula == PointwiseLoss::soft_nll) {
    const V loss = 0 - target * x;
    return choose(x == -std::numeric_limits<T>::infinity(), choose(target == 0, 0, loss), loss);
  }
  if (kind.formula == PointwiseLoss::binary) {
    const V of_positive = target * at_least(log(x), least_log_probability);
    return (target - 1) * at_least(log1p(-x), least_log_probability) - of_positive;
  }
  // The target's probability for the class that the sign of x does not predict.
  const V wrong = choose(x < 0, target, 1 - target);
  return choose(wrong == 0, 0, wrong * abs(x)) + log1p(exp(-abs(x)));
}

template <class T, class V>
SPOOL_HOST_DEVICE V pointwise_slope(PointwiseLoss kind, V x, V target,
                                    const EndpointVariance& endpoints) {
  if (kind.formula == PointwiseLoss::squared_error) return 2 * (x - target);
  if (kind.formula == PointwiseLoss::absolute_error) {
    const V error = x - target;
    return choose(error < 0, -1, choose(error > 0, 1, error));
  }
  if (kind.formula == PointwiseLoss::huber) return clipped(x - target, kind.delta);
  if (kind.formula == PointwiseLoss::soft_nll) return -target;
  if (kind.formula == PointwiseLoss::binary_with_logits) {
    const V odds = exp(-abs(x));
    const V tail = odds / (1 + odds);
    return choose(x < 0, tail - target, (1 - target) - tail);
  }
  const V inside = at_least(x * (1 - x), std::numeric_limits<T>::min());
  return (x - target) /
         choose(x == 0, V(endpoints.at_zero), choose(x == 1, V(endpoints.at_one), inside));
}
