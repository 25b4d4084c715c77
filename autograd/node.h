// The tape: one node for each recorded op and each leaf, owned by its outputs and its consumers.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <spool/core/function_ref.h>
#include <spool/core/operand.h>
#include <spool/core/small_vector.h>
#include <spool/core/tensor.h>

namespace spool::detail {

class Backward;
class Forward;
class Node;
class Sparsity;

/// One output of a node: where a tensor's gradient goes. Empty if it needs none.
struct Edge {
  Ref<TapeLink> link;
  std::int64_t output = 0;

  Node* node() const;
};

/// What an op's result, or a gradient, must look like.
struct TensorType {
  Shape shape;
  DType dtype;
  Device device;
};

struct Hook {
  std::uint64_t id;
  std::int64_t output;
  std::function<Tensor(const Tensor&)> function;
};

/// What forward mode knows of a node's outputs, for one call of jvp.
struct NodeTangents {
  std::uint64_t level;          ///< See TangentLevel.
  std::vector<Tensor> outputs;  ///< Unset where a tangent is zero.
  /// Why there are none. It is thrown only if the function's result depends on this node.
  std::exception_ptr failure;
};

class Node : public TapeLink {
 public:
  ~Node() override;

  /// Sends the gradients of the outputs on to the inputs.
  virtual void vjp(Backward& tape) = 0;
  /// Sends the tangents of the inputs on to the outputs, in one or more directions, all of which
  /// have tangents for the same inputs. By default it transposes `vjp`.
  virtual void jvp(std::span<Forward> directions);
  /// Says which elements of the inputs each element of the outputs can depend on. By default, all.
  virtual void sparsity(Sparsity& pattern);

  /// Keeps tensors or Operands for the rule, which reads them by position from its Backward. Any
  /// may be an output of this node, or unset. Tensors that a rule needs go here and not into its
  /// op: then they are checked for later writes, freed once used, and form no cycle.
  template <class... Values>
  Node& save(const Values&... values) {
    (save_one(values), ...);
    return *this;
  }

  /// For a product: keeps each factor only if the other one needs a gradient.
  Node& save_factors(const Operand& a, const Operand& b) {
    const Tensor unneeded;
    return save(b.requires_grad() ? a : unneeded, a.requires_grad() ? b : unneeded);
  }
  /// Declares that the rule is not made of recorded ops. Differentiating its results throws.
  Node& once_differentiable() {
    is_once_differentiable = true;
    return *this;
  }
  /// Declares that the rule reads Backward::sparse_grad where there is one.
  Node& accept_row_sparse() {
    accepts_row_sparse = true;
    return *this;
  }

  /// Makes the differentiable ones of `results`, new handles that nobody else holds, this node's
  /// outputs. There must be one, as it takes over the reference that the node was born with.
  void add_outputs(TensorList results);
  /// The outputs come first. An unset tensor or a number takes a place, with an empty edge.
  void add_input(const Tensor& input);
  void add_input(const Operand& input);

  /// Throws if the tensor was written to since it was saved, or already released. Memory that other
  /// code shares is compared by its digest.
  const Tensor& saved(std::size_t index) const;
  /// Null unless a number was saved at that position.
  const Scalar* saved_number(std::size_t index) const;
  /// Which of this node's outputs that tensor is, or -1. A saved output is kept off the tape.
  std::int32_t saved_output(std::size_t index) const { return saved_[index].output; }
  void release_saved();

  bool is_leaf() const { return order == 0; }
  /// The order of the next node to be made.
  static std::uint64_t next_order();
  /// The same, which no node then gets.
  static std::uint64_t take_order();

  const char* name;
  /// Greater than that of every input's node, and 0 for a leaf.
  std::uint64_t order;
  SmallVector<Edge, 2> inputs;
  SmallVector<TensorType, 1> outputs;
  std::vector<Hook> hooks;
  /// Null outside forward mode.
  std::unique_ptr<std::vector<NodeTangents>> tangents;
  /// Names the thread, if it was in forward mode when it made this node.
  const void* pushed_by = nullptr;
  /// Whether forward mode has dropped its inputs and saved tensors.
  bool is_cut = false;
  /// Whether a user wrote its rule, which may then be anything.
  bool is_custom = false;
  bool is_once_differentiable = false;
  bool accepts_row_sparse = false;

 protected:
  Node(const char* op, std::uint64_t position);
  /// A node that is newer than all others. `op` must outlive it.
  explicit Node(const char* op);

 private:
  struct Saved {
    Tensor tensor;
    std::uint32_t version;
    std::int32_t output;  ///< Which output of this node it is, or -1.
  };

  struct Digests;
  struct Numbers;

  void save_one(const Tensor& tensor);
  void save_one(const Operand& operand);
  [[gnu::cold]] void keep_digest(const Tensor& tensor);
  [[gnu::cold]] void check_digest(std::size_t index) const;

  bool released_ = false;
  SmallVector<Saved, 2> saved_;
  /// By position, for the saved tensors whose memory is shared. Null if there are none.
  std::unique_ptr<Digests> digests_;
  /// Likewise for the saved numbers, whose tensors are unset.
  std::unique_ptr<Numbers> numbers_;
};

/// `root` and the nodes that it depends on, oldest first, as far as `is_wanted` holds.
std::vector<Node*> ancestors(Node* root, FunctionRef<bool(const Node&)> is_wanted);

inline bool can_have_gradient(const Tensor& x) {
  return x.defined() && is_differentiable(x.dtype());
}

/// How often the tensor's storage has been written to in place.
inline std::uint32_t version_of(const Tensor& tensor) {
  return body_of(tensor).storage->version.load(std::memory_order_relaxed);
}

inline Node* Edge::node() const { return static_cast<Node*>(link.get()); }
inline Node* node_of(const Tensor& tensor) {
  return static_cast<Node*>(body_of(tensor).node.get());
}

}  // namespace spool::detail
