// What a rule sees while a sparsity pattern is being found.
//
// That is forward mode with sets in place of numbers, and union in place of addition. A "tangent"
// is then an int64 tensor whose elements name IndexSets: the unknowns that each element can depend
// on. An op that only copies elements moves them with its own kernels. A rule never reads values,
// so what it finds holds at every point.
#pragma once

#include <cstdint>
#include <vector>

#include <spool/autograd/index_sets.h>
#include <spool/autograd/rule.h>

namespace spool::detail {

/// What the rules of one search share.
struct PatternSearch {
  virtual ~PatternSearch() = default;

  virtual IndexSets& sets() = 0;
  /// Whether a tensor, such as one of indices, may hold other values at another point.
  virtual bool varies(const Tensor& values) const = 0;
  /// Throws if `elements` results of a node may not depend on that many unknowns in all.
  virtual void check_size(const Node& node, std::int64_t elements, std::int64_t entries) = 0;
};

class Sparsity final : public Forward {
 public:
  Sparsity(Node& node, std::vector<Tensor> sets, PatternSearch& search);

  /// Makes each element of an output depend on `sets` too. They broadcast to it from any device.
  void add(Tensor sets, std::size_t output = 0) override;

  // Whole rules.

  /// Each element of each output depends on every element of every input.
  void add_dense();
  /// The inputs broadcast to the output, whose elements each depend on those at their place.
  void add_elementwise();
  /// The same once each input is united along those of its last `axes` axes that it has.
  void add_by_member(std::int64_t axes);

  // Their parts. Results are contiguous, and on the device of `sets`.

  /// The unions along the axes on which `shape`, which broadcasts to that of `sets`, has size 1.
  Tensor unite(const Tensor& sets, const Shape& shape);
  /// For `sets` of [outer, size, inner], the [outer, count, inner] in which slice `targets[i]`
  /// includes slice `sources[i]`, or slice i if `sources` is unset. Both are int64, in any shape.
  Tensor scatter(const Tensor& sets, const Tensor& sources, const Tensor& targets,
                 std::int64_t count);
  bool varies(const Tensor& values) const { return search_.varies(values); }

  /// The sets of each output, unset where it was given none.
  const std::vector<Tensor>& results() const { return results_; }

 private:
  PatternSearch& search_;
  std::vector<Tensor> results_;
};

/// A tensor of that shape in which each element is its own position in row-major order.
Tensor positions_in(const Shape& shape, Device device);

}  // namespace spool::detail
