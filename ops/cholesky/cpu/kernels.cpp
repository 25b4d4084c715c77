// Each task of a stage runs on one thread, but all threads share a supernode that dominates it.
#include <algorithm>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/jobs.h>
#include <spool/core/raw.h>
#include <spool/core/threads.h>
#include <spool/ops/cholesky/cpu/task.h>
#include <spool/ops/cholesky/cpu/thread_executor.h>
#include <spool/ops/cholesky/detail/multifrontal.h>

namespace spool::detail::cpu {
namespace {

/// How many floating-point operations take the time of one of parallel_for's simple ones.
constexpr std::int64_t flops_per_operation = 16;

using RunTask = FunctionRef<void(const Task& task, std::int64_t copy, std::int64_t thread)>;

/// A unit of the tasks' work takes `scale` times as long as that of a factorisation.
void run_stage(std::span<const Task> tasks, std::int64_t copies, double scale, std::int64_t threads,
               RunTask run) {
  double work = 0;
  for (const Task& task : tasks) work += task.work * copies;
  for (; !tasks.empty() && tasks[0].is_large && tasks[0].work * threads > 1.15 * work;
       tasks = tasks.subspan(1)) {
    for (std::int64_t copy = 0; copy < copies; ++copy) run(tasks[0], copy, 0);
    work -= tasks[0].work * copies;
  }
  const auto busy = threads_for(static_cast<std::int64_t>(work * scale / flops_per_operation));
  for_each_job(std::ssize(tasks) * copies, std::min(threads, busy),
               [&](std::int64_t job, std::int64_t thread) {
                 run(tasks[job / copies], job % copies, thread);
               });
}

struct Sweeper {
  template <class Step>
  static void sweep(const Schedule& schedule, const Step& step) {
    using T = typename Step::Element;
    const Traversal& traversal = schedule.traversals[Step::payload];
    const Tree tree = tree_of(schedule, traversal.nodes.data());

    const std::int64_t threads = thread_count();
    const std::int64_t shared_size = traversal.workspace.shared * step.payloads;
    // A page between them keeps one core from prefetching what the next is writing.
    const std::int64_t own_size =
        traversal.workspace.of_one_task * step.payloads + 4096 / sizeof(T);
    const Tensor shared = allocate({schedule.copies, shared_size}, dtype_of<T>, Device::cpu());
    const Tensor own = allocate({threads, own_size}, dtype_of<T>, Device::cpu());

    const ThreadExecutor<T> executor;
    const auto run = [&](const Task& task, std::int64_t copy, std::int64_t thread) {
      const Visit<T> visit{tree, 0, copy, shared.data<T>() + copy * shared_size,
                           own.data<T>() + thread * own_size};
      if constexpr (Step::payload == vectors && !ComplexNumber<T>) {
        const auto& kernels = std::get<OneVectorKernels<T>>(one_vector_kernels());
        if (step.payloads == 1 && !task.is_large) {
          return std::get<TaskKernel<Step>>(kernels.solve)(step, visit, task);
        }
      }
      walk_task(step, visit, task, [&](const Visit<T>& at) { step(executor, at); });
    };
    // A vector holds about this many right-hand sides.
    const double scale = std::max(1.0, static_cast<double>(step.payloads) / 8);
    for (std::int64_t i = 0; i < traversal.stages(); ++i) {
      run_stage(traversal.stage(Step::descends ? traversal.stages() - 1 - i : i), schedule.copies,
                scale, threads, run);
    }
  }
};

/// Threads take whole members, unless there are fewer members than threads.
void for_each_member(std::int64_t members, std::int64_t flops,
                     FunctionRef<void(std::int64_t)> body) {
  const std::int64_t cost = members < thread_count() ? 0 : 16 + flops / flops_per_operation;
  parallel_for_each(members, cost, body);
}

struct CpuCholesky final : MultifrontalKernels<Sweeper> {
  void potrf(const Tensor& a, const Tensor& ratios) const override {
    const std::int64_t n = a.size(1);
    dispatch<CholeskyTypes>(a.dtype(), [&]<class T>() {
      const ThreadExecutor<T> executor;
      for_each_member(a.size(0), n * n * n, [&](std::int64_t b) {
        checked_potrf(executor, packed_block(a.data<T>() + b * n * n, n, n),
                      ratios.data<RealOf<T>>() + b * n);
      });
    });
  }

  void trsm(const Tensor& l, Triangle stored, const Tensor& x, bool transposed) const override {
    const std::int64_t n = x.size(1);
    const std::int64_t k = x.size(2);
    dispatch<CholeskyTypes>(x.dtype(), [&]<class T>() {
      const ThreadExecutor<T> executor;
      for_each_member(x.size(0), n * n * k, [&](std::int64_t b) {
        const Block<T> triangle = packed_block(l.data<T>() + b * l.strides()[0], n, n);
        executor.trsm(packed_block(x.data<T>() + b * n * k, k, n),
                      {triangle, stored == Triangle::upper}, !transposed);
      });
    });
  }

  Granularity granularity() const override {
    return {.task = 1e5, .share = 1 / (6.0 * thread_count()), .large = 2e6, .workers = 0};
  }

  std::int64_t workspace_size(const Schedule& schedule) const override {
    const WorkspaceSize& size = schedule.traversals[matrices].workspace;
    return schedule.copies * size.shared + thread_count() * size.of_one_task;
  }
};

}  // namespace

const CholeskyKernels& cholesky_kernels() { return immortal<CpuCholesky>(); }

}  // namespace spool::detail::cpu
