// A C++ side's end of the pipe. protocol.h describes the requests.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <exception>
#include <functional>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "protocol.h"

namespace bench {

using Arrays = std::vector<Array>;

struct Workload {
  std::function<void()> step;
  /// Does a step, and gives what is compared with spool's. It is not timed.
  std::function<Arrays()> check;
};

class Server {
 public:
  /// Does all that is not timed, once for each setup and `load`.
  using Prepare = std::function<Workload(const Setup& setup, const Arrays& inputs)>;

  explicit Server(Prepare prepare = nullptr) : prepare_(std::move(prepare)) {}
  virtual ~Server() = default;

  /// Answers requests until the pipe is closed.
  void serve(const std::string& name) {
    // Whatever a library prints must not reach the pipe.
    Channel channel(STDIN_FILENO, dup(STDOUT_FILENO));
    dup2(STDERR_FILENO, STDOUT_FILENO);
    channel.send_line(name);
    while (channel.is_open()) {
      try {
        answer(channel);
      } catch (const std::exception& error) {
        const std::string message = error.what();
        channel.send_line(message.substr(0, message.find('\n')));
      }
    }
  }

 protected:
  virtual void load(Arrays inputs) {
    forget_workloads();
    inputs_ = std::move(inputs);
  }

  void forget_workloads() { kept_.clear(); }

  virtual Workload start(const std::string& setup) {
    if (!kept_.contains(setup)) kept_.emplace(setup, prepare_(Setup(setup), inputs_));
    return kept_.at(setup);
  }

  virtual double seconds_of(const std::function<void()>& work) {
    const auto begin = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count();
  }

  /// The most that tensors took during the last call of seconds_of; 0 if that is not known.
  virtual double step_bytes() const { return 0; }

 private:
  void answer(Channel& channel) {
    std::istringstream request(channel.receive_line());
    std::string verb;
    request >> verb;
    if (verb == "load") {
      load(channel.receive_arrays());
      return channel.send_line("ok");
    }
    if (verb != "check" && verb != "time") throw std::runtime_error("no request is named " + verb);

    int warm_up = 0;
    int steps = 0;
    std::string setup;
    if (verb == "time") request >> warm_up;
    std::getline(request >> steps, setup);
    const Workload workload = start(setup);
    if (verb == "check") {
      Arrays outputs;
      for (int i = 0; i < steps; ++i) {
        for (Array& output : workload.check()) outputs.push_back(std::move(output));
      }
      channel.send_line("ok");
      return channel.send_arrays(outputs);
    }
    for (int i = 0; i < warm_up; ++i) workload.step();
    std::ostringstream reply;
    reply << seconds_of([&] {
      for (int i = 0; i < steps; ++i) workload.step();
    });
    reply << ' ' << step_bytes();
    channel.send_line("ok");
    channel.send_line(reply.str());
  }

  Prepare prepare_;
  Arrays inputs_;
  std::map<std::string, Workload> kept_;
};

}  // namespace bench
