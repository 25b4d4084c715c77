// Forward mode. It rides on recording: an op that depends on an input of jvp gets a node as usual,
// and the node's tangent rule runs at once. The tangents stay with the node, which may then be cut
// from its inputs so that no tape builds up. So NoGrad, detach and the checks on in-place writes
// mean the same in both modes, and a backward pass that is recorded has tangents like any ops.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <spool/autograd/node.h>

namespace spool::detail {

class TangentLevel;

struct ForwardMode {
  TangentLevel* level = nullptr;  ///< That of the innermost jvp.
  bool cuts_tape = false;

  bool is_on() const { return level != nullptr || cuts_tape; }
};

[[gnu::tls_model("initial-exec")]] extern constinit thread_local ForwardMode forward_mode;

/// Sets the thread's mode until the end of the scope.
class ForwardScope {
 public:
  [[nodiscard]] explicit ForwardScope(ForwardMode mode)
      : previous_(std::exchange(forward_mode, mode)) {}
  ForwardScope(const ForwardScope&) = delete;
  ForwardScope& operator=(const ForwardScope&) = delete;
  ~ForwardScope() { forward_mode = previous_; }

 private:
  ForwardMode previous_;
};

/// Keeps the tape until the end of the scope, for code that will run a backward pass over it.
class KeepTape : ForwardScope {
 public:
  [[nodiscard]] KeepTape() : ForwardScope({.level = forward_mode.level}) {}
};

/// body(), under KeepTape.
template <class Body>
auto keeping_tape(const Body& body) {
  const KeepTape kept;
  return body();
}

/// One call of jvp, which lasts until the end of the scope. Nested calls have tangents of their
/// own, and the rules of each run under the levels outside it.
class TangentLevel {
 public:
  /// `create_graph` makes the tangents differentiable, by reverse mode and by the outer levels.
  [[nodiscard]] TangentLevel(bool create_graph, bool cuts_tape);
  ~TangentLevel();

  /// Gives x, which needs a gradient and is its node's only output, a tangent.
  void seed(const Tensor& x, const Tensor& tangent);
  /// Unset if it is zero. Throws NoDerivative if an op on the way had no tangent rule.
  Tensor tangent_of(const Tensor& y);

 private:
  friend void push_tangents(Node& node);

  const NodeTangents* find(const Node* node) const;
  void store(Node& node, NodeTangents tangents, bool is_held);
  /// Runs the rules of the nodes up to this one that other threads made for the function.
  void catch_up(Node* node);
  void push(Node& node);
  void run_rule(Node& node);

  std::uint64_t id_;
  std::uint64_t start_ = Node::next_order();
  TangentLevel* outer_ = forward_mode.level;
  bool create_graph_;
  ForwardScope scope_;
  /// Nodes whose tangents must go with this level. A recorded tangent may own its node.
  std::vector<Ref<TapeLink>> held_;
};

/// Call it on each new node, once that has its edges and saved tensors, if forward mode is on.
void push_tangents(Node& node);

/// For a backward pass that has reached a node which was cut.
[[noreturn, gnu::cold]] void fail_as_cut(const Node& node);
/// How often that has happened on this thread and no jvp has seen to it. The user's function may
/// catch the error.
std::uint64_t& cuts_reached();

}  // namespace spool::detail
