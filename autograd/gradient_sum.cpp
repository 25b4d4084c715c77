#include <spool/autograd/gradient_sum.h>

#include <algorithm>

#include <spool/autograd/basic_ops.h>
#include <spool/autograd/convert.h>
#include <spool/autograd/op.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>

namespace spool::detail {
namespace {

struct AddOp {
  static constexpr bool is_transparent = true;
  static constexpr const char* name = "add";
  static constexpr Role role = Role::moves;  // The pass checks its sums itself.

  static Tensor forward(const Tensor& a, const Tensor& b) {
    Tensor sum = copy_of(a);
    add_into(sum, b);
    return sum;
  }
  static void vjp(Backward& tape) {
    tape.set(0, tape.grad());
    tape.set(1, tape.grad());
  }
  static void jvp(Forward& direction) {
    for (const Tensor& tangent : direction.tangents()) {
      if (tangent.defined()) direction.add(tangent);
    }
  }
  static void sparsity(Sparsity& pattern) { pattern.add_elementwise(); }
};

Tensor zeroed(const Shape& shape, DType dtype, Device device) {
  return constant("zeros", {shape, dtype, device}, 0);
}

}  // namespace

void Subset::scatter_add(const Tensor& whole, const Tensor& part) const {
  add_into(view_of(whole), part);
}

/// A TapeLink, since those are destroyed without recursion, and views may nest to any depth.
struct GradientSum::Part final : TapeLink {
  TensorType whole;
  std::unique_ptr<const Subset> subset;
  GradientSum gradient;
  Ref<TapeLink> older;

  const Part* next() const { return static_cast<const Part*>(older.get()); }
};

const GradientSum::Part* GradientSum::newest_part() const {
  return static_cast<const Part*>(parts_.get());
}

void GradientSum::count_terms(int count) {
  terms_ = static_cast<std::uint8_t>(std::min(terms_ + count, many_terms));
}

void GradientSum::add(Tensor gradient) {
  dtype_ = gradient.dtype();
  if (!dense_.defined()) {
    dense_ = std::move(gradient);
  } else if (is_half(dtype_)) {
    // The term is deferred, since a sum of only two terms is rounded once without a copy in
    // float32.
    GradientSum term;
    term.add(std::move(gradient));
    return add({dense_.shape(), dtype_, dense_.device()}, nullptr, std::move(term));
  } else if (const bool may_reuse = !is_recorded(dense_, gradient);
             may_reuse && is_exclusive(dense_)) {
    add_into(dense_, gradient);
  } else if (may_reuse && is_exclusive(gradient)) {
    add_into(gradient, dense_);
    dense_ = std::move(gradient);
  } else {
    dense_ = apply(AddOp(), dense_, gradient);
  }

  count_terms(1);
}

void GradientSum::add(RowSparse gradient) {
  dtype_ = gradient.values.dtype();
  pending_size_ += gradient.values.numel();
  sparse_.push_back(std::move(gradient));
  count_terms(many_terms);
}

void GradientSum::add(const TensorType& whole, std::unique_ptr<const Subset> subset,
                      GradientSum part) {
  part.keep_compact();
  auto* newest = new Part;
  newest->older = std::exchange(parts_, Ref<TapeLink>::adopt(newest));
  dtype_ = whole.dtype;
  pending_size_ += part.size();
  count_terms(subset && subset->may_repeat() ? many_terms : part.terms_);
  newest->whole = whole;
  newest->subset = std::move(subset);
  newest->gradient = std::move(part);
  // Twice the size, so that a finished sum which passes back through a chain of views leaves room
  // for as much again before it is copied once more.
  if (pending_size_ / 2 > whole.shape.numel()) sum_pending(compute_dtype(dtype_));
}

/// A small pending view would keep the whole of a large gradient alive.
void GradientSum::keep_compact() {
  constexpr std::int64_t slack = 8;
  if (!dense_.defined()) return;
  const std::int64_t bytes = dense_.numel() * size_of(dense_.dtype());
  if (body_of(dense_).storage->bytes / slack > bytes) dense_ = clone(dense_);
}

template <class Descend, class Visit>
void GradientSum::walk(const Tensor& place, const Descend& descend, const Visit& visit) const {
  SmallVector<std::pair<const GradientSum*, Tensor>, 8> queue;
  queue.emplace_back(this, place);
  for (std::size_t i = 0; i < queue.size(); ++i) {
    const auto [sum, outer] = std::move(queue[i]);
    visit(*sum, outer);
    for (const Part* part = sum->newest_part(); part != nullptr; part = part->next()) {
      Tensor inner = part->subset ? descend(*part, outer) : outer;
      if (inner.defined()) queue.emplace_back(&part->gradient, std::move(inner));
    }
  }
}

void GradientSum::write_to(const Tensor& out, bool overwrites) const {
  const auto descend = [](const Part& part, const Tensor& whole) {
    Tensor view = part.subset->view_of(whole);
    if (!view.defined()) {
      const NoGrad unrecorded;
      GradientSum inner = part.gradient;
      part.subset->scatter_add(
          whole, whole.dtype() == inner.dtype_ ? inner.take_dense() : inner.take_unrounded());
    }
    return view;
  };
  walk(out, descend, [&](const GradientSum& sum, const Tensor& place) {
    for (const RowSparse& rows : sum.sparse_) add_into(place, rows);
    if (!sum.dense_.defined()) return;
    if (overwrites) return copy_into(place, sum.dense_);
    add_into(place, sum.dense_);
  });
}

void GradientSum::add_to(const Tensor& out) const {
  if (!parts_ && sparse_.empty()) return add_into(out, dense_);
  write_to(out, /*overwrites=*/false);
}

/// One node stands for a whole sum, which in-place ops have made. Its rule reads each term's subset
/// of the gradient.
struct GradientSum::TermsOp {
  static constexpr bool is_transparent = true;
  static constexpr const char* name = "add";
  static constexpr Role role = Role::views;
  GradientSum layout;

  static Tensor forward(TensorList /*terms*/, const Tensor& sum) { return alias(sum); }

  void vjp(Backward& tape) const {
    std::size_t input = 0;
    layout.walk(
        tape.grad(), [](const Part& part, const Tensor& whole) { return part.subset->read(whole); },
        [&](const GradientSum& /*inner*/, const Tensor& gradient) {
          if (tape.needs(input)) tape.set(input, astype(gradient, tape.input(input).dtype));
          ++input;
        });
  }

  /// Reading each term's subset of the sum's positions tells where its elements went.
  void sparsity(Sparsity& pattern) const {
    const TensorType& type = pattern.output(0);
    std::vector<RowSparse> terms;
    std::size_t input = 0;
    bool varies = false;
    layout.walk(
        positions_in(type.shape, type.device),
        [&](const Part& part, const Tensor& whole) {
          varies = varies || pattern.varies(part.subset->indices());
          return part.subset->read(whole);
        },
        [&](const GradientSum& /*inner*/, const Tensor& positions) {
          const Tensor& sets = pattern.tangent(input++);
          if (!sets.defined()) return;
          const Shape flat{sets.numel()};
          terms.push_back({view(packed(positions), flat), view(packed(sets), flat), flat});
        });
    if (varies) return pattern.add_dense();
    const RowSparse all = join(terms);
    const Tensor sets = view(all.values, {1, all.values.numel(), 1});
    pattern.add(view(pattern.scatter(sets, {}, all.rows, type.shape.numel()), type.shape));
  }
};

Tensor GradientSum::with_graph(Tensor sum) const {
  std::vector<Tensor> terms;
  walk(
      sum, [](const Part& /*part*/, const Tensor& place) { return place; },
      [&](const GradientSum& inner, const Tensor& /*place*/) { terms.push_back(inner.dense_); });
  if (!is_recorded(terms)) return sum;
  TermsOp op;
  op.layout.parts_ = parts_;
  return apply(op, terms, sum);
}

void GradientSum::sum_pending(DType dtype) {
  const OpScope scope("sum gradients");
  Tensor base = std::exchange(dense_, {});
  Tensor sum;
  if (base.defined()) {
    const bool is_reusable = !is_recorded(base) && base.dtype() == dtype && is_exclusive(base);
    sum = alias(base);
    if (!is_reusable) sum = base.dtype() == dtype ? clone(sum) : astype(sum, dtype);
  } else if (const Part* part = newest_part(); part != nullptr) {
    sum = zeroed(part->whole.shape, dtype, part->whole.device);
  } else {
    sum = zeroed(sparse_[0].shape, dtype, sparse_[0].values.device());
  }
  write_to(sum, /*overwrites=*/terms_ == 1);
  if (grad_enabled()) {
    dense_ = std::move(base);
    sum = with_graph(std::move(sum));
  }
  dense_ = std::move(sum);
  if (dtype != dtype_) terms_ = many_terms;
  sparse_.clear();
  parts_ = {};
  pending_size_ = 0;
}

Tensor GradientSum::take_unrounded() {
  if (parts_ || !sparse_.empty()) sum_pending(terms_ == 1 ? dtype_ : compute_dtype(dtype_));
  terms_ = 0;
  return std::move(dense_);
}

Tensor GradientSum::take_dense() {
  // A scatter-add rounds once by itself, so a small one that is alone needs no table in float32.
  const Part* part = newest_part();
  const bool is_lone_scatter = part != nullptr && part->next() == nullptr && !dense_.defined() &&
                               sparse_.empty() && part->gradient.terms_ == 1 &&
                               part->whole.device.is_cpu() &&
                               pending_size_ < part->whole.shape.numel() / 4;
  if (parts_ && (terms_ < many_terms || is_lone_scatter)) sum_pending(dtype_);
  Tensor sum = take_unrounded();
  if (sum.dtype() != dtype_) return astype(sum, dtype_);
  return sum;
}

RowSparse GradientSum::take_sparse() {
  std::vector<RowSparse> parts = std::exchange(*this, {}).sparse_;
  return parts.size() == 1 ? std::move(parts[0]) : join(parts);
}

Tensor densify(const RowSparse& sparse) {
  Tensor dense = zeroed(sparse.shape, sparse.values.dtype(), sparse.values.device());
  add_into(dense, sparse);
  return dense;
}

RowSparse join(std::span<const RowSparse> parts) {
  Shape shape = parts[0].shape;
  shape[0] = 0;
  for (const RowSparse& part : parts) shape[0] += part.rows.numel();
  RowSparse joined{.rows = allocate({shape[0]}, parts[0].rows),
                   .values = allocate(shape, parts[0].values),
                   .shape = parts[0].shape};
  std::int64_t start = 0;
  for (const RowSparse& part : parts) {
    const std::int64_t count = part.rows.numel();
    copy_into(narrow_view(joined.rows, 0, start, count), part.rows);
    copy_into(narrow_view(joined.values, 0, start, count), part.values);
    start += count;
  }
  return joined;
}

}  // namespace spool::detail
