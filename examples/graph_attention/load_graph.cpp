#include <spool/spool.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "graph.h"

using namespace spool;

namespace {

/// Reads the lists of nodes. Labels may be any whole numbers, and become classes 0, 1, 2... in the
/// order of their size. Those of nodes that are in no list are never looked at.
class Splits {
 public:
  Splits(const std::string& folder, std::int64_t nodes) : folder_(folder), owners_(nodes) {
    read_labels();
    for (const char* name : {"train.npy", "validation.npy", "test.npy"}) read_list(name);
    std::int64_t next_class = 0;
    for (auto& [label, number] : classes_) number = next_class++;
  }

  std::int64_t classes() const { return std::ssize(classes_); }

  LabelledNodes get(const std::string& name, Device device) const {
    const std::vector<std::int64_t>& nodes = lists_.at(name);
    std::vector<std::int64_t> numbers(nodes.size());
    std::ranges::transform(nodes, numbers.begin(),
                           [&](auto node) { return classes_.at(labels_[node]); });
    return {to(tensor(nodes), device), to(tensor(numbers), device)};
  }

 private:
  [[noreturn]] void fail(const std::string& name, const std::string& fault) const {
    throw FileError(folder_ + "/" + name + " " + fault);
  }

  /// A number for each node, or a one-hot row.
  void read_labels() {
    const std::int64_t count = std::ssize(owners_);
    Tensor labels = load_npy(folder_ + "/labels.npy");
    if (labels.rank() == 0 || labels.rank() > 2 || labels.size(0) != count || labels.numel() == 0) {
      fail("labels.npy", "has shape " + to_string(labels.shape()) +
                             ", but needs one class for each of " + std::to_string(count) +
                             " nodes");
    }
    if (labels.numel() > count) {
      const Tensor is_set = labels != 0;
      const Tensor set = sum(is_set, {.axes = 1});
      if (any(set > 1).item<bool>()) {
        fail("labels.npy", "has a row with several classes, but a node can have only one");
      }
      labels = where(set == 1, argmax(is_set, {.axes = 1}), -1);
    }
    labels_ = labels.to_vector<double>();
  }

  /// The nodes that a file lists by number, or marks in a mask.
  std::vector<std::int64_t> read_nodes(const std::string& name) const {
    const Tensor array = load_npy(folder_ + "/" + name);
    const bool is_vector = std::ranges::count(array.shape(), 1) + 1 >= array.rank();
    const std::vector<double> values = array.to_vector<double>();
    const auto is_whole = [](double v) { return v == std::floor(v) && std::abs(v) < 0x1p62; };
    const auto is_flag = [](double v) { return v == 0 || v == 1 || v == 255; };
    // As a list of numbers, it would name a node twice or leave none for the other lists.
    const bool is_mask = values.size() == owners_.size() && std::ranges::all_of(values, is_flag);
    if (!is_vector || is_complex(array.dtype()) || !std::ranges::all_of(values, is_whole) ||
        (array.dtype() == DType::boolean && !is_mask)) {
      fail(name, "is " + std::string(to_string(array.dtype())) + " " + to_string(array.shape()) +
                     ", but must be a list of node numbers, or a 0 or 1 for each of the " +
                     std::to_string(owners_.size()) + " nodes");
    }
    if (!is_mask) return array.to_vector<std::int64_t>();
    std::vector<std::int64_t> nodes;
    for (std::int64_t node = 0; node < std::ssize(values); ++node) {
      if (values[node] != 0) nodes.push_back(node);
    }
    return nodes;
  }

  void read_list(const std::string& name) {
    const std::int64_t count = std::ssize(owners_);
    const std::vector<std::int64_t>& nodes = lists_[name] = read_nodes(name);
    if (nodes.empty()) fail(name, "lists no nodes");
    if (nodes.size() > 2 && std::ranges::all_of(nodes, [](auto n) { return n == 0 || n == 1; })) {
      fail(name, "is a mask of " + std::to_string(nodes.size()) + " nodes, but the graph has " +
                     std::to_string(count));
    }
    for (const std::int64_t node : nodes) {
      const auto refuse = [&](const std::string& reason) {
        fail(name, "lists node " + std::to_string(node) + ", " + reason);
      };
      if (node < 0 || node >= count) refuse("but the nodes are 0 to " + std::to_string(count - 1));
      if (!owners_[node].empty()) refuse("which " + owners_[node] + " has listed already");
      const double label = labels_[node];
      if (label < 0 || label != std::floor(label)) refuse("whose label is negative or not whole");
      owners_[node] = name;
      classes_[label] = 0;
    }
  }

  std::string folder_;
  std::vector<double> labels_;
  std::vector<std::string> owners_;  ///< The list that each node is in.
  std::map<std::string, std::vector<std::int64_t>> lists_;
  std::map<double, std::int64_t> classes_;
};

/// Scales each row so that its magnitudes sum to 1, unless it is all zeros.
CsrMatrix normalize_rows(const CsrMatrix& s) {
  const Tensor totals = sum(s.with_values(abs(s.values())), {.axes = 1, .keepdims = true});
  return s / where(totals == 0, 1, totals);
}

}  // namespace

Graph load_graph(const std::string& folder, Device device) {
  const CsrMatrix adjacency = load_matrix_market(folder + "/adjacency.mtx");
  const CsrMatrix features = load_matrix_market(folder + "/features.mtx");
  const std::int64_t nodes = features.size(0);
  if (adjacency.shape() != Shape{nodes, nodes}) {
    throw FileError(folder + "/adjacency.mtx has shape " + to_string(adjacency.shape()) +
                    ", but needs a row and a column for each of the " + std::to_string(nodes) +
                    " rows of features.mtx");
  }
  if (is_complex(features.dtype()) || !all(isfinite(features.values())).item<bool>()) {
    throw FileError(folder + "/features.mtx must hold finite real numbers");
  }
  const Splits splits(folder, nodes);

  // A zero is no edge, though an array file stores it.
  const CsrMatrix is_edge = csr_from_dense(unsqueeze(adjacency.values(), 0));
  const Tensor pairs = gather(adjacency.pattern().indices(), is_edge.pattern().column_indices());
  const CsrMatrix edges = csr_from_coo(pairs, ones({pairs.size(0)}), adjacency.shape());
  return {to(add_diagonal(edges, 1).pattern(), device),
          to(astype(normalize_rows(astype(features, DType::float64)), DType::float32), device),
          splits.classes(),
          splits.get("train.npy", device),
          splits.get("validation.npy", device),
          splits.get("test.npy", device)};
}
