#include <spool/ops/ctc/detail/prefix_buffer.h>

#include <algorithm>
#include <random>

#include <spool/ops/ctc/decode.h>
#include <spool/ops/elementwise/arithmetic.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using detail::Prefix;
using detail::PrefixBuffer;
using std::int64_t;

/// Lines of descent from a common stem. Each grows by one label in each round.
class Lineages {
 public:
  explicit Lineages(int count) : tips_(count) {}

  void grow(int line, int64_t label) {
    Tip& tip = tips_[line];
    tree_.push_back({tip.node, label, tree_[tip.node].length + 1, -1});
    tip.node = std::ssize(tree_) - 1;
    tip.labels.push_back(label);
  }
  void replace(int line, int parent) { tips_[line] = tips_[parent]; }
  std::span<const int64_t> read(int line) {
    return tips_[line].buffer.labels_of(tips_[line].node, tree_);
  }
  const std::vector<int64_t>& expected(int line) const { return tips_[line].labels; }

 private:
  struct Tip {
    int64_t node = 0;
    PrefixBuffer buffer;
    std::vector<int64_t> labels;
  };
  std::vector<Prefix> tree_ = {{-1, -1, 0, -1}};
  std::vector<Tip> tips_;
};

TEST_CASE("prefixes that share a buffer each read their own labels", "[ctc]") {
  std::mt19937 bits(1);
  Lineages lines(4);
  int wrong = 0;
  for (int step = 0; step < 3000; ++step) {
    const auto line = static_cast<int>(bits() % 4);
    if (bits() % 100 == 0) lines.replace(line, static_cast<int>(bits() % 4));
    if (bits() % 2 == 0) lines.grow(line, bits() % 5);
    wrong += std::ranges::equal(lines.read(line), lines.expected(line)) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("siblings share a buffer, until they have drifted far apart", "[ctc]") {
  Lineages lines(2);
  for (int i = 0; i < 1000; ++i) lines.grow(0, 1);
  const int64_t* const stem = lines.read(0).data();
  lines.replace(1, 0);
  CHECK(lines.read(1).data() == stem);
  const auto grow_both = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      for (const int line : {0, 1}) {
        lines.grow(line, line);
        lines.read(line);
      }
    }
    return lines.read(0).data() == lines.read(1).data();
  };
  CHECK(grow_both(3));
  CHECK_FALSE(grow_both(100));
}

TEST_CASE("label_score sees the whole prefix throughout a long search", "[ctc]") {
  const auto score = [](std::span<const int64_t> prefix, int64_t label) {
    int64_t digest = label;
    for (const int64_t earlier : prefix) digest = (digest * 31 + earlier) % 1009;
    return static_cast<double>(digest) / 1009;
  };
  const CtcHypotheses found =
      ctc_beam_search(normal({300, 1, 4}) * 3, tensor<int>({300}),
                      {.beam_width = 8, .top_paths = 8, .label_score = score});
  const auto labels = found.labels.to_vector<int64_t>();
  std::vector<double> bonuses;
  for (const int64_t length : found.lengths.to_vector<int64_t>()) {
    const auto own = std::span(labels).subspan(bonuses.size() * found.labels.size(2));
    double& bonus = bonuses.emplace_back(0);
    for (int64_t i = 0; i < length; ++i) bonus += score(own.first(i), own[i]);
  }
  CHECK_THAT(found.scores - found.log_probs, close_to(values(bonuses, {1, 8}), 1e-10));
}

}  // namespace
}  // namespace spool::test
