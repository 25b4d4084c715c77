// One launch takes all the small tasks of a stage, with a thread block for each. Large supernodes
// and large dense matrices go through cuBLAS and cuSOLVER, one after another.

#include <spool/core/raw.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/cholesky/block_executor.h>
#include <spool/cuda/cholesky/device_executor.h>
#include <spool/ops/cholesky/detail/multifrontal.h>

namespace spool::detail::cuda {
namespace {

/// For each copy, what its tasks share and then what those of a stage have to themselves.
template <class T>
struct Workspace {
  T* data;
  std::int64_t shared_size;
  std::int64_t size;

  template <class Step>
  __host__ __device__ Visit<T> start(const Step& step, const Supernode* nodes, const Task& task,
                                     std::int64_t copy) const {
    T* const shared = data + copy * size;
    return {nodes, Step::descends ? task.end - 1 : task.first, copy, shared,
            shared + shared_size + task.own[Step::payload] * step.payloads};
  }
};

template <class Step>
__global__ void __launch_bounds__(BlockExecutor::threads)
    run_tasks(Step step, const Supernode* nodes, const Task* tasks, std::int64_t count,
              std::int64_t copies, Workspace<typename Step::Element> workspace) {
  for (std::int64_t job = blockIdx.x; job < count * copies; job += gridDim.x) {
    const Task task = tasks[job / copies];
    auto visit = workspace.start(step, nodes, task, job % copies);
    for (int left = task.end - task.first; left > 0; --left) {
      step(BlockExecutor(), visit);
      visit.index += Step::descends ? -1 : 1;
    }
  }
}

struct Sweeper {
  template <class Step>
  static void sweep(const Schedule& schedule, const Step& step) {
    using T = typename Step::Element;
    const Device device = schedule.device();
    const WorkspaceSize& size = schedule.workspace[Step::payload];
    const Tensor memory = allocate(
        {schedule.copies, (size.shared + size.of_one_stage) * step.payloads}, dtype_of<T>, device);
    const Workspace<T> workspace{memory.data<T>(), size.shared * step.payloads, memory.size(1)};
    const auto* nodes = static_cast<const Supernode*>(schedule.device_nodes.raw_data());
    const auto* tasks = static_cast<const Task*>(schedule.device_tasks.raw_data());

    for (std::int64_t i = 0; i < schedule.stages(); ++i) {
      const std::int64_t stage = Step::descends ? schedule.stages() - 1 - i : i;
      const std::int64_t first = schedule.stage_starts[stage];
      const std::int64_t end = schedule.stage_starts[stage + 1];
      std::int64_t small = first;
      while (small < end && schedule.tasks[small].is_large) ++small;
      launch(device, run_tasks<Step>, blocks_for((end - small) * schedule.copies, 1),
             BlockExecutor::threads, step, nodes, tasks + small, end - small, schedule.copies,
             workspace);
      for (std::int64_t t = first; t < small; ++t) {
        for (std::int64_t copy = 0; copy < schedule.copies; ++copy) {
          step(DeviceExecutor<T>{device},
               workspace.start(step, schedule.nodes.data(), schedule.tasks[t], copy));
        }
      }
    }
  }
};

template <class T>
__global__ void potrf_small(T* a, RealOf<T>* ratios, std::int64_t members, std::int64_t n) {
  for (std::int64_t b = blockIdx.x; b < members; b += gridDim.x) {
    checked_potrf(BlockExecutor(), packed_block(a + b * n * n, n, n), ratios + b * n);
  }
}

constexpr std::int64_t columns_per_block = 16;

/// `l` and `x` are the first members.
template <class T>
__global__ void trsm_small(Block<T> l, std::int64_t l_stride, Block<T> x, std::int64_t members,
                           std::int64_t parts, bool adjoint) {
  for (std::int64_t job = blockIdx.x; job < members * parts; job += gridDim.x) {
    const std::int64_t begin = job % parts * columns_per_block;
    const std::int64_t end = begin + columns_per_block;
    Block<T> triangle = l;
    Block<T> part = x.column_range(begin, end < x.columns ? end : x.columns);
    triangle.data += job / parts * l_stride;
    part.data += job / parts * x.rows * x.columns;
    BlockExecutor().trsm_left(triangle, part, adjoint);
  }
}

/// The libraries take one matrix at a time, so a batch stays in thread blocks for longer.
bool suits_blocks(std::int64_t members, std::int64_t n) { return n <= (members < 16 ? 48 : 256); }

struct CudaCholesky final : MultifrontalKernels<Sweeper> {
  void potrf(const Tensor& a, const Tensor& ratios) const override {
    const std::int64_t members = a.size(0);
    const std::int64_t n = a.size(1);
    dispatch<CholeskyTypes>(a.dtype(), [&]<class T>() {
      if (suits_blocks(members, n)) {
        return launch(a.device(), potrf_small<T>, blocks_for(members, 1), BlockExecutor::threads,
                      a.data<T>(), ratios.data<RealOf<T>>(), members, n);
      }
      for (std::int64_t b = 0; b < members; ++b) {
        checked_potrf(DeviceExecutor<T>{a.device()}, packed_block(a.data<T>() + b * n * n, n, n),
                      ratios.data<RealOf<T>>() + b * n);
      }
    });
  }

  void trsm(const Tensor& l, const Tensor& x, bool adjoint) const override {
    const std::int64_t members = x.size(0);
    const std::int64_t k = x.size(1);
    const std::int64_t n = x.size(2);
    dispatch<CholeskyTypes>(x.dtype(), [&]<class T>() {
      Block<T> triangle = packed_block(l.data<T>(), n, n);
      Block<T> rhs = packed_block(x.data<T>(), n, k);
      if (suits_blocks(members, n)) {
        const std::int64_t parts = ceil_div(k, columns_per_block);
        return launch(x.device(), trsm_small<T>, blocks_for(members * parts, 1),
                      BlockExecutor::threads, triangle, l.strides()[0], rhs, members, parts,
                      adjoint);
      }
      for (std::int64_t b = 0; b < members; ++b) {
        DeviceExecutor<T>{x.device()}.trsm_left(triangle, rhs, adjoint);
        triangle.data += l.strides()[0];
        rhs.data += n * k;
      }
    });
  }

  Granularity granularity(double /*work*/) const override { return {.task = 3e5, .large = 3e6}; }

  std::int64_t workspace_size(const Schedule& schedule) const override {
    const WorkspaceSize& size = schedule.workspace[matrices];
    return schedule.copies * (size.shared + size.of_one_stage);
  }
};

}  // namespace

const CholeskyKernels& cholesky_kernels() { return immortal<CudaCholesky>(); }

}  // namespace spool::detail::cuda
