#include <spool/debug/graphviz.h>

#include <unordered_map>

#include <spool/autograd/node.h>
#include <spool/core/check.h>

namespace spool {

using namespace detail;

namespace {

/// For use between double quotes. Graphviz reads both backslashes and HTML's entities there.
std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      result += {'\\', c};
    } else if (c == '&') {
      result += "&amp;";
    } else if (c == '\n') {
      result += "\\n";
    } else {
      result += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return result;
}

class Drawing {
 public:
  explicit Drawing(const std::vector<nn::NamedTensor>& names) {
    for (const auto& [name, tensor] : names) {
      if (!tensor.requires_grad()) continue;
      names_.try_emplace(&node_of(tensor)->outputs[body_of(tensor).output], escaped(name));
    }
  }

  void add_output(const Tensor& output, std::size_t index) {
    line("output{} [shape=plaintext, label=\"output {}\"]", index, index);
    add_arrow(*node_of(output), body_of(output).output, fmt::format("output{}", index));
  }

  std::string finish() && {
    // The list grows as inputs are met, so a tape of any length needs no recursion.
    for (std::size_t id = 0; id < nodes_.size(); ++id) add_node(*nodes_[id], id);
    return "digraph tape {\n  node [shape=box];\n  edge [fontsize=10];\n" + text_ + "}\n";
  }

 private:
  template <class... Args>
  void line(fmt::format_string<const Args&...> format, const Args&... args) {
    text_ += "  " + fmt::format(format, args...) + ";\n";
  }

  void add_node(const Node& node, std::size_t id) {
    if (node.is_leaf()) {
      const auto name = names_.find(&node.outputs[0]);
      return line("n{} [shape=ellipse, label=\"{}\"]", id,
                  name != names_.end() ? name->second : "leaf");
    }
    line("n{} [label=\"{}\"]", id, escaped(node.name));
    for (const Edge& input : node.inputs) {
      if (input.node() != nullptr) add_arrow(*input.node(), input.output, fmt::format("n{}", id));
    }
  }

  void add_arrow(const Node& from, std::int64_t output, const std::string& to) {
    const auto [entry, is_new] = ids_.try_emplace(&from, nodes_.size());
    if (is_new) nodes_.push_back(&from);
    const TensorType& type = from.outputs[output];
    std::string label = fmt::format("{} {}", type.dtype, type.shape);
    if (type.device.is_cuda()) label += fmt::format(" on {}", type.device);
    if (const auto name = names_.find(&type); name != names_.end() && !from.is_leaf()) {
      label = name->second + "\\n" + label;
    }
    line("n{} -> {} [label=\"{}\"]", entry->second, to, label);
  }

  std::unordered_map<const TensorType*, std::string> names_;
  std::unordered_map<const Node*, std::size_t> ids_;
  std::vector<const Node*> nodes_;
  std::string text_;
};

}  // namespace

std::string to_graphviz(TensorList outputs, const std::vector<nn::NamedTensor>& names) {
  Drawing drawing(names);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].defined()) fail("to_graphviz: output {} is an unset tensor", i);
    if (!outputs[i].requires_grad()) {
      fail(
          "to_graphviz: output {} has no graph; no tensor that it depends on requires a gradient, "
          "or it was computed under NoGrad",
          i);
    }
    drawing.add_output(outputs[i], i);
  }
  return std::move(drawing).finish();
}

std::string to_graphviz(const Tensor& output, const std::vector<nn::NamedTensor>& names) {
  return to_graphviz(TensorList(&output, 1), names);
}

}  // namespace spool
