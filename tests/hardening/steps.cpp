#include "hardening/steps.h"

#include "hardening/steps/parts.h"

namespace spool::test {

std::span<const Step> moving_steps() {
  static const std::vector<Step> moving = steps::moving_list();
  return moving;
}

std::span<const Step> all_steps() {
  static const std::vector<Step> all = [] {
    std::vector<Step> joined;
    for (const auto list :
         {steps::moving_list, steps::arithmetic_list, steps::layer_list, steps::matrix_list}) {
      for (const Step& step : list()) joined.push_back(step);
    }
    return joined;
  }();
  return all;
}

}  // namespace spool::test
