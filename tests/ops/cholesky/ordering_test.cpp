#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <spool/core/threads.h>
#include <spool/ops/cholesky/plan.h>
#include <spool/ops/cholesky/sparse_cholesky.h>
#include <spool/ops/concat/concat.h>

#include "matrices.h"

namespace spool::test {
namespace {

using Integers = std::vector<std::int64_t>;

constexpr Ordering orderings[] = {Ordering::automatic, Ordering::amd, Ordering::metis};

Integers integers(const Tensor& x) { return x.to_vector<std::int64_t>(); }

/// The lower triangle with its diagonal. It is built on the host, which is quick for large graphs.
CsrPattern pattern_of(Edges edges) {
  for (std::int64_t i = 0; i < edges.size; ++i) edges.join(i, i);
  const std::int64_t count = std::ssize(edges.ends) / 2;
  const Shape shape = {edges.size, edges.size};
  return to(csr_from_coo(tensor(edges.ends, {count, 2}), ones({count}), shape), device()).pattern();
}

Edges band(std::int64_t size, std::int64_t width) {
  Edges edges{size};
  for (std::int64_t i = 0; i < size; ++i) {
    for (std::int64_t j = std::max<std::int64_t>(0, i - width); j < i; ++j) edges.join(i, j);
  }
  return edges;
}

/// A cubic grid. With `diagonals`, a vertex is joined to all the 26 around it.
Edges solid(std::int64_t side, bool diagonals = false) {
  Edges edges{side * side * side};
  for (std::int64_t i = 0; i < edges.size; ++i) {
    for (std::int64_t way = 0; way < 13; ++way) {
      std::int64_t j = 0;
      std::int64_t steps = 0;
      bool is_inside = true;
      for (const auto& [stride, step] :
           {std::pair(side * side, way / 9 - 1), {side, way / 3 % 3 - 1}, {1, way % 3 - 1}}) {
        const std::int64_t at = i / stride % side + step;
        is_inside = is_inside && at >= 0 && at < side;
        j += at * stride;
        steps += step * step;
      }
      if (is_inside && (diagonals || steps == 1)) edges.join(i, j);
    }
  }
  return edges;
}

/// Each vertex becomes `block` indistinguishable ones.
Edges in_blocks(const Edges& nodes, std::int64_t block) {
  Edges edges{nodes.size * block};
  for (std::int64_t a = 0; a < block; ++a) {
    for (std::int64_t b = 0; b < block; ++b) {
      for (std::size_t e = 0; e < nodes.ends.size(); e += 2) {
        edges.join(nodes.ends[e] * block + a, nodes.ends[e + 1] * block + b);
      }
      for (std::int64_t i = 0; b < a && i < nodes.size; ++i) {
        edges.join(i * block + a, i * block + b);
      }
    }
  }
  return edges;
}

/// Each vertex joins `links` earlier ones. A higher `skew` favours the first, which become hubs.
Edges grown(std::int64_t size, int links, double skew) {
  std::mt19937 bits(1);  // NOLINT(bugprone-random-generator-seed)
  Edges edges{size};
  for (std::int64_t i = 1; i < size; ++i) {
    for (int link = 0; link < links; ++link) edges.join(i, i * std::pow(bits() * 0x1p-32, skew));
  }
  return edges;
}

Edges side_by_side(const std::vector<Edges>& parts) {
  Edges edges;
  for (const Edges& part : parts) {
    for (const std::int64_t end : part.ends) edges.ends.push_back(edges.size + end);
    edges.size += part.size;
  }
  return edges;
}

/// With some more vertices that are joined to all.
Edges bordered(Edges edges, std::int64_t border) {
  for (; border > 0; --border, ++edges.size) {
    for (std::int64_t j = 0; j < edges.size; ++j) edges.join(edges.size, j);
  }
  return edges;
}

Edges renumbered(Edges edges) {
  Integers label(edges.size);
  std::iota(label.begin(), label.end(), 0);
  std::shuffle(label.begin(), label.end(),
               std::mt19937(2));  // NOLINT(bugprone-random-generator-seed)
  Edges result{edges.size};
  for (std::size_t e = 0; e < edges.ends.size(); e += 2) {
    result.join(label[edges.ends[e]], label[edges.ends[e + 1]]);
  }
  return result;
}

std::vector<std::pair<std::string, Edges>> awkward_graphs() {
  return {{"no rows", {0}},
          {"one row", {1}},
          {"no edges", {300}},
          {"one edge", side_by_side({{200}, band(2, 1), {200}})},
          {"clique", band(130, 130)},
          {"nearly a clique", scattered(150, 90, 1)},
          {"random", scattered(400, 2, 2)},
          {"cliques with a border", blocks_with_border(80, 5)},
          {"two independent sets", edges_where(200, [](auto i, auto j) { return i % 2 != j % 2; })},
          {"path", band(3000, 1)},
          {"star", arrow(3000, 1700)},
          {"stars too small to be dense", side_by_side(std::vector(30, arrow(100, 0)))},
          {"tree", grown(3000, 1, 1)},
          {"power law", grown(1000, 2, 3)},
          {"one heavy vertex", side_by_side({bordered(grid(12, 12), 100), band(100, 100)})},
          {"components", renumbered(side_by_side({grid(20, 20), {90}, band(200, 2), solid(6)}))},
          {"dense border", bordered(grid(25, 25), 3)},
          {"blocks", renumbered(in_blocks(solid(5), 3))}};
}

/// Eliminates the vertices one by one, and compares the columns with what the plan says of them.
void check_structure(const Edges& edges, const CholeskyPlan& plan) {
  const Integers permutation = integers(plan.permutation());
  Integers position(edges.size, -1);
  for (std::int64_t i = 0; i < edges.size; ++i) position.at(permutation.at(i)) = i;
  REQUIRE(std::ranges::count(position, -1) == 0);

  std::vector<std::set<std::int64_t>> below(edges.size);
  for (std::size_t e = 0; e < edges.ends.size(); e += 2) {
    const auto [first, last] = std::minmax(position[edges.ends[e]], position[edges.ends[e + 1]]);
    below[first].insert(last);
  }
  Integers parents;
  Integers counts;
  for (std::set<std::int64_t>& rows : below) {
    counts.push_back(std::ssize(rows) + 1);
    parents.push_back(rows.empty() ? -1 : rows.extract(rows.begin()).value());
    if (parents.back() >= 0) below[parents.back()].merge(rows);
  }
  CHECK(integers(plan.elimination_tree()) == parents);
  CHECK(integers(plan.column_counts()) == counts);
}

/// In columns.
std::int64_t height_of(const CholeskyPlan& plan) {
  const Integers parent = integers(plan.elimination_tree());
  Integers depth(parent.size());
  for (auto j = std::ssize(parent) - 1; j >= 0; --j) {
    depth[j] = parent[j] < 0 ? 1 : depth[parent[j]] + 1;
  }
  return std::ranges::max(depth);
}

double flops_by(Ordering ordering, const Edges& edges) {
  return analyze_cholesky(pattern_of(edges), {.ordering = ordering}).flops();
}

TEST_CASE("every ordering analyses awkward graphs rightly", "[ordering]") {
  for (const auto& [name, edges] : awkward_graphs()) {
    const CsrPattern pattern = pattern_of(edges);
    for (const Ordering ordering : orderings) {
      CAPTURE(name, ordering);
      const CholeskyPlan plan = analyze_cholesky(pattern, {.ordering = ordering});
      check_structure(edges, plan);
      CHECK(integers(cholesky_ordering(pattern, ordering)) == integers(plan.permutation()));
      if (is_emulated() || edges.ends.empty()) continue;
      const CsrMatrix a = dominant(edges);
      const Tensor x = normal({edges.size});
      const CholeskyPlan of_both_triangles = analyze_cholesky(a.pattern(), {.ordering = ordering});
      CHECK_THAT(solve(cholesky(a, of_both_triangles), matmul(a, x)), close_to(x, 1e-10));
    }
  }
}

TEST_CASE("a permutation does not depend on the thread count", "[ordering]") {
  const Edges edges = GENERATE(solid(22), grid(130, 130), grown(8000, 2, 3), band(30'000, 2),
                               side_by_side(std::vector(6, grid(60, 60))));
  const CsrPattern pattern = pattern_of(edges);
  for (const Ordering ordering : {Ordering::automatic, Ordering::metis}) {
    const auto with_threads = [&](int threads) {
      Integers permutation;
      std::jthread([&] {
        set_thread_count(threads);
        permutation = integers(cholesky_ordering(pattern, ordering));
      }).join();
      return permutation;
    };
    const Integers alone = with_threads(1);
    for (const int threads : {2, 7}) CHECK(with_threads(threads) == alone);
  }
}

TEST_CASE("a member is ordered as it would be alone", "[ordering]") {
  const std::vector<Edges> graphs = {grid(15, 15), arrow(225, 3), band(225, 4), grown(225, 2, 1)};
  std::vector<CsrMatrix> members;
  members.reserve(graphs.size());
  for (const Edges& edges : graphs) members.push_back(dominant(edges));
  const CsrPattern batch = stack(members).pattern();
  for (const Ordering ordering : orderings) {
    Tensors trees;
    Tensors permutations;
    for (const CsrMatrix& member : members) {
      const CholeskyPlan plan = analyze_cholesky(member.pattern(), {.ordering = ordering});
      trees.push_back(plan.elimination_tree());
      permutations.push_back(plan.permutation());
    }
    const CholeskyPlan plan = analyze_cholesky(batch, {.ordering = ordering});
    CHECK_THAT(plan.permutation(), equals(stack(permutations)));
    CHECK_THAT(plan.elimination_tree(), equals(stack(trees)));
  }
}

TEST_CASE("nested dissection needs less arithmetic than minimum degree on meshes", "[ordering]") {
  const auto ratio = [](const Edges& edges) {
    return flops_by(Ordering::metis, edges) / flops_by(Ordering::amd, edges);
  };
  CHECK(ratio(grid(200, 200)) < 0.7);
  CHECK(ratio(solid(24)) < 0.45);
  CHECK(ratio(renumbered(solid(24))) < 0.45);
  CHECK(ratio(solid(18, /*diagonals=*/true)) < 0.5);
  CHECK(ratio(bordered(solid(24), 4)) < 0.45);
  CHECK(ratio(side_by_side({solid(24), {500}, solid(20)})) < 0.45);
  CHECK(ratio(in_blocks(solid(16), 3)) < 0.6);
}

TEST_CASE("nested dissection stays near minimum degree where that is best", "[ordering]") {
  for (const Edges& edges : {arrow(50'000, 9), grown(50'000, 1, 1), grown(5000, 2, 3),
                             side_by_side(std::vector(300, grid(9, 9)))}) {
    CAPTURE(edges.size, edges.ends.size());
    CHECK(flops_by(Ordering::metis, edges) < 1.6 * flops_by(Ordering::amd, edges));
  }
}

TEST_CASE("the automatic ordering dissects a large mesh, and not a power-law graph", "[ordering]") {
  CHECK(flops_by(Ordering::automatic, solid(24)) == flops_by(Ordering::metis, solid(24)));
  // Minimum degree leaves nine tenths of a hypercube's work in one block, and yet is far from best.
  Edges hypercube{4096};
  for (std::int64_t i = 0; i < hypercube.size; ++i) {
    for (std::int64_t bit = 1; bit <= i; bit *= 2) {
      if ((i & bit) != 0) hypercube.join(i, i - bit);
    }
  }
  CHECK(flops_by(Ordering::automatic, hypercube) < 0.7 * flops_by(Ordering::amd, hypercube));
  const Edges hubs = grown(8000, 2, 3);
  CHECK(flops_by(Ordering::automatic, hubs) == flops_by(Ordering::amd, hubs));
}

TEST_CASE("the automatic ordering shortens a long band's tree", "[ordering]") {
  const auto [size, width] = GENERATE(std::pair(1'000'000, 1), std::pair(30'000, 5));
  const CsrPattern pattern = pattern_of(band(size, width));
  const CholeskyPlan plan = analyze_cholesky(pattern);
  if (device().is_cpu()) {
    // It is eliminated from both ends.
    CHECK(plan.nnz() == pattern.nnz());
    CHECK(height_of(plan) <= size / 2 + 2 * width);
  } else {
    CHECK(plan.nnz() < 2 * pattern.nnz());
    CHECK(height_of(plan) <= 64 + width * std::log2(size));
  }
}

TEST_CASE("the CPU eliminates any chain from both ends with no more fill", "[ordering]") {
  constexpr std::int64_t size = 24'000;
  Edges ragged{size};
  Edges branched{size};
  for (std::int64_t i = 1; i < size; ++i) {
    ragged.join(i, i - 1);
    if (i % 7 == 6) ragged.join(i, i - 2 - i % 5);
    branched.join(i - 1, i % 40 == 1 ? std::min(i + 3, size - 1) : i);
  }
  for (const Edges& edges : {ragged, branched, bordered(band(size, 2), 3), grid(size / 3, 3),
                             side_by_side({band(50, 2), band(size, 1), {40}})}) {
    CAPTURE(edges.size, edges.ends.size());
    const CsrPattern pattern = to(pattern_of(edges), Device::cpu());
    const CholeskyPlan plan = analyze_cholesky(pattern);
    check_structure(edges, plan);
    CHECK(plan.nnz() <= analyze_cholesky(pattern, {.ordering = Ordering::natural}).nnz());
    CHECK(height_of(plan) < 0.6 * size);
  }
}

TEST_CASE("the automatic ordering gives a large grid a short tree", "[ordering]") {
  CHECK(height_of(analyze_cholesky(pattern_of(grid(500, 500)))) < 1500);
}

}  // namespace
}  // namespace spool::test
