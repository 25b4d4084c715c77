// One run of the tape, from some outputs back to the leaves or to chosen tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <unordered_map>
#include <vector>

#include <spool/autograd/gradient_sum.h>
#include <spool/autograd/node.h>
#include <spool/core/allocator.h>
#include <spool/core/function_ref.h>

namespace spool::detail {

/// All of a pass's state is here and none in the nodes, so passes may run at once or nest. Nodes
/// run newest first, which puts every consumer before its inputs. Use each object once.
class BackwardPass {
 public:
  /// Each output of each node has a slot, where its gradient is summed.
  using SlotIndex = std::uint32_t;

  /// A tensor at which the pass ends.
  struct Exit {
    Node* node;
    std::int64_t output;
    SlotIndex slot;
    std::uint32_t steps_before;  ///< After that many steps, nothing adds to its gradient.
  };

  /// `outputs` all need a gradient, and each has a seed of its own type, or an unset one. The pass
  /// ends at nodes whose order is below `floor`, which by default are the leaves.
  BackwardPass(TensorList outputs, TensorList seeds, bool retain_graph, std::uint64_t floor = 1);

  /// Adds to the stored gradient of every leaf.
  void accumulate();
  /// The same, but offers each leaf's gradient to `intercept` as soon as it is whole, while older
  /// steps have yet to run. It may be empty. What is left in it is stored at the end.
  void accumulate(FunctionRef<void(const Node& leaf, GradientSum& gradient)> intercept);
  /// Whether the outputs depend on `tensor`, which needs a gradient.
  bool reaches(const Tensor& tensor) const { return slot_of(tensor) != none; }
  /// The gradient of each input; unset if it is not reached, or if no rule gave it any.
  std::vector<Tensor> gradients_of(TensorList inputs);

  /// In an order that depends only on the form of the graph.
  std::span<const Exit> exits() const { return exits_; }
  /// For a pass that is part of another: what it adds to the gradient of each exit whose index
  /// `is_wanted`. Their hooks do not run.
  std::vector<GradientSum> gradients_of_exits(FunctionRef<bool(std::size_t)> is_wanted);

 private:
  static constexpr SlotIndex none = UINT32_MAX;

  struct Step {
    Node* node;
    SlotIndex first_slot;
    std::uint32_t first_edge;
  };

  void discover(TensorList outputs, std::uint64_t floor);
  SlotIndex slot_of(const Tensor& tensor) const;
  /// Marks as needed each step that leads to a slot that is.
  void spread_needs();
  /// Calls `before` with the number of steps done, ahead of each step and at the end.
  template <class Before>
  void run_steps(const Before& before);
  void run_hooks(const Node& node, SlotIndex first_slot);
  void store_gradients();

  bool retain_graph_;
  std::byte local_memory_[8192];
  std::pmr::monotonic_buffer_resource memory_{local_memory_, sizeof local_memory_,
                                              &cached_scratch()};
  /// They keep the graph alive, whatever a hook does to the caller's handles.
  std::pmr::vector<Ref<TapeLink>> roots_{&memory_};
  std::pmr::vector<Step> steps_{&memory_};  ///< The recorded ops, newest first.
  std::pmr::vector<Exit> exits_{&memory_};
  /// By the address of an output's type, which names both the node and the output.
  std::pmr::unordered_map<const TensorType*, std::uint32_t> index_of_exit_{&memory_};
  /// Where each root, and then each input of each step, leads.
  std::pmr::vector<SlotIndex> edges_{&memory_};
  std::pmr::vector<GradientSum> sums_{&memory_};
  /// For each slot, whether it is or leads to something that was asked for.
  std::pmr::vector<std::uint8_t> is_needed_{&memory_};
  std::pmr::vector<std::uint8_t> is_result_{&memory_};
};

}  // namespace spool::detail
