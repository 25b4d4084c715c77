// What a back end is told about a sparse factorisation: a tree of dense fronts, and an order in
// which to visit them.
//
// A supernode is a run of `width` columns of L that share the `below` rows under them. Its front is
// the Hermitian matrix on those width + below rows and columns, kept as two column-major parts:
//
//   [ panel .      ]     The panel becomes the supernode's part of L. The update is the Schur
//   [ panel update ]     complement, which is added into the front of the parent (extend-add).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <spool/core/tensor.h>

namespace spool::detail {

/// What children hand to their parents: `below` squared elements, or `below` for each right-hand
/// side. It indexes the arrays in what follows.
enum Payload : std::uint8_t { matrices, vectors };

/// The reverse sweep takes a wide supernode in strips of this many columns.
inline constexpr std::int64_t strip_width = 32;

/// Supernodes are numbered in postorder.
struct Supernode {
  std::int64_t panel;        ///< Where its panel starts in the factor.
  std::int64_t first_row;    ///< Where its `below` rows start in Schedule::rows_in_parent.
  std::int64_t first_entry;  ///< Where its entries start in Schedule::entries.
  std::int64_t entries;
  std::int64_t slot[2];  ///< Where its payload lies in the workspace.
  std::int64_t scratch;  ///< Room for a panel and a square strip, in the task's own workspace.
  std::int32_t first_column;
  std::int32_t width;
  std::int32_t below;
  std::int32_t first_child;   ///< -1 for none.
  std::int32_t next_sibling;  ///< -1 for none.
  bool leaves_task;           ///< Its parent is in another task, so its slots are shared.
};

/// A stored entry of A's lower triangle, which the ordering may have taken above the diagonal.
struct FrontEntry {
  /// For `mirror`: the matrix stores nothing above its diagonal.
  static constexpr std::int64_t lower_only = -1;
  /// For `mirror`: it does, but this entry is on the diagonal, or its mirror image is not stored.
  static constexpr std::int64_t unpaired = -2;

  std::int64_t source;  ///< Its position among the values.
  std::int64_t mirror;  ///< That of its mirror image, or one of the above.
  std::int32_t row;     ///< In the front.
  std::int32_t column;
};

/// Consecutive supernodes, which one executor visits in turn.
struct Task {
  std::int32_t first;
  std::int32_t end;
  double work;
  /// Whether it is one supernode, which could keep the whole device busy.
  bool is_large;
  /// Where its own workspace starts, if all the tasks of its stage have theirs at once.
  std::int64_t own[2];
};

/// In elements.
struct WorkspaceSize {
  std::int64_t shared = 0;
  std::int64_t of_one_task = 0;   ///< The most that any task has to itself.
  std::int64_t of_one_stage = 0;  ///< The most that all those of a stage have.
};

/// The tasks of a stage need only those of earlier stages. The large ones come first, and each kind
/// in order of falling work.
struct Schedule {
  std::int64_t copies = 1;  ///< How many matrices of a batch share this.
  std::int64_t columns = 0;
  std::int64_t values = 0;
  std::int64_t factor_size = 0;
  WorkspaceSize workspace[2];
  std::vector<Supernode> nodes;
  std::vector<Task> tasks;
  std::vector<std::int64_t> stage_starts = {0};

  // On the device. Structs are stored as bytes.
  Tensor device_nodes;
  Tensor device_tasks;
  Tensor entries;
  Tensor rows_in_parent;  ///< int32: for each row of an update, its row in the parent's front.

  std::int64_t stages() const { return static_cast<std::int64_t>(stage_starts.size()) - 1; }
  std::span<const Task> stage(std::int64_t index) const {
    return {tasks.data() + stage_starts[index], tasks.data() + stage_starts[index + 1]};
  }
  Device device() const { return entries.device(); }
};

/// The task sizes that suit a back end, in the units of front_work.
struct Granularity {
  double task;   ///< Subtrees are packed into tasks of up to this much.
  double large;  ///< A supernode outside those is large from here on.
};

/// About the floating-point operations that would take as long as a supernode does.
inline double front_work(double width, double below) {
  const double size = width + below;
  return width * (width * width / 3 + size * below) + 20 * size * size + 4000;
}

/// Fills in the tasks, the stages and the workspace, given the nodes' sizes and children.
void plan_tasks(Schedule& schedule, Granularity granularity);

}  // namespace spool::detail
