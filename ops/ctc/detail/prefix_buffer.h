// The labels of a beam search's prefixes, as the contiguous spans that its callback takes.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace spool::detail {

/// A node of the tree of every prefix that has been in the beam. Node 0 is the empty prefix.
struct Prefix {
  std::int64_t parent;
  std::int64_t label;
  std::int64_t length;
  std::int64_t place;  ///< In the beam, or -1.
};

/// A copy of the labels for each new prefix would make the search quadratic in its length. So a
/// prefix inherits a handle to its parent's buffer, and rewrites only the end in which it differs
/// from the last prefix that used it. A prefix that differs in many labels copies the buffer.
class PrefixBuffer {
 public:
  /// The span is valid until the next call on this handle or any copy of it.
  std::span<const std::int64_t> labels_of(std::int64_t prefix, std::span<const Prefix> tree) {
    constexpr std::int64_t longest_shared_rewrite = 32;
    const std::int64_t length = tree[prefix].length;
    std::int64_t common = prefix;
    while (common != 0 && !holds(common, tree[common].length)) common = tree[common].parent;
    if (common != prefix) {
      if (length - tree[common].length > longest_shared_rewrite && path_.use_count() > 1) {
        path_ = std::make_shared<Path>(*path_);
      }
      path_->nodes.resize(length);
      path_->labels.resize(length);
      for (; prefix != common; prefix = tree[prefix].parent) {
        path_->nodes[tree[prefix].length - 1] = prefix;
        path_->labels[tree[prefix].length - 1] = tree[prefix].label;
      }
    }
    return std::span(path_->labels).first(length);
  }

 private:
  /// From the root of the tree, which is left out, to some node.
  struct Path {
    std::vector<std::int64_t> nodes;
    std::vector<std::int64_t> labels;
  };

  bool holds(std::int64_t node, std::int64_t length) const {
    return length <= std::ssize(path_->nodes) && path_->nodes[length - 1] == node;
  }

  std::shared_ptr<Path> path_ = std::make_shared<Path>();
};

}  // namespace spool::detail
