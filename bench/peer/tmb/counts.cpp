// The model of examples/spatial_counts for TMB, with its three ways to find the prior's constant.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_VECTOR(y);
  DATA_IVECTOR(seen);
  DATA_SPARSE_MATRIX(identity);
  DATA_SPARSE_MATRIX(laplacian);
  DATA_SPARSE_MATRIX(laplacian_squared);
  DATA_STRING(constant);
  DATA_INTEGER(with_data);
  PARAMETER_VECTOR(theta);
  PARAMETER_VECTOR(u);

  const Type kappa_squared = 8 * exp(-2 * theta(0));
  const Type variance = 4 * M_PI * kappa_squared * exp(2 * theta(1));
  Type loss;
  if (constant == "root") {  // As the example does.
    const Eigen::SparseMatrix<Type> k = laplacian + kappa_squared * identity;
    const vector<Type> noise = k * u.matrix();
    const vector<Type> origin = vector<Type>::Zero(u.size());
    loss = noise.square().sum() / (2 * variance) + 2 * density::GMRF(k)(origin) +
           u.size() * log(variance / (2 * M_PI)) / 2;
  } else {
    const Eigen::SparseMatrix<Type> q = (laplacian_squared + 2 * kappa_squared * laplacian +
                                         kappa_squared * kappa_squared * identity) /
                                        variance;
    loss = density::GMRF(q, constant == "gmrf")(u);
  }
  if (!with_data) return loss;  // For TMB::normalize.

  for (int i = 0; i < y.size(); ++i) {
    const Type log_mean = theta(2) + u(seen(i));
    if (theta.size() == 3) {
      loss -= dpois(y(i), exp(log_mean), true);
    } else {
      loss -= dnbinom_robust(y(i), log_mean, 2 * log_mean - theta(3), true);
    }
  }
  return loss;
}
