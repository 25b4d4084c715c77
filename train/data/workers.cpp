// The threads behind `prefetch` and a `map` with workers.
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <tuple>

#include <spool/autograd/grad_mode.h>
#include <spool/core/fork.h>
#include <spool/core/threads.h>
#include <spool/train/data/stage.h>

namespace spool::data::detail {
namespace {

std::vector<Stream> current_streams() {
  std::vector<Stream> streams;
  for (int gpu = 0; gpu < Device::max_gpus; ++gpu) {
    const Stream stream = Stream::current(Device::cuda(gpu));
    if (stream.id() != 0) streams.push_back(stream);
  }
  return streams;
}

/// Locks the mutex once `is_ready()` holds under it, and returns false if that takes long. Sleeping
/// and waking cost more than a small element does, so a thread first polls in this way.
template <class IsReady>
bool poll(std::unique_lock<std::mutex>& lock, const IsReady& is_ready) {
  using Clock = std::chrono::steady_clock;
  for (const auto deadline = Clock::now() + std::chrono::microseconds(50); Clock::now() < deadline;
       std::this_thread::yield()) {
    if (!lock.try_lock()) continue;
    if (is_ready()) return true;
    lock.unlock();
  }
  return false;
}

std::unique_lock<std::mutex> lock_soon(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock && !poll(lock, [] { return true; })) lock.lock();
  return lock;
}

template <class IsReady>
std::unique_lock<std::mutex> lock_when(std::mutex& mutex, std::condition_variable& changed,
                                       const IsReady& is_ready) {
  std::unique_lock lock(mutex, std::defer_lock);
  if (poll(lock, is_ready)) return lock;
  lock.lock();
  changed.wait(lock, is_ready);
  return lock;
}

class Workers final : public Cursor {
 public:
  Workers(const Stage& stage, const Epoch& epoch, std::int64_t depth, Work work)
      : Cursor(epoch),
        stop_(epoch.stop),
        input_(stage.open_input({epoch.keys, epoch.repetition, &stop_, epoch.first})),
        next_index_(epoch.first),
        depth_(depth),
        work_(std::move(work)) {}

  ~Workers() override {
    stop_.raise();
    close();
    for (std::thread& thread : threads_) thread.join();
  }

  void add_thread() {
    threads_.emplace_back([this, streams = current_streams()] {
      try {
        const NoGrad unrecorded;
        set_thread_count(1);
        std::deque<StreamGuard> guards;
        for (const Stream stream : streams) guards.emplace_back(stream);
        while (process_one()) {
        }
      } catch (...) {
        abort_with(std::current_exception());
      }
    });
  }

 private:
  struct Result {
    Item item;
    std::exception_ptr failure;
    bool is_ready = false;
  };

  Item advance() override {
    std::unique_lock lock = lock_when(mutex_, front_is_ready_, [&] {
      return results_.empty() ? fatal_error_ != nullptr : results_.front().is_ready;
    });
    if (results_.empty()) std::rethrow_exception(fatal_error_);
    Result result = std::move(results_.front());
    results_.pop_front();
    lock.unlock();
    has_room_.notify_one();
    if (result.failure) std::rethrow_exception(result.failure);
    return std::move(result.item);
  }

  /// False once there is nothing more to do.
  bool process_one() {
    // The input lock is held from reserving a slot to reading the element, so slots are in input
    // order.
    std::unique_lock input_lock = lock_soon(input_mutex_);
    Result* const slot = reserve_slot();
    if (slot == nullptr) return false;
    Result result{{}, nullptr, true};
    try {
      const std::int64_t index = next_index_++;
      Item item = input_->next();
      input_lock.unlock();
      if (item) result.item = work_(item, index);
    } catch (...) {
      result.failure = std::current_exception();
    }
    if (!result.item) close();
    {
      const std::unique_lock lock = lock_soon(mutex_);
      *slot = std::move(result);
    }
    front_is_ready_.notify_one();
    return true;
  }

  /// Waits for room at the end of the queue. Null once it is closed.
  Result* reserve_slot() {
    const std::unique_lock lock =
        lock_when(mutex_, has_room_, [&] { return is_closed_ || std::ssize(results_) < depth_; });
    return is_closed_ ? nullptr : &results_.emplace_back();
  }

  void close() {
    {
      const std::lock_guard lock(mutex_);
      is_closed_ = true;
    }
    has_room_.notify_all();
  }

  /// For a failure that has no slot in the queue, such as a failure to allocate the slot.
  void abort_with(std::exception_ptr failure) {
    close();
    {
      const std::lock_guard lock(mutex_);
      fatal_error_ = std::move(failure);
    }
    front_is_ready_.notify_one();
  }

  StopSignal stop_;
  std::mutex input_mutex_;  ///< Guards the next two.
  CursorPtr input_;
  std::int64_t next_index_;
  std::int64_t depth_;
  Work work_;

  std::mutex mutex_;  ///< Guards the next three.
  std::deque<Result> results_;
  std::exception_ptr fatal_error_;
  bool is_closed_ = false;
  std::condition_variable has_room_;
  std::condition_variable front_is_ready_;
  std::vector<std::thread> threads_;
};

/// Keeps the child of a fork from waiting for worker threads, which exist only in the parent.
class ParentOnly final : public Cursor {
 public:
  ParentOnly(const Epoch& epoch, CursorPtr workers) : Cursor(epoch), workers_(std::move(workers)) {}
  ~ParentOnly() override {
    if (is_in_child()) std::ignore = workers_.release();
  }

 private:
  Item advance() override {
    if (!is_in_child()) return workers_->next();
    fail<Error>("Dataset: this pass has threads, which a fork does not copy; start a new pass");
  }
  bool is_in_child() const { return spool::detail::fork_generation() != generation_; }

  CursorPtr workers_;
  std::int64_t generation_ = spool::detail::fork_generation();
};

}  // namespace

CursorPtr work_ahead(const Stage& stage, const Epoch& epoch, std::int64_t threads,
                     std::int64_t depth, Work work) {
  auto workers = std::make_unique<Workers>(stage, epoch, depth, std::move(work));
  for (std::int64_t i = 0; i < threads; ++i) workers->add_thread();
  return std::make_unique<ParentOnly>(epoch, std::move(workers));
}

}  // namespace spool::data::detail
