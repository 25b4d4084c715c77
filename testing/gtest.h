// Opt-in support for GoogleTest and GoogleMock, which this header includes:
//
//   EXPECT_THAT(gradcheck(f, {x}), spool::testing::passes());
#pragma once

#include <gmock/gmock.h>

#include <ostream>

#include <spool/transforms/gradcheck.h>

// The inner namespace keeps these apart from Catch2's.
namespace spool::testing::inline gtest {

/// Matches a gradient check that passed. A failed assertion prints the check's report.
struct Passes {
  using is_gtest_matcher = void;

  bool MatchAndExplain(const GradcheckResult& result, std::ostream* /*explanation*/) const {
    return static_cast<bool>(result);
  }
  void DescribeTo(std::ostream* stream) const { *stream << "passes"; }
  void DescribeNegationTo(std::ostream* stream) const { *stream << "does not pass"; }
};

inline Passes passes() { return {}; }

}  // namespace spool::testing::inline gtest
