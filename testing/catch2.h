// Opt-in support for Catch2, version 2 or 3, which this header includes:
//
//   CHECK_THAT(gradcheck(f, {x}), spool::testing::passes());
#pragma once

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <string>

#include <spool/transforms/gradcheck.h>

template <>
struct Catch::StringMaker<spool::GradcheckResult> {
  static std::string convert(const spool::GradcheckResult& result) { return result.report(); }
};

namespace spool::testing {

/// The base of a matcher in either version.
template <class T>
#if __has_include(<catch2/catch_all.hpp>)
using Matcher = Catch::Matchers::MatcherBase<T>;
#else
using Matcher = Catch::MatcherBase<T>;
#endif

/// Matches a gradient check that passed. A failed assertion prints the check's report.
struct Passes : Matcher<GradcheckResult> {
  bool match(const GradcheckResult& result) const override { return static_cast<bool>(result); }
  std::string describe() const override { return "\nshould pass"; }
};

inline Passes passes() { return {}; }

}  // namespace spool::testing
