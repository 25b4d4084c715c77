// Each task of a stage runs on one thread, but all threads share a supernode that dominates it.
#include <algorithm>
#include <atomic>

#include <spool/core/cpu/backend.h>
#include <spool/core/raw.h>
#include <spool/core/threads.h>
#include <spool/ops/cholesky/cpu/thread_executor.h>
#include <spool/ops/cholesky/detail/multifrontal.h>

namespace spool::detail::cpu {
namespace {

/// How many floating-point operations take the time of one of parallel_for's simple ones.
constexpr std::int64_t flops_per_operation = 16;

using RunTask = FunctionRef<void(const Task& task, std::int64_t copy, std::int64_t thread)>;

void run_stage(std::span<const Task> tasks, std::int64_t copies, std::int64_t threads,
               RunTask run) {
  double work = 0;
  for (const Task& task : tasks) work += task.work * copies;
  for (; !tasks.empty() && tasks[0].is_large && tasks[0].work * threads > 1.3 * work;
       tasks = tasks.subspan(1)) {
    for (std::int64_t copy = 0; copy < copies; ++copy) run(tasks[0], copy, 0);
    work -= tasks[0].work * copies;
  }

  const std::int64_t jobs = std::ssize(tasks) * copies;
  std::atomic<std::int64_t> next = 0;
  parallel_for(std::min(jobs, threads), 1 + work / flops_per_operation / threads,
               [&](std::int64_t thread, std::int64_t /*end*/) {
                 for (std::int64_t job = next++; job < jobs; job = next++) {
                   run(tasks[job / copies], job % copies, thread);
                 }
               });
}

struct Sweeper {
  template <class Step>
  static void sweep(const Schedule& schedule, const Step& step) {
    using T = typename Step::Element;

    const std::int64_t threads = thread_count();
    const std::int64_t shared_size = schedule.workspace[Step::payload].shared * step.payloads;
    const std::int64_t own_size = schedule.workspace[Step::payload].of_one_task * step.payloads;
    const Tensor shared = allocate({schedule.copies, shared_size}, dtype_of<T>, Device::cpu());
    const Tensor own = allocate({threads, own_size}, dtype_of<T>, Device::cpu());

    const ThreadExecutor<T> executor;
    const auto run = [&](const Task& task, std::int64_t copy, std::int64_t thread) {
      Visit<T> visit{schedule.nodes.data(), 0, copy, shared.data<T>() + copy * shared_size,
                     own.data<T>() + thread * own_size};
      for (std::int32_t i = 0; i < task.end - task.first; ++i) {
        visit.index = Step::descends ? task.end - 1 - i : task.first + i;
        step(executor, visit);
      }
    };
    for (std::int64_t i = 0; i < schedule.stages(); ++i) {
      run_stage(schedule.stage(Step::descends ? schedule.stages() - 1 - i : i), schedule.copies,
                threads, run);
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

  void trsm(const Tensor& l, const Tensor& x, bool adjoint) const override {
    const std::int64_t n = x.size(2);
    const std::int64_t k = x.size(1);
    dispatch<CholeskyTypes>(x.dtype(), [&]<class T>() {
      const ThreadExecutor<T> executor;
      for_each_member(x.size(0), n * n * k, [&](std::int64_t b) {
        executor.trsm_left(packed_block(l.data<T>() + b * l.strides()[0], n, n),
                           packed_block(x.data<T>() + b * n * k, n, k), adjoint);
      });
    });
  }

  Granularity granularity(double work) const override {
    return {.task = std::max(work / (6.0 * thread_count()), 1e5), .large = 4e6};
  }

  std::int64_t workspace_size(const Schedule& schedule) const override {
    const WorkspaceSize& size = schedule.workspace[matrices];
    return schedule.copies * size.shared + thread_count() * size.of_one_task;
  }
};

}  // namespace

const CholeskyKernels& cholesky_kernels() { return immortal<CpuCholesky>(); }

}  // namespace spool::detail::cpu
