// What the optimisers share. Their own rules are in rules.cpp.
#include <spool/train/optim/optim.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

#include <spool/autograd/widen.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/core/small_vector.h>
#include <spool/ops/create/create.h>
#include <spool/ops/optim/detail/kernels.h>
#include <spool/train/optim/parameters.h>
#include <spool/train/state_transfer.h>

namespace spool::optim {
namespace {

using detail::fail;

Tensor new_average(const Tensor& parameter) {
  return zeros_like(parameter, {.dtype = compute_dtype(parameter.dtype())});
}

Tensor wide_copy(const Tensor& values, const Tensor& parameter) {
  return detail::copy_of(values, compute_dtype(parameter.dtype()), parameter.device());
}

/// Converts what was kept for a parameter, if its module has been moved or cast since.
void follow(Tensor& kept, const Tensor& parameter) {
  if (kept.dtype() != compute_dtype(parameter.dtype()) || kept.device() != parameter.device()) {
    kept = wide_copy(kept, parameter);
  }
}

std::string key(std::size_t position, const char* field) {
  return fmt::format("{}.{}", position, field);
}

std::string rate_key(std::size_t group) { return fmt::format("group.{}.fixed_rate", group); }

}  // namespace

Optimizer::Optimizer(const char* name, TensorList parameters, Schedule schedule,
                     detail::StepRule rule)
    : name_(name) {
  if (parameters.empty()) fail("{}: there are no parameters", name);
  append_group(parameters, std::move(schedule), std::move(rule));
}

std::int64_t Optimizer::append_group(TensorList parameters, Schedule schedule,
                                     detail::StepRule rule) {
  detail::check_parameters(name_, parameters);
  detail::check_apart(name_, parameters);
  groups_.push_back({std::move(schedule), std::move(rule)});
  for (const Tensor& parameter : parameters) {
    const auto [found, is_new] = slot_of_.try_emplace(&detail::body_of(parameter), slots_.size());
    if (is_new) slots_.push_back({parameter, listed_count_});
    Slot& slot = slots_[found->second];
    slot.group = groups_.size() - 1;
    // An average that the new rule does not keep would be missing from the state, and go stale.
    std::ranges::fill(std::span(slot.averages).subspan(groups_.back().rule.average_names.size()),
                      Tensor());
    ++listed_count_;
  }
  return group_count() - 1;
}

void Optimizer::check_group(const char* op, std::int64_t group) const {
  if (group < 0 || group >= group_count()) {
    fail("{}: the group is {}, but those of this {} are 0 to {}", op, group, name_,
         group_count() - 1);
  }
}

std::span<Optimizer::Group> Optimizer::chosen_groups(std::optional<std::int64_t> group) {
  if (!group) return groups_;
  check_group("set_learning_rate", *group);
  return {&groups_[*group], 1};
}

double Optimizer::learning_rate(std::int64_t group) const {
  check_group("learning_rate", group);
  const Group& chosen = groups_[group];
  return chosen.fixed_rate ? *chosen.fixed_rate : chosen.schedule(step_count_);
}

void Optimizer::set_learning_rate(double rate, std::optional<std::int64_t> group) {
  detail::check_not_negative("set_learning_rate", "the rate", rate);
  for (Group& chosen : chosen_groups(group)) chosen.fixed_rate = rate;
}

void Optimizer::set_learning_rate(const Schedule& schedule, std::optional<std::int64_t> group) {
  for (Group& chosen : chosen_groups(group)) {
    chosen.schedule = schedule;
    chosen.fixed_rate.reset();
  }
}

void Optimizer::prepare(Slot& slot) const {
  const Tensor& parameter = slot.parameter;
  for (Tensor& average : std::span(slot.averages, groups_[slot.group].rule.average_names.size())) {
    if (!average.defined()) average = new_average(parameter);
    follow(average, parameter);
  }
  if (detail::is_half(parameter.dtype())) {
    if (!slot.master.defined()) slot.master = wide_copy(parameter, parameter);
    follow(slot.master, parameter);
  } else if (slot.master.defined()) {
    slot.master = Tensor();
  }
}

void Optimizer::step() {
  struct Operands {
    Slot* slot;
    Tensor values;
    Tensor gradient;
    Tensor rows = {};  ///< This and the next are set if only some rows are stepped.
    Tensor firsts = {};

    /// Those of one kind go to one kernel call.
    auto kind() const {
      return std::tuple(slot->group, values.device().is_cpu(), values.device().index(),
                        values.dtype());
    }
  };

  if (groups_.empty()) fail("step: this {} was moved from", name_);
  const detail::OpScope scope("optimizer step");
  // Rates and tensors come first, so that a bad rate or a lack of memory leaves no half-done step.
  detail::SmallVector<double, 8> rates;
  for (std::int64_t group = 0; group < group_count(); ++group) {
    rates.emplace_back(learning_rate(group));
  }
  detail::SmallVector<Operands, 32> pending;
  for (Slot& slot : slots_) {
    const Tensor& parameter = slot.parameter;
    if (!parameter.has_grad()) continue;
    prepare(slot);
    if (groups_[slot.group].rule.keeps_to_rows && parameter.has_sparse_grad()) {
      const auto [merged, firsts] = detail::merge_rows(parameter.sparse_grad());
      pending.emplace_back(&slot, detail::packed(parameter), merged.values, merged.rows, firsts);
    } else {
      pending.emplace_back(&slot, detail::packed(parameter), detail::packed(parameter.grad()));
    }
  }

  if (!std::ranges::is_sorted(pending, {}, &Operands::kind)) {
    std::ranges::sort(pending, {}, &Operands::kind);
  }
  for (Operands* first = pending.begin(); first != pending.end();) {
    const std::size_t group = first->slot->group;
    const Device device = first->values.device();
    const DType dtype = first->values.dtype();
    const detail::StepRule& rule = groups_[group].rule;
    Operands* const last =
        std::ranges::upper_bound(first, pending.end(), first->kind(), {}, &Operands::kind);
    detail::SmallVector<detail::ParameterUpdate, 32> whole;
    detail::SmallVector<detail::RowUpdate, 4> by_rows;
    for (; first != last; ++first) {
      const auto& [slot, values, gradient, rows, firsts] = *first;
      detail::ParameterUpdate update{
          .values = values.raw_data(),
          .master = slot->master.defined() ? slot->master.data<float>() : nullptr,
          .gradient = gradient.raw_data(),
          .averages = {},
          .count = gradient.numel() * (is_complex(dtype) ? 2 : 1),
          .step = ++slot->step_count};
      for (std::size_t i = 0; i < rule.average_names.size(); ++i) {
        update.averages[i] = slot->averages[i].raw_data();
      }
      if (update.count == 0) continue;
      if (rows.defined()) {
        by_rows.emplace_back(update, rows.data<std::int64_t>(), firsts.data<std::int64_t>(),
                             update.count / rows.numel());
      } else {
        whole.emplace_back(update);
      }
    }
    rule.apply({.device = device,
                .dtype = real_dtype(dtype),
                .parameters = {whole.begin(), whole.size()},
                .by_rows = {by_rows.begin(), by_rows.size()}},
               rates[group]);
  }

  for (const Operands& done : pending) {
    if (!done.values.is(done.slot->parameter)) detail::copy(done.slot->parameter, done.values);
    detail::mark_written(done.slot->parameter);
  }
  ++step_count_;
  for (const Operands& done : pending) scope.check(done.slot->parameter, done.gradient);
}

void Optimizer::zero_grad() const {
  for (const Slot& slot : slots_) slot.parameter.zero_grad();
}

TensorMap Optimizer::counters() const {
  TensorMap counters{{"step", tensor<std::int64_t>({step_count_}, {})}};
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    counters[rate_key(group)] = tensor<double>(
        {groups_[group].fixed_rate.value_or(std::numeric_limits<double>::quiet_NaN())}, {});
  }
  for (const Slot& slot : slots_) {
    counters[key(slot.position, "step")] = tensor<std::int64_t>({slot.step_count}, {});
  }
  return counters;
}

TensorMap Optimizer::state() const { return detail::copy_state(state_view()); }

TensorMap Optimizer::state_view() const {
  TensorMap state = counters();
  for (Slot slot : slots_) {
    prepare(slot);
    const auto names = groups_[slot.group].rule.average_names;
    for (std::size_t i = 0; i < names.size(); ++i) {
      state[key(slot.position, names[i])] = slot.averages[i];
    }
    if (slot.master.defined()) state[key(slot.position, detail::master_name)] = slot.master;
  }
  return state;
}

SkippedState Optimizer::load_state(const TensorMap& state, const LoadStateOptions& options) {
  // The scalars are checked first, so that the large tensors can be written in place.
  TensorMap destinations = counters();
  detail::write_state(destinations, state, {.strict = false});
  const std::int64_t step_count = detail::read_count(destinations, "step");
  std::vector<Group> groups = groups_;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const std::string name = rate_key(group);
    const auto rate = destinations.at(name).item<double>();
    if (!std::isnan(rate)) detail::check_not_negative("load_state", name, rate);
    groups[group].fixed_rate = std::isnan(rate) ? std::nullopt : std::optional(rate);
  }

  TensorMap given = state;
  std::vector<Slot> slots = slots_;
  for (Slot& slot : slots) {
    slot.step_count = detail::read_count(destinations, key(slot.position, "step"));
    prepare(slot);
    const auto names = groups[slot.group].rule.average_names;
    for (std::size_t i = 0; i < names.size(); ++i) {
      destinations[key(slot.position, names[i])] = slot.averages[i];
    }
    const std::string master = key(slot.position, detail::master_name);
    if (slot.master.defined() && given.contains(master)) {
      destinations[master] = slot.master;
    } else {
      given.erase(master);
      slot.master = Tensor();
    }
  }
  SkippedState skipped = detail::write_state(destinations, given, options);
  step_count_ = step_count;
  groups_ = std::move(groups);
  slots_ = std::move(slots);
  return skipped;
}

}  // namespace spool::optim
