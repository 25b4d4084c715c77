// Each optimiser's step on one element: the weight w, its gradient g and its running averages. V is
// a number on a GPU, and a vector on the CPU.
//
// This is the body of a namespace, because vector code is compiled once for each instruction set.

template <class Real, class V>
SPOOL_HOST_DEVICE void update(const SgdStep<Real>& step, V& w, V g, V& b, V& /*unused*/) {
  if (step.decay != 0) g = fma(step.decay, w, g);
  if (step.momentum != 0) {
    b = fma(step.momentum, b, g);
    g = step.nesterov ? fma(step.momentum, b, g) : b;
  }
  w = fma(-step.rate, g, w);
}

template <class Real, class V>
SPOOL_HOST_DEVICE void update(const AdamStep<Real>& step, V& w, V g, V& m, V& v) {
  if (step.decay != 0) g = fma(step.decay, w, g);
  m = fma(step.gain1, g - m, m);
  v = fma(step.gain2 * g, g, step.beta2 * v);
  w = fma(-step.rate, m / fma(step.root_scale, sqrt(v), step.eps), step.shrink * w);
}
