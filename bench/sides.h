// The libraries, behind the three requests of peer/protocol.h.
#pragma once

#include <memory>

#include "peer/protocol.h"
#include "result.h"
#include "rows.h"

namespace bench {

class Side {
 public:
  virtual ~Side() = default;

  virtual std::string name() const = 0;
  virtual void load(const Tensors& inputs) = 0;
  /// The outputs of each of the first `steps` steps.
  virtual std::vector<Array> check(const std::string& setup, int steps) = 0;
  /// The seconds that `steps` steps take. Leaves no thread running.
  virtual double time(const std::string& setup, int warm_up, int steps) = 0;
  /// Timing::step_bytes, for the last call of `time`.
  virtual double step_bytes() const { return 0; }
};

/// A setup may have `beside=thread` or `beside=process`, which keeps one core busy meanwhile.
std::unique_ptr<Side> spool_side(spool::Device device);
/// Starts a peer program, which is given the kind of device as a last argument.
std::unique_ptr<Side> peer_side(std::vector<std::string> program, spool::Device device,
                                int threads);

/// Adds the time of the second of two calls of a step of spool's, and notes its memory.
void sample_once(Timing& timing, spool::Device device, const std::function<void()>& step);

/// The peers may be null.
struct Sides {
  std::unique_ptr<Side> spool;
  std::unique_ptr<Side> torch = nullptr;
  std::unique_ptr<Side> tensorflow = nullptr;
  /// PyTorch again, for the rows that need Python.
  std::unique_ptr<Side> python = nullptr;
};

}  // namespace bench
