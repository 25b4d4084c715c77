#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <spool/autograd/node.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// The elements that an op reads from its input, as a view or by their indices. Such an op is
/// linear, and its adjoint adds each element's gradient at the place that it came from. A rule that
/// hands its Subset to Backward::pass_back needs no gradient of the input's full size.
///
/// In each member, `whole` has the input's shape and any strides.
class Subset : public Counted {
 public:
  virtual ~Subset() = default;

  /// The op itself, recorded.
  virtual Tensor read(const Tensor& whole) const = 0;
  /// The same as an unrecorded view, or unset if no view of `whole` shows these elements.
  virtual Tensor view_of(const Tensor& /*whole*/) const { return {}; }
  /// The adjoint, added to `whole`. GradientSum calls it only where there is no view.
  virtual void scatter_add(const Tensor& whole, const Tensor& part) const;
  /// Whether one element may be read several times.
  virtual bool may_repeat() const { return false; }
  /// The tensor that says which elements are read, if there is one.
  virtual Tensor indices() const { return {}; }
};

/// The gradients that have arrived for one tensor. It stays row-sparse while they all are, and
/// writes only to memory that nobody else can see. A sum of 16-bit floats is made in float32 and
/// rounded once. Additions are recorded if any term needs a gradient.
///
/// The gradient of a subset is kept as it came, until the sum is asked for or the pending terms
/// outgrow the tensor. So n terms cost their own sizes, and not n times the tensor's.
class GradientSum {
 public:
  bool empty() const { return !dense_.defined() && !parts_ && sparse_.empty(); }
  bool is_sparse() const { return !dense_.defined() && !parts_ && !sparse_.empty(); }
  /// How many elements the terms hold.
  std::int64_t size() const { return pending_size_ + (dense_.defined() ? dense_.numel() : 0); }

  void add(Tensor gradient);
  void add(RowSparse gradient);
  /// Adds the gradient, not empty, of a subset of a tensor of type `whole`. A null subset is all.
  void add(const TensorType& whole, std::unique_ptr<const Subset> subset, GradientSum part);

  /// The sum, which must not be empty, leaving this empty.
  Tensor take_dense();
  /// The same, but in float32 if the tensor has 16 bits and there are several terms.
  Tensor take_unrounded();
  /// The same where is_sparse(). Rows stay in order of arrival, repeats included.
  RowSparse take_sparse();
  /// out += the sum, where `out` has the compute dtype. Not recorded.
  void add_to(const Tensor& out) const;

 private:
  struct Part;
  struct TermsOp;
  /// Three terms of 16 bits would be rounded twice, so counting stops there.
  static constexpr int many_terms = 3;

  const Part* newest_part() const;
  void count_terms(int count);
  void keep_compact();
  /// Adds the pending terms to dense_, which then has `dtype`.
  void sum_pending(DType dtype);
  /// `sum`, which holds the total of the terms, with their graphs.
  Tensor with_graph(Tensor sum) const;
  /// Calls `visit(sum, place)` for this sum and each one nested in it. The place of a nested sum is
  /// `descend(part, the outer sum's place)`, and it is skipped if that is unset.
  template <class Descend, class Visit>
  void walk(const Tensor& place, const Descend& descend, const Visit& visit) const;
  void write_to(const Tensor& out, bool overwrites) const;

  Tensor dense_;
  std::vector<RowSparse> sparse_;
  Ref<TapeLink> parts_;            ///< A list of Part, newest first.
  std::int64_t pending_size_ = 0;  ///< The elements in sparse_ and parts_.
  DType dtype_ = DType::float32;   ///< The tensor's.
  std::uint8_t terms_ = 0;         ///< The most that one element can have, up to many_terms.
};

/// A row-sparse tensor made dense, unchecked and in new memory.
Tensor densify(const RowSparse& sparse);
/// The rows of all of `parts` in one, in new memory.
RowSparse join(std::span<const RowSparse> parts);

}  // namespace spool::detail
