// gradcheck as a user of GoogleTest calls it.
#include <gtest/gtest-spi.h>
#include <spool/spool.h>
#include <spool/testing/gtest.h>

namespace {

using spool::Tensor;
using spool::testing::passes;

/// The check of a sine whose gradient is multiplied by `factor`.
spool::GradcheckResult check_with(double factor) {
  const auto function = [=](const std::vector<Tensor>& in) {
    return factor * sin(in[0]) + (1 - factor) * sin(detach(in[0]));
  };
  return spool::gradcheck(function, {spool::tensor<double>({0.5, 1})});
}

TEST(Gradcheck, MatchesARightGradient) {
  EXPECT_THAT(check_with(1), passes());
  EXPECT_THAT(check_with(-1), testing::Not(passes()));
  EXPECT_TRUE(check_with(1));
  EXPECT_FALSE(check_with(-1));
}

TEST(Gradcheck, PrintsItsReport) {
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(check_with(-1), passes()), "the sign is wrong");
  EXPECT_NONFATAL_FAILURE(EXPECT_TRUE(check_with(-1)), "the sign is wrong");
}

}  // namespace
