// Everything that a run needs in order to go on, in one file:
//
//   int epoch = 0;
//   const Checkpoint checkpoint{{"model", model}, {"adam", adam}, {"data", batches},
//                               {"epoch", epoch}};
//   checkpoint.resume(path);
//   while (epoch < epochs) {
//     for (auto [x, y] : batches) { ...; if (is_time) checkpoint.save(path); }
//     ++epoch;
//     checkpoint.save(path);
//   }
#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <spool/io/safetensors.h>
#include <spool/ops/create/create.h>
#include <spool/train/state.h>

namespace spool {

/// A name, and a reference to something that must outlive the checkpoint: a number; a Tensor or a
/// TensorMap, which is written in place; or anything with state() and load_state(), such as a
/// module, an optimiser or a dataset. The names and shapes in a state must not change as a run goes
/// on, and a load_state that throws must change nothing.
class CheckpointPart {
 public:
  template <class T>
  CheckpointPart(std::string name, T& object) : name_(std::move(name)) {
    using Plain = std::remove_const_t<T>;
    if constexpr (Element<Plain>) {
      state_ = [&object] { return TensorMap{{"", tensor<Plain>({object}, {})}}; };
      load_ = [&object](const TensorMap& state) { object = state.at("").item<Plain>(); };
    } else if constexpr (std::same_as<Plain, Tensor> || std::same_as<Plain, TensorMap>) {
      bind_tensors([&object] { return as_map(object); });
    } else {
      state_ = [&object] { return state_of(object); };
      load_ = [&object](const TensorMap& state) { object.load_state(state); };
      checks_own_state_ = requires { object.load_state(TensorMap(), LoadStateOptions()); };
    }
  }

 private:
  friend class Checkpoint;
  static TensorMap as_map(const Tensor& tensor) { return {{"", tensor}}; }
  static TensorMap as_map(TensorMap tensors) { return tensors; }
  void bind_tensors(const std::function<TensorMap()>& tensors);

  /// Prefers state_view(), which makes no copies, unless a derived class has its own state(). The
  /// two member pointers then differ in type.
  template <class T>
  static TensorMap state_of(T& object) {
    if constexpr (requires {
                    requires std::same_as<decltype(&T::state), decltype(&T::state_view)>;
                  }) {
      return object.state_view();
    } else {
      return object.state();
    }
  }

  /// It may hold the part's live tensors.
  TensorMap state() const;
  /// Copies, on the CPU.
  TensorMap backup() const;

  std::string name_;
  std::function<TensorMap()> state_;
  std::function<void(const TensorMap&)> load_;
  /// Whether load_state is as strict as spool's own, so that it decides what fits.
  bool checks_own_state_ = false;
};

/// Saves and restores its parts, and always the random state. With the same build, hardware and
/// thread count, a run that resumes gives the same bits as one that never stopped. In a
/// distributed job one rank may save for all, and each gets its own random state back.
class Checkpoint {
 public:
  /// The names must differ, not be empty or "random", and hold no '.'.
  Checkpoint(std::initializer_list<CheckpointPart> parts);
  void add(CheckpointPart part);

  /// Replaces the file whole or not at all, even if the process is killed, and returns once it is
  /// on the disk. A full disk is a FileError.
  void save(const std::string& path, const SaveOptions& options = {}) const;

  /// Restores every part, in no fixed order, converting device and precision. A file that does not
  /// fit is an InvalidArgument that lists every name at fault. If it throws, nothing has changed.
  void load(const std::string& path) const;
  /// Loads the file if there is one, and tells whether there was.
  bool resume(const std::string& path) const;

 private:
  std::vector<CheckpointPart> parts_;
  std::set<std::string> names_;
};

/// One part's state from a checkpoint, on the CPU, for its load_state. A number or a Tensor comes
/// under the name "".
TensorMap load_checkpoint_part(const std::string& path, const std::string& name);

}  // namespace spool
