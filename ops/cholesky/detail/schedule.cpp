#include <spool/ops/cholesky/detail/schedule.h>

#include <algorithm>
#include <map>

namespace spool::detail {
namespace {

/// Assigns ranges of a workspace that is not yet allocated, first fit.
class Arena {
 public:
  std::int64_t take(std::int64_t size) {
    if (size == 0) return 0;
    const auto hole =
        std::ranges::find_if(holes_, [&](auto range) { return range.second >= size; });
    if (hole == holes_.end()) {
      end_ += size;
      peak_ = std::max(peak_, end_);
      return end_ - size;
    }
    const auto [start, room] = *hole;
    holes_.erase(hole);
    if (room > size) holes_.emplace(start + size, room - size);
    return start;
  }

  void give_back(std::int64_t start, std::int64_t size) {
    if (size == 0) return;
    auto next = holes_.lower_bound(start);
    if (next != holes_.end() && next->first == start + size) {
      size += next->second;
      next = holes_.erase(next);
    }
    if (next != holes_.begin() && std::prev(next)->first + std::prev(next)->second == start) {
      start = std::prev(next)->first;
      size += std::prev(next)->second;
      holes_.erase(std::prev(next));
    }
    if (start + size == end_) {
      end_ = start;
    } else {
      holes_.emplace(start, size);
    }
  }

  /// Rounded up, so that workspaces laid end to end are all aligned.
  std::int64_t peak() const { return (peak_ + 15) / 16 * 16; }

 private:
  std::map<std::int64_t, std::int64_t> holes_;  ///< From start to size.
  std::int64_t end_ = 0;
  std::int64_t peak_ = 0;
};

template <class Visit>
void for_each_child(const std::vector<Supernode>& nodes, std::int32_t parent, const Visit& visit) {
  for (std::int32_t c = nodes[parent].first_child; c >= 0; c = nodes[c].next_sibling) visit(c);
}

struct StagedTask {
  Task task;
  std::int64_t stage;
};

/// Small subtrees make up the first stage. Above them a supernode is a task in the stage after its
/// children's, except that a chain of small ones stays in one task, or a path would take a stage
/// for each link.
std::vector<StagedTask> cut_into_tasks(std::vector<Supernode>& nodes, Granularity granularity) {
  const auto count = static_cast<std::int32_t>(nodes.size());
  std::vector<double> subtree_work(count);
  std::vector<std::int32_t> parent(count, -1);
  for (std::int32_t s = 0; s < count; ++s) {
    subtree_work[s] = front_work(nodes[s].width, nodes[s].below);
    for_each_child(nodes, s, [&](std::int32_t c) {
      subtree_work[s] += subtree_work[c];
      parent[c] = s;
    });
  }

  std::vector<StagedTask> tasks;
  std::vector<std::size_t> task_of(count);
  for (std::int32_t s = 0; s < count;) {
    std::int32_t end = s + 1;
    double work = front_work(nodes[s].width, nodes[s].below);
    std::int64_t stage = 0;
    bool is_large = false;
    bool joins_last = !tasks.empty() && !tasks.back().task.is_large;
    if (subtree_work[s] <= granularity.task) {
      while (parent[end - 1] >= 0 && subtree_work[parent[end - 1]] <= granularity.task) {
        end = parent[end - 1] + 1;
      }
      work = subtree_work[end - 1];
      joins_last = joins_last && tasks.back().stage == 0 &&
                   tasks.back().task.work + work <= granularity.task;
    } else {
      is_large = work >= granularity.large;
      joins_last = joins_last && !is_large && parent[s - 1] == s;
      for_each_child(nodes, s, [&](std::int32_t c) {
        const std::int64_t ready = tasks[task_of[c]].stage + 1;
        stage = std::max(stage, ready);
        if (task_of[c] + 1 != tasks.size() && ready > tasks.back().stage) joins_last = false;
      });
    }
    if (!joins_last) tasks.push_back({{s, s, 0, is_large, {}}, stage});
    tasks.back().task.end = end;
    tasks.back().task.work += work;
    for (; s < end; ++s) task_of[s] = tasks.size() - 1;
  }
  for (std::int32_t s = 0; s < count; ++s) {
    nodes[s].leaves_task = parent[s] >= 0 && task_of[parent[s]] != task_of[s];
  }
  return tasks;
}

/// A payload lives from its supernode's visit to the parent's. That is the same span whichever way
/// the tree is swept, so one layout serves both.
void lay_out_workspace(Schedule& schedule, Payload payload) {
  std::vector<Supernode>& nodes = schedule.nodes;
  WorkspaceSize& size = schedule.workspace[payload];
  const auto size_of = [&](std::int32_t s) {
    return std::int64_t{nodes[s].below} * (payload == matrices ? nodes[s].below : 1);
  };
  Arena shared;
  for (std::int64_t stage = 0; stage < schedule.stages(); ++stage) {
    std::vector<std::int32_t> consumed;
    std::int64_t own_total = 0;
    for (auto t = schedule.stage_starts[stage]; t < schedule.stage_starts[stage + 1]; ++t) {
      Task& task = schedule.tasks[t];
      Arena own;
      for (std::int32_t s = task.first; s < task.end; ++s) {
        Supernode& node = nodes[s];
        node.slot[payload] = (node.leaves_task ? shared : own).take(size_of(s));
        if (payload == matrices) {
          const std::int64_t strip = std::min<std::int64_t>(node.width, strip_width);
          const auto scratch = std::int64_t{node.width} * (node.width + node.below) + strip * strip;
          node.scratch = own.take(scratch);
          own.give_back(node.scratch, scratch);
        }
        for_each_child(nodes, s, [&](std::int32_t c) {
          if (nodes[c].leaves_task) return consumed.push_back(c);
          own.give_back(nodes[c].slot[payload], size_of(c));
        });
      }
      task.own[payload] = own_total;
      own_total += own.peak();
      size.of_one_task = std::max(size.of_one_task, own.peak());
    }
    size.of_one_stage = std::max(size.of_one_stage, own_total);
    for (const std::int32_t c : consumed) shared.give_back(nodes[c].slot[payload], size_of(c));
  }
  size.shared = shared.peak();
}

}  // namespace

void plan_tasks(Schedule& schedule, Granularity granularity) {
  std::vector<StagedTask> tasks = cut_into_tasks(schedule.nodes, granularity);
  std::ranges::stable_sort(tasks, [](const StagedTask& a, const StagedTask& b) {
    if (a.stage != b.stage) return a.stage < b.stage;
    return a.task.is_large != b.task.is_large ? a.task.is_large : a.task.work > b.task.work;
  });
  for (const auto& [task, stage] : tasks) {
    schedule.tasks.push_back(task);
    schedule.stage_starts.resize(stage + 2);
    schedule.stage_starts.back() = static_cast<std::int64_t>(schedule.tasks.size());
  }
  lay_out_workspace(schedule, matrices);
  lay_out_workspace(schedule, vectors);
}

}  // namespace spool::detail
