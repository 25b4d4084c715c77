// Finding the sparsity pattern of a Jacobian from the ops on the tape. See autograd/sparsity.h.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <spool/core/op_scope.h>
#include <spool/transforms/detail/sparse/index_lists.h>

namespace spool::detail {

/// Watches the calling thread's ops until the end of the scope, for what the tape does not hold.
class OpHistory final : Inspector {
 public:
  /// x is the point, which need not be on the tape yet.
  [[nodiscard]] explicit OpHistory(const Tensor& x);
  OpHistory(const OpHistory&) = delete;
  OpHistory& operator=(const OpHistory&) = delete;
  ~OpHistory() override;

  /// Whether it was computed, in any way, from the point or from a tensor that needs a gradient.
  /// That is how the indices of a sort are told from those of a mesh.
  bool varies(const Tensor& values) const;
  /// The name that the user knows for the node of that order: that of the outermost op, or of the
  /// op whose rule made it.
  std::string op_at(std::uint64_t order) const;
  /// The first op that gave a result whose shape varies, if any did. The tape at another point may
  /// then be quite different.
  const std::optional<std::string>& varying_shape() const { return varying_shape_; }

 private:
  void inspect(const Tensor& /*values*/, Origin /*origin*/, TensorList /*inputs*/) const override {}
  bool follows_inner_ops() const override { return true; }
  void notice_start(const char* op) const override;
  void notice_op(TensorList results, TensorList inputs) const override;
  void notice_shape_from(const Tensor& values) const override;
  void mark(const Tensor& values) const;

  /// They are kept alive, so that no other storage gets their address.
  mutable std::unordered_map<const Storage*, Ref<Storage>> varying_;
  mutable std::vector<std::pair<std::uint64_t, std::string>> starts_;
  mutable std::optional<std::string> varying_shape_;
  const Inspector* outer_;
};

/// The pattern of the Jacobian of y by x, which were recorded under `history`. Throws in the name
/// of `op` once it passes the limit of SparsityOptions::max_entries.
IndexLists find_pattern(const char* op, const Tensor& x, const Tensor& y, const OpHistory& history,
                        std::optional<std::int64_t> max_entries);

}  // namespace spool::detail
