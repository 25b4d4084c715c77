// One thread's walk through a task.
//
// Most supernodes take less time than a few reads from memory do, and what they read is scattered.
// So a thread asks for the data of a step shortly before it gets there.
#pragma once

#include <algorithm>
#include <cstdint>

#include <spool/ops/cholesky/detail/derivative_steps.h>

namespace spool::detail::cpu {

/// Inlined, or the compiler would find that it has no effect. The same holds for the others.
template <class T>
[[gnu::always_inline]] inline void prefetch(const T* first, std::int64_t count) {
  constexpr std::int64_t line = 64 / sizeof(T);
  constexpr std::int64_t most = 128 * line;
  for (std::int64_t i = 0; i < std::min(count, most); i += line) __builtin_prefetch(first + i);
}

template <class T>
[[gnu::always_inline]] inline void prefetch(Block<T> panel) {
  prefetch(panel.data, panel.rows * panel.columns);
}

/// Any of the three may be null.
template <class T>
[[gnu::always_inline]] inline void prefetch(const Panels<T> (&all)[3], const Supernode& node,
                                            std::int64_t copy) {
  for (const Panels<T>& panels : all) {
    if (panels.data != nullptr) prefetch(panels.of(node, copy));
  }
}

template <class T>
[[gnu::always_inline]] inline void prefetch(const T* values, const FrontEntry* entries,
                                            const Supernode& node) {
  for (std::int64_t e = 0; e < std::min<std::int64_t>(node.entries, 64); ++e) {
    const FrontEntry& entry = entries[node.first_entry + e];
    __builtin_prefetch(values + entry.source);
    __builtin_prefetch(values + entry.mirror);
  }
}

template <class T>
[[gnu::always_inline]] inline void prefetch(const Unknowns<T>& x, const Supernode& node,
                                            std::int64_t copy) {
  for (std::int64_t j = 0; j < std::min(node.width, 16); ++j) {
    prefetch(&x.first(copy * x.per_copy, x.places[node.first_column + j]), x.first.rows);
  }
}

template <class Step>
void prefetch_for(const Step& /*step*/, const Supernode& /*node*/, std::int64_t /*copy*/) {}

template <class T>
[[gnu::always_inline]] inline void prefetch_for(const FactorStep<T>& step, const Supernode& node,
                                                std::int64_t copy) {
  prefetch(step.a.values + copy * step.a.pattern.entries, step.entries, node);
  prefetch(step.factor.of(node, copy));
}

template <class T>
[[gnu::always_inline]] inline void prefetch_for(const ReverseStep<T>& step, const Supernode& node,
                                                std::int64_t copy) {
  prefetch(step.result + copy * step.result_per_copy, step.entries, node);
  prefetch({step.factor, step.seed, step.whole}, node, copy);
}

template <class T>
[[gnu::always_inline]] inline void prefetch_for(const TangentStep<T>& step, const Supernode& node,
                                                std::int64_t copy) {
  if (step.at_entries != nullptr) {
    prefetch(step.at_entries + copy * step.entries_per_copy, step.entries, node);
  }
  prefetch({step.factor, step.whole, step.result}, node, copy);
}

template <class T>
[[gnu::always_inline]] inline void prefetch_for(const HermitianProductStep<T>& step,
                                                const Supernode& node, std::int64_t copy) {
  prefetch({step.hermitian, step.triangular, step.result}, node, copy);
}

template <class T, bool is_backward>
[[gnu::always_inline]] inline void prefetch_for(const SolveStep<T, is_backward>& step,
                                                const Supernode& node, std::int64_t copy) {
  prefetch(step.b, node, copy);
  if (step.x.first.data != step.b.first.data) prefetch(step.x, node, copy);
  // The kernel for one right-hand side fetches panels itself.
  if (step.payloads > 1) prefetch(step.factor.of(node, copy));
}

/// Calls `run(visit)` at each supernode, in the step's order.
template <class Step, class Run>
void walk_task(const Step& step, Visit<typename Step::Element> visit, const Task& task,
               const Run& run) {
  constexpr std::int32_t ahead = 2;
  const auto at = [&](std::int32_t i) {
    return Step::descends ? task.end - 1 - i : task.first + i;
  };
  const std::int32_t count = task.end - task.first;
  for (std::int32_t i = 0; i < count; ++i) {
    if (i + ahead < count) prefetch_for(step, visit.tree.nodes[at(i + ahead)], visit.copy);
    visit.index = at(i);
    run(visit);
  }
}

}  // namespace spool::detail::cpu
