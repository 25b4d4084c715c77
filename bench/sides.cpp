#include "sides.h"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <optional>
#include <sstream>
#include <thread>

#include <spool/autograd/convert.h>
#include <spool/core/stream.h>
#include <spool/core/threads.h>
#include <spool/ops/create/random.h>

#include "arrays.h"
#include "process.h"
#include "workloads.h"

namespace bench {
namespace {

using spool::Device;
using spool::Tensor;

double seconds_of(Device device, const std::function<void()>& work) {
  if (device.is_cpu()) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  synchronize(device);
  const spool::Event start(spool::Stream::current(device));
  work();
  return spool::Event(spool::Stream::current(device)).seconds_since(start);
}

/// A pipeline's worker that never gets ahead.
void prepare_batches(const std::stop_token& stop) {
  spool::set_thread_count(1);
  while (!stop.stop_requested()) spool::randn({128, 28, 28});
}

class Spool final : public Side {
 public:
  explicit Spool(Device device) : device_(device) {}

  std::string name() const override { return "spool"; }

  void load(const Tensors& inputs) override {
    kept_.clear();
    inputs_.clear();
    for (const Tensor& input : inputs) inputs_.push_back(to(input, device_));
  }

  std::vector<Array> check(const std::string& setup, int steps) override {
    const auto [step, results] = start(setup);
    std::vector<Array> outputs;
    for (int i = 0; i < steps; ++i) {
      const Tensors returned = step();
      std::ranges::transform(results ? results() : returned, std::back_inserter(outputs), to_array);
    }
    return outputs;
  }

  double time(const std::string& setup, int warm_up, int steps) override {
    const Step step = start(setup).step;
    std::jthread thread;
    std::optional<Child> process;
    if (Setup(setup).is("beside", "thread")) thread = std::jthread(prepare_batches);
    if (Setup(setup).is("beside", "process")) {
      process.emplace(Command{{"sh", "-c", "while :; do :; done"}}, STDIN_FILENO, STDOUT_FILENO);
    }
    // The warm-up makes what is kept between steps, such as an optimiser's state.
    for (int i = 0; i < warm_up; ++i) step();
    reset_peak_memory(device_);
    const std::int64_t held = memory_stats(device_).live_bytes;
    const double seconds = seconds_of(device_, [&] {
      for (int i = 0; i < steps; ++i) step();
    });
    step_bytes_ = static_cast<double>(memory_stats(device_).peak_bytes - held);
    thread.request_stop();
    wait_for_idle_threads();
    return seconds;
  }

  double step_bytes() const override { return step_bytes_; }

 private:
  Work start(const std::string& text) {
    const Setup setup(text);
    if (!setup.is("keep", "on")) return prepare(setup, inputs_);
    if (!kept_.contains(text)) kept_.emplace(text, prepare(setup, inputs_));
    return kept_.at(text);
  }

  double step_bytes_ = 0;
  Device device_;
  Tensors inputs_;
  std::map<std::string, Work> kept_;
};

Command peer_command(const std::filesystem::path& program, Device device, int threads) {
  Command command{{program, device.is_cuda() ? "cuda" : "cpu"}};
  // Otherwise malloc returns large blocks to the system, and every step faults their pages in.
  command.environment = {{"MALLOC_MMAP_MAX_", "0"},
                         {"MALLOC_TRIM_THRESHOLD_", "8000000000"},
                         {"OMP_NUM_THREADS", std::to_string(threads)},
                         {"PYTHONDONTWRITEBYTECODE", "1"}};
  if (device.is_cuda()) {
    // No binding here: it would put PyTorch's backward thread on its caller's core.
    command.environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8";
  } else {
    command.environment["OMP_PROC_BIND"] = "true";
  }
  return command;
}

/// Returns once all its threads have stopped. One of them must run to act on the signal, and until
/// it does the others spin on cores that the next side needs.
void stop(pid_t child) {
  kill(child, SIGSTOP);
  siginfo_t ignored{};
  waitid(P_PID, child, &ignored, WSTOPPED | WEXITED | WNOWAIT);
}

/// A child that is stopped between requests, since its OpenMP threads may spin for 200 ms.
class Program final : public Side {
 public:
  Program(const Command& command, int threads, Pipe requests, Pipe replies)
      : threads_(threads),
        child_(command, requests.read, replies.write),
        channel_(replies.read, requests.write) {
    close(requests.read);
    close(replies.write);
    if (!channel_.is_open()) throw std::runtime_error(command.arguments[0] + " did not start");
    name_ = channel_.receive_line();
    stop(child_.id());
  }

  std::string name() const override { return name_; }

  void load(const Tensors& inputs) override {
    std::vector<Array> arrays;
    std::ranges::transform(inputs, std::back_inserter(arrays), to_array);
    const Awake awake(child_.id());
    channel_.send_line("load");
    channel_.send_arrays(arrays);
    await_reply();
  }

  std::vector<Array> check(const std::string& setup, int steps) override {
    const Awake awake(child_.id());
    channel_.send_line(fmt::format("check {} {}", steps, with_threads(setup)));
    await_reply();
    return channel_.receive_arrays();
  }

  double time(const std::string& setup, int warm_up, int steps) override {
    const Awake awake(child_.id());
    channel_.send_line(fmt::format("time {} {} {}", warm_up, steps, with_threads(setup)));
    await_reply();
    double seconds = 0;
    std::istringstream(channel_.receive_line()) >> seconds >> step_bytes_;
    return seconds;
  }

  double step_bytes() const override { return step_bytes_; }
  double peak_bytes() const override { return peak_resident_bytes(child_.id()); }

 private:
  struct Awake {
    explicit Awake(pid_t process) : child(process) { kill(child, SIGCONT); }
    ~Awake() { stop(child); }
    pid_t child;
  };

  std::string with_threads(const std::string& setup) const {
    return fmt::format("{} threads={}", setup, Setup(setup).integer("threads", threads_));
  }

  void await_reply() {
    const std::string status = channel_.receive_line();
    if (status != "ok") throw std::runtime_error(name_ + ": " + status);
  }

  int threads_;
  Child child_;
  Channel channel_;
  std::string name_;
  double step_bytes_ = 0;
};

}  // namespace

void sample_once(Timing& timing, Device device, const std::function<void()>& step) {
  step();
  reset_peak_memory(device);
  timing.samples.push_back(seconds_of(device, step));
  wait_for_idle_threads();
  const spool::MemoryStats memory = memory_stats(device);
  timing.step_bytes = static_cast<double>(memory.peak_bytes - memory.live_bytes);
}

std::unique_ptr<Side> spool_side(Device device) { return std::make_unique<Spool>(device); }

std::unique_ptr<Side> open_side(const std::string& name, const PeerFolder& folder, Device device,
                                int threads) {
  if (name == "spool") return spool_side(device);
  if (name == "spool_on_cpu") return spool_side(Device::cpu());
  Command command;
  if (name.starts_with("spool_")) {
    command = {{std::filesystem::read_symlink("/proc/self/exe").replace_filename(name)}};
  } else if (folder) {
    command = peer_command(*folder / name, device, threads);
  }
  if (command.arguments.empty() || !std::filesystem::exists(command.arguments[0])) return nullptr;
  std::signal(SIGPIPE, SIG_IGN);
  return std::make_unique<Program>(command, threads, open_pipe(), open_pipe());
}

}  // namespace bench
