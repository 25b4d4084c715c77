// A fiber runs one thread after another on its own stack, and is set aside only when its thread has
// to wait. A kernel without barriers therefore costs two switches, however many threads it has.
//
// Each thread has its own time on the work clock, and threads that meet go on from the latest of
// theirs. A block's time is therefore its critical path, in whichever order its threads run.
#include "grid.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <random>

#include "fiber.h"
#include "launch_limits.h"
#include "shared_memory.h"

namespace emulator {
namespace {

constexpr int max_warps = max_threads_per_block / warpSize;
constexpr int no_thread = -1;

constexpr unsigned lane_bit(int thread) { return 1U << (thread % warpSize); }

template <class Visit>
void for_each_lane(unsigned lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

uint64_t volume(dim3 extent) { return uint64_t{extent.x} * extent.y * extent.z; }

uint3 coordinates(uint64_t index, dim3 extent) {
  return {static_cast<unsigned>(index % extent.x),
          static_cast<unsigned>(index / extent.x % extent.y),
          static_cast<unsigned>(index / extent.x / extent.y)};
}

/// Sets of lanes, and what each lane brought to or takes from a warp operation.
struct Warp {
  unsigned present = 0;
  unsigned runnable = 0;
  unsigned meeting = 0;
  std::array<WarpRequest, warpSize> requests;
  std::array<uint64_t, warpSize> results{};
  std::array<uint64_t, warpSize> times{};

  uint64_t result_for(int lane, unsigned lanes) const {
    const WarpRequest& own = requests[lane];
    if (own.operation == WarpOperation::sync) return 0;
    if (own.operation == WarpOperation::shuffle) {
      return (lanes & lane_bit(own.source_lane)) != 0 ? requests[own.source_lane].value
                                                      : ~uint64_t{0};
    }
    const uint64_t wanted = own.operation == WarpOperation::ballot ? 1 : own.value;
    unsigned matching = 0;
    for_each_lane(lanes, [&](int other) {
      if (requests[other].value == wanted) matching |= lane_bit(other);
    });
    return matching;
  }
};

struct Misuse {
  const char* reason = nullptr;
  int line = 0;
};

std::string describe(Misuse misuse) {
  using std::to_string;
  return "in block (" + to_string(blockIdx.x) + ", " + to_string(blockIdx.y) + ", " +
         to_string(blockIdx.z) + "), " + misuse.reason +
         (misuse.line != 0 ? " (line " + to_string(misuse.line) + ")" : "");
}

class Scheduler {
 public:
  static Scheduler& instance() {
    // Leaked, because another thread may be running a kernel when the process exits.
    static auto* const scheduler = new Scheduler;
    return *scheduler;
  }

  GridResult run(const KernelCall& call, dim3 grid, dim3 block, ThreadOrder order) {
    call_ = &call;
    order_ = order;
    set_block_shape(block);
    gridDim = grid;
    blocks_started_ = 0;
    times_ = {};
    choose_block_order();
    start_next_block();

    Fiber host;
    host_ = running_ = &host;
    switch_to(idle_fiber());
    host_ = running_ = nullptr;

    if (misuse_.reason == nullptr) return {times_};
    drop_unfinished_copies();
    suspended_.fill(nullptr);
    idle_.clear();
    fibers_.clear();
    return {times_, describe(std::exchange(misuse_, {}))};
  }

  bool meet_block(bool predicate, int line) {
    if (barrier_.arrived > 0 && line != barrier_.line) {
      fail("threads wait at different __syncthreads", line);
    }
    barrier_.line = line;
    barrier_.any |= predicate;
    stop_clock();
    if (++barrier_.arrived == thread_count_) {
      barrier_time_ = block_time_;
      barrier_result_ = barrier_.any;
      release_block();
    }
    suspend();
    start_clock(barrier_time_);
    return barrier_result_;
  }

  uint64_t meet_warp(const WarpRequest& request) {
    Warp& warp = warps_[thread_ / warpSize];
    const int own_lane = lane();
    const unsigned lanes = request.mask & warp.present;
    if ((lanes & lane_bit(own_lane)) == 0) fail("the mask of a warp operation omits its caller");
    warp.requests[own_lane] = request;
    warp.meeting |= lane_bit(own_lane);
    warp.times[own_lane] = stop_clock();
    if ((warp.meeting & lanes) == lanes) {
      uint64_t latest = 0;
      for_each_lane(lanes, [&](int other) { latest = std::max(latest, warp.times[other]); });
      for_each_lane(lanes, [&](int other) {
        const WarpRequest& theirs = warp.requests[other];
        if (theirs.mask != request.mask || theirs.operation != request.operation) {
          fail("lanes meet with different masks or in different warp operations");
        }
        warp.results[other] = warp.result_for(other, lanes);
        warp.times[other] = latest;
      });
      warp.meeting &= ~lanes;
      warp.runnable |= lanes;
    }
    suspend();
    start_clock(warp.times[own_lane]);
    return warp.results[own_lane];
  }

  int thread() const { return thread_; }
  int lane() const { return thread_ % warpSize; }

  /// Abandons the launch. Stacks are not unwound, so the message is put together by the host.
  [[noreturn]] void fail(const char* reason, int line = 0) {
    misuse_ = {reason, line};
    switch_to(*host_);
    std::abort();
  }

 private:
  struct Barrier {
    int arrived = 0;
    int line = 0;
    bool any = false;
  };

  /// The body of every fiber.
  [[noreturn]] void work() {
    for (;;) {
      const int next = pick_thread();
      if (next == no_thread) {
        if (finished_ < thread_count_) fail_on_deadlock();
        times_.longest_block = std::max(times_.longest_block, block_time_);
        if (!start_next_block()) retire_for(*host_);
      } else if (suspended_[next] != nullptr) {
        retire_for(*enter(next));
      } else {
        enter(next);
        start_clock(0);
        call_->run_thread();
        if (has_unfinished_copies()) fail("a thread exited without waiting for its copies");
        stop_clock();
        ++finished_;
      }
    }
  }

  void start_clock(uint64_t time) {
    set_work_clock(time);
    started_at_ = time;
  }

  /// Returns the current thread's time.
  uint64_t stop_clock() {
    const uint64_t time = work_clock();
    times_.busy += time - started_at_;
    block_time_ = std::max(block_time_, time);
    return time;
  }

  /// Returns once the current thread has been made runnable and picked again.
  void suspend() {
    suspended_[thread_] = running_;
    const int next = pick_thread();
    if (next == no_thread) fail_on_deadlock();
    if (suspended_[next] != nullptr) {
      switch_to(*enter(next));
    } else {
      switch_to(idle_fiber());  // It picks a thread for itself.
    }
  }

  int pick_thread() {
    for (; warp_position_ < warp_count_; ++warp_position_) {
      const int warp = warp_order_[warp_position_];
      const unsigned lanes = warps_[warp].runnable;
      if (lanes != 0) return warp * warpSize + pick_lane(lanes);
    }
    return no_thread;
  }

  int pick_lane(unsigned lanes) const {
    if (order_ == ThreadOrder::forward) return std::countr_zero(lanes);
    if (order_ == ThreadOrder::reversed) return warpSize - 1 - std::countl_zero(lanes);
    return (std::countr_zero(std::rotr(lanes, lane_rotation_)) + lane_rotation_) % warpSize;
  }

  /// Makes `thread` current. Returns the fiber that it waits on, or null if it has yet to start.
  Fiber* enter(int thread) {
    thread_ = thread;
    threadIdx = thread_indices_[thread];
    warps_[thread / warpSize].runnable &= ~lane_bit(thread);
    if (order_ == ThreadOrder::shuffled) lane_rotation_ = static_cast<int>(random_() % warpSize);
    return std::exchange(suspended_[thread], nullptr);
  }

  void set_block_shape(dim3 block) {
    const bool same = block.x == blockDim.x && block.y == blockDim.y && block.z == blockDim.z;
    if (same && thread_count_ > 0) return;
    blockDim = block;
    thread_count_ = static_cast<int>(volume(block));
    warp_count_ = (thread_count_ + warpSize - 1) / warpSize;
    for (Warp& warp : warps_) warp.present = 0;
    for (int thread = 0; thread < thread_count_; ++thread) {
      thread_indices_[thread] = coordinates(thread, block);
      warps_[thread / warpSize].present |= lane_bit(thread);
    }
  }

  /// Blocks are visited in steps coprime to their number, which permutes them without a table.
  void choose_block_order() {
    const uint64_t count = volume(gridDim);
    next_block_ = 0;
    block_step_ = 1;
    if (order_ == ThreadOrder::reversed) next_block_ = block_step_ = count - 1;
    if (order_ == ThreadOrder::shuffled) {
      next_block_ = random_() % count;
      block_step_ = random_() % count;
      while (std::gcd(block_step_, count) != 1) ++block_step_;
    }
  }

  bool start_next_block() {
    const uint64_t count = volume(gridDim);
    if (blocks_started_++ == count) return false;
    blockIdx = coordinates(next_block_, gridDim);
    next_block_ = (next_block_ + block_step_) % count;
    finished_ = 0;
    block_time_ = 0;
    release_block();
    return true;
  }

  /// Makes every thread runnable, at the start of a block and after each barrier.
  void release_block() {
    barrier_ = {};
    for (int warp = 0; warp < warp_count_; ++warp) {
      warps_[warp].runnable = warps_[warp].present;
      warps_[warp].meeting = 0;
      warp_order_[warp] = order_ == ThreadOrder::reversed ? warp_count_ - 1 - warp : warp;
    }
    if (order_ == ThreadOrder::shuffled) {
      std::shuffle(warp_order_.begin(), warp_order_.begin() + warp_count_, random_);
    }
    warp_position_ = 0;
  }

  [[noreturn]] void fail_on_deadlock() {
    if (barrier_.arrived + finished_ < thread_count_) {
      fail("the mask of a warp operation names a lane that has exited or waits elsewhere");
    }
    fail("some threads exited without reaching a __syncthreads", barrier_.line);
  }

  Fiber& idle_fiber() {
    if (idle_.empty()) {
      return *fibers_.emplace_back(std::make_unique<Fiber>([] { instance().work(); }));
    }
    Fiber& fiber = *idle_.back();
    idle_.pop_back();
    return fiber;
  }

  void retire_for(Fiber& next) {
    idle_.push_back(running_);
    switch_to(next);
  }

  void switch_to(Fiber& next) {
    if (running_ != &next) std::exchange(running_, &next)->switch_to(next);
  }

  // The launch
  const KernelCall* call_ = nullptr;
  ThreadOrder order_ = ThreadOrder::forward;
  std::minstd_rand random_;  // Never reseeded, so that a shuffled run can be repeated.
  uint64_t blocks_started_ = 0;
  uint64_t next_block_ = 0;
  uint64_t block_step_ = 0;
  int thread_count_ = 0;
  int warp_count_ = 0;
  std::array<uint3, max_threads_per_block> thread_indices_{};
  Misuse misuse_;
  LaunchTimes times_;

  // The running block
  std::array<Warp, max_warps> warps_;
  std::array<int, max_warps> warp_order_{};
  int warp_position_ = 0;
  int lane_rotation_ = 0;
  int thread_ = 0;
  int finished_ = 0;
  Barrier barrier_;
  bool barrier_result_ = false;
  uint64_t barrier_time_ = 0;
  uint64_t block_time_ = 0;  ///< The latest of its threads' times.
  uint64_t started_at_ = 0;

  // Stacks
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_;
  std::array<Fiber*, max_threads_per_block> suspended_{};
  Fiber* running_ = nullptr;
  Fiber* host_ = nullptr;
};

}  // namespace

GridResult run_grid(const KernelCall& call, dim3 grid, dim3 block, ThreadOrder order) {
  return Scheduler::instance().run(call, grid, block, order);
}

bool meet_block(bool predicate, int line) {
  return Scheduler::instance().meet_block(predicate, line);
}

uint64_t meet_warp(const WarpRequest& request) { return Scheduler::instance().meet_warp(request); }

int current_thread() { return Scheduler::instance().thread(); }

void require_aligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
    Scheduler::instance().fail("an instruction's address is misaligned");
  }
}

int current_lane() { return Scheduler::instance().lane(); }

int segment_start(int width) {
  if (width < 1 || warpSize % width != 0) {
    Scheduler::instance().fail("the width of a shuffle is not a power of two up to 32");
  }
  return current_lane() & -width;
}

}  // namespace emulator
