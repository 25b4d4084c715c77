// The sweep's cases that are not one op of dense tensors: optimisers, pipelines, files and sparse
// matrices. They run on the CPU only. peer/tasks_peer.py has the same in Python.
#pragma once

#include <string>

#include "../workloads.h"

namespace bench {

struct Task {
  /// The operands hold their values and need no gradient. It may change them.
  std::function<Work(const Setup& setup, const Tensors& operands)> prepare;
  /// The ways in which a user of Python could do the same.
  Variants peers;
};

/// Null if there is no such task.
const Task* task_named(const std::string& name);

}  // namespace bench
