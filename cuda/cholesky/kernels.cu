// One launch takes a whole stage of a sweep, or a whole batch of dense matrices. A small task is
// one thread block's, and a large one is a team's.
#include <algorithm>

#include <spool/core/raw.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/cholesky/library.h>
#include <spool/cuda/cholesky/team_executor.h>
#include <spool/ops/cholesky/detail/multifrontal.h>

namespace spool::detail::cuda {
namespace {

/// The workers are as many blocks as an H100 holds at once.
constexpr Granularity task_sizes{
    .task = 3e5, .share = 0, .large = 1e6, .workers = 132 * Team::resident};

/// A stage's tasks, for all copies.
template <class T>
struct Stage {
  Tree tree;
  const Task* tasks;
  int count;
  std::int64_t workers;  ///< Of one copy.
  std::int64_t copies;
  TeamProgress* progress;  ///< For each task and copy.
  /// For each copy, what its tasks share and then what those of a stage have to themselves.
  T* workspace;
  std::int64_t shared_size;
  std::int64_t workspace_size;

  __device__ int task_of(std::int64_t worker) const {
    int first = 0;
    for (int last = count - 1; first < last;) {
      const int middle = last - (last - first) / 2;
      if (tasks[middle].first_worker <= worker) {
        first = middle;
      } else {
        last = middle - 1;
      }
    }
    return first;
  }
};

template <class Step>
__global__ void __launch_bounds__(Team::threads, Team::resident)
    run_stage(Step step, Stage<typename Step::Element> stage) {
  using T = typename Step::Element;
  for (std::int64_t job = blockIdx.x; job < stage.workers * stage.copies; job += gridDim.x) {
    const std::int64_t copy = job % stage.copies;
    const int index = stage.task_of(job / stage.copies);
    const Task task = stage.tasks[index];
    T* const shared = stage.workspace + copy * stage.workspace_size;
    Visit<T> visit{stage.tree, 0, copy, shared,
                   shared + stage.shared_size + task.own * step.payloads};
    TeamProgress* const progress =
        task.workers == 1 ? nullptr : stage.progress + index * stage.copies + copy;
    Team::run(progress, task.workers, [&](Team& team) {
      for (int i = 0; i < task.end - task.first; ++i) {
        visit.index = Step::descends ? task.end - 1 - i : task.first + i;
        step(TeamExecutor<T>{team}, visit);
      }
    });
  }
}

struct Sweeper {
  template <class Step>
  static void sweep(const Schedule& schedule, const Step& step) {
    using T = typename Step::Element;
    const Device device = schedule.device();
    const Traversal& traversal = schedule.traversals[Step::payload];
    const WorkspaceSize& size = traversal.workspace;
    const std::int64_t copies = schedule.copies;
    const Tensor workspace =
        allocate({copies, (size.shared + size.of_one_stage) * step.payloads}, dtype_of<T>, device);
    const auto is_team = [](const Task& task) { return task.workers > 1; };
    const std::int64_t teams = std::ranges::count_if(traversal.tasks, is_team);
    const Tensor progress = team_progress(teams * copies, device);
    const Tree tree =
        tree_of(schedule, static_cast<const Supernode*>(traversal.device_nodes.raw_data()));
    const auto* all_tasks = static_cast<const Task*>(traversal.device_tasks.raw_data());

    // The tasks of a stage that have teams come first in it.
    auto* unused = static_cast<TeamProgress*>(progress.raw_data());
    for (std::int64_t i = 0; i < traversal.stages(); ++i) {
      const std::int64_t index = Step::descends ? traversal.stages() - 1 - i : i;
      const std::span<const Task> tasks = traversal.stage(index);
      const Stage<T> stage{.tree = tree,
                           .tasks = all_tasks + traversal.stage_starts[index],
                           .count = static_cast<int>(tasks.size()),
                           .workers = tasks.back().first_worker + tasks.back().workers,
                           .copies = copies,
                           .progress = unused,
                           .workspace = workspace.data<T>(),
                           .shared_size = size.shared * step.payloads,
                           .workspace_size = workspace.size(1)};
      launch(device, run_stage<Step>, blocks_for(stage.workers * copies, 1), Team::threads, step,
             stage);
      unused += std::ranges::count_if(tasks, is_team) * copies;
    }
  }
};

template <class T>
struct DensePotrf {
  using Element = T;
  T* a;
  RealOf<T>* ratios;
  std::int64_t n;

  __host__ __device__ Block<T> matrix(std::int64_t b) const {
    return packed_block(a + b * n * n, n, n);
  }
  __device__ void operator()(const TeamExecutor<T>& executor, std::int64_t b) const {
    checked_potrf(executor, matrix(b), ratios + b * n);
  }
};

template <class T>
struct DenseTrsm {
  using Element = T;
  T* x;
  T* l;
  std::int64_t l_stride;
  std::int64_t n;
  std::int64_t k;
  bool adjoint;

  __host__ __device__ Block<T> unknowns(std::int64_t b) const {
    return packed_block(x + b * n * k, k, n);
  }
  __host__ __device__ Block<T> triangle(std::int64_t b) const {
    return packed_block(l + b * l_stride, n, n);
  }
  __device__ void operator()(const TeamExecutor<T>& executor, std::int64_t b) const {
    executor.trsm(unknowns(b), triangle(b), adjoint);
  }
};

template <class Work>
__global__ void __launch_bounds__(Team::threads, Team::resident)
    run_members(Work work, std::int64_t members, int team_size, TeamProgress* progress) {
  for (std::int64_t job = blockIdx.x; job < members * team_size; job += gridDim.x) {
    const std::int64_t member = job / team_size;
    Team::run(team_size == 1 ? nullptr : progress + member, team_size,
              [&](Team& team) { work(TeamExecutor<typename Work::Element>{team}, member); });
  }
}

/// `flops` are those of one member.
template <class Work>
void for_each_member(Device device, std::int64_t members, double flops, const Work& work) {
  const double share = task_sizes.workers / static_cast<double>(members);
  const int team_size = std::max(1, static_cast<int>(std::min(share, flops / task_sizes.task)));
  const Tensor progress = team_progress(team_size == 1 ? 0 : members, device);
  launch(device, run_members<Work>, blocks_for(members * team_size, 1), Team::threads, work,
         members, team_size, static_cast<TeamProgress*>(progress.raw_data()));
}

/// The libraries take one matrix at a time, so in a batch each must fill the device by itself.
bool suits_library(std::int64_t members, std::int64_t n) {
  return members == 1 ? n > tiles::tall : n >= 1024 * members;
}

struct CudaCholesky final : MultifrontalKernels<Sweeper> {
  void potrf(const Tensor& a, const Tensor& ratios) const override {
    const std::int64_t n = a.size(1);
    dispatch<CholeskyTypes>(a.dtype(), [&]<class T>() {
      const DensePotrf<T> work{a.data<T>(), ratios.data<RealOf<T>>(), n};
      if (!suits_library(a.size(0), n)) {
        return for_each_member(a.device(), a.size(0), front_work(static_cast<double>(n), 0), work);
      }
      for (std::int64_t b = 0; b < a.size(0); ++b) {
        library_potrf(a.device(), work.matrix(b), work.ratios + b * n);
      }
    });
  }

  void trsm(const Tensor& l, Triangle /*stored*/, const Tensor& x, bool transposed) const override {
    const std::int64_t n = x.size(1);
    const std::int64_t k = x.size(2);
    dispatch<CholeskyTypes>(x.dtype(), [&]<class T>() {
      const DenseTrsm<T> work{x.data<T>(), l.data<T>(), l.strides()[0], n, k, !transposed};
      if (!suits_library(x.size(0), n)) {
        // Moving an element takes as long as many multiplications.
        const double flops = static_cast<double>(n * (n + 64)) * static_cast<double>(k + 8);
        return for_each_member(x.device(), x.size(0), flops, work);
      }
      for (std::int64_t b = 0; b < x.size(0); ++b) {
        library_trsm(x.device(), work.unknowns(b), work.triangle(b), work.adjoint);
      }
    });
  }

  Granularity granularity() const override { return task_sizes; }

  std::int64_t workspace_size(const Schedule& schedule) const override {
    const WorkspaceSize& size = schedule.traversals[matrices].workspace;
    return schedule.copies * (size.shared + size.of_one_stage);
  }
};

}  // namespace

const CholeskyKernels& cholesky_kernels() { return immortal<CudaCholesky>(); }

}  // namespace spool::detail::cuda
