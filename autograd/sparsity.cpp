#include <spool/autograd/sparsity.h>

#include <algorithm>
#include <numeric>

#include <spool/autograd/convert.h>
#include <spool/core/raw.h>

namespace spool::detail {
namespace {

using std::int64_t;

/// The elements of an int64 tensor, in row-major order on the host.
class HostList {
 public:
  explicit HostList(const Tensor& x) : copy_(packed(to(x, Device::cpu()))) {}

  int64_t operator[](int64_t i) const { return data_[i]; }
  const int64_t* begin() const { return data_; }
  const int64_t* end() const { return data_ + copy_.numel(); }

 private:
  Tensor copy_;
  const int64_t* data_ = copy_.data<int64_t>();
};

Tensor allocate_sets(const Shape& shape) { return allocate(shape, DType::int64, Device::cpu()); }

}  // namespace

Tensor positions_in(const Shape& shape, Device device) {
  const Tensor positions = allocate_sets(shape);
  std::iota(positions.data<int64_t>(), positions.data<int64_t>() + positions.numel(), 0);
  return to(positions, device);
}

Sparsity::Sparsity(Node& node, std::vector<Tensor> sets, PatternSearch& search)
    : Forward(node, std::move(sets)), search_(search), results_(node.outputs.size()) {}

void Sparsity::add(Tensor sets, std::size_t output) {
  const TensorType& type = this->output(output);
  const int64_t count = type.shape.numel();
  IndexSets& table = search_.sets();
  const HostList added(broadcast_view(sets, type.shape));
  int64_t entries = 0;
  for (const int64_t set : added) entries += table.size(set);
  search_.check_size(node(), count, entries);

  Tensor& result = results_[output];
  if (!result.defined()) {
    result = broadcast_view(to(sets, type.device), type.shape);
    return;
  }
  const HostList known(result);
  const Tensor unions = allocate_sets(type.shape);
  int64_t* const out = unions.data<int64_t>();
  entries = 0;
  for (int64_t i = 0; i < count; ++i) {
    const bool is_repeat = i > 0 && known[i] == known[i - 1] && added[i] == added[i - 1];
    const int64_t pair[] = {known[i], added[i]};
    out[i] = is_repeat ? out[i - 1] : table.unite(pair);
    entries += table.size(out[i]);
  }
  search_.check_size(node(), count, entries);
  result = to(unions, type.device);
}

void Sparsity::add_dense() {
  for (const Tensor& sets : tangents()) {
    if (!sets.defined()) continue;
    const Tensor all = unite(sets, {});
    for (std::size_t i = 0; i < output_count(); ++i) add(all, i);
  }
}

void Sparsity::add_elementwise() {
  for (const Tensor& sets : tangents()) {
    if (sets.defined()) add(sets);
  }
}

void Sparsity::add_by_member(int64_t axes) {
  for (const Tensor& sets : tangents()) {
    if (!sets.defined()) continue;
    Shape members = sets.shape();
    std::fill(members.end() - std::min(axes, members.rank()), members.end(), 1);
    add(unite(sets, members));
  }
}

Tensor Sparsity::unite(const Tensor& sets, const Shape& shape) {
  const Tensor targets = broadcast_view(positions_in(shape, Device::cpu()), sets.shape());
  return view(scatter(view(packed(sets), {1, sets.numel(), 1}), {}, targets, shape.numel()), shape);
}

Tensor Sparsity::scatter(const Tensor& sets, const Tensor& sources, const Tensor& targets,
                         int64_t count) {
  const int64_t size = sets.size(1);
  const int64_t inner = sets.size(2);
  // A counting sort of the sources by target. Those of target t end up from starts[t] on.
  const HostList to_slice(targets);
  const HostList from_slice(sources.defined() ? sources : positions_in({size}, Device::cpu()));
  std::vector<int64_t> starts(count + 1);
  for (const int64_t target : to_slice) ++starts[target];
  std::inclusive_scan(starts.begin(), starts.end(), starts.begin());
  std::vector<int64_t> sorted(targets.numel());
  for (int64_t i = targets.numel() - 1; i >= 0; --i) sorted[--starts[to_slice[i]]] = from_slice[i];

  IndexSets& table = search_.sets();
  const HostList given(sets);
  const Tensor unions = allocate_sets({sets.size(0), count, inner});
  int64_t* out = unions.data<int64_t>();
  const int64_t elements = std::max(unions.numel(), sets.numel());
  int64_t entries = 0;
  std::vector<int64_t> parts;
  for (int64_t o = 0; o < sets.size(0); ++o) {
    for (int64_t target = 0; target < count; ++target) {
      for (int64_t k = 0; k < inner; ++k, ++out) {
        parts.clear();
        for (int64_t at = starts[target]; at < starts[target + 1]; ++at) {
          parts.push_back(given[(o * size + sorted[at]) * inner + k]);
        }
        *out = table.unite(parts);
        search_.check_size(node(), elements, entries += table.size(*out));
      }
    }
  }
  return to(unions, sets.device());
}

void Node::sparsity(Sparsity& pattern) { pattern.add_dense(); }

}  // namespace spool::detail
