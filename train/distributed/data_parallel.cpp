#include <spool/train/distributed/data_parallel.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <unordered_map>
#include <vector>

#include <spool/autograd/grad_mode.h>
#include <spool/autograd/leaf.h>
#include <spool/autograd/pass.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/core/wrap.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/train/distributed/buckets.h>
#include <spool/train/distributed/group.h>

namespace spool::distributed {

using namespace spool::detail;

namespace {

/// One parameter, and where its gradient is held during a step.
struct Entry {
  nn::NamedTensor parameter;
  /// Its place in the buckets, unless its gradient is expected to be row-sparse.
  std::optional<std::size_t> place = std::nullopt;
  /// This rank's gradient, if it is not in a bucket.
  Tensor dense = Tensor();
  RowSparse sparse = RowSparse();
};

/// The kind of gradient that a parameter has. Each field is all-reduced to its maximum.
struct GradientKind {
  std::int64_t is_dense = 0;
  std::int64_t is_sparse = 0;
  std::int64_t rows = 0;
};

/// One backward pass, and the exchange of its gradients.
class Step {
 public:
  Step(Group& group, std::int64_t bucket_bytes, double scale)
      : group_(group), bucket_bytes_(bucket_bytes), scale_(scale), buckets_(group, bucket_bytes) {}

  void add(nn::NamedTensor parameter, bool expects_sparse) {
    index_of_.emplace(node_of(parameter.tensor), entries_.size());
    Entry& entry = entries_.emplace_back(Entry{std::move(parameter)});
    if (!expects_sparse) entry.place = buckets_.reserve(entry.parameter.tensor);
    kinds_.emplace_back();
  }

  void run_pass(const Tensor& loss) {
    BackwardPass pass({&loss, 1}, {ones_like(loss)}, /*retain_graph=*/false);
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (!pass.reaches(entries_[i].parameter.tensor)) take(i, {});
    }
    pass.accumulate([&](const Node& leaf, GradientSum& gradient) {
      const auto found = index_of_.find(&leaf);
      if (found != index_of_.end()) take(found->second, std::exchange(gradient, {}));
    });
    buckets_.finish();
  }

  /// Stores the averages, and gives the names of the parameters that were row-sparse anywhere.
  std::set<std::string> store() {
    const OpScope scope("average gradients");
    constexpr std::size_t fields = sizeof(GradientKind) / sizeof(std::int64_t);
    group_.host().all_reduce(wrap(kinds_.data(), DType::int64, {kinds_.size(), fields}),
                             Reduce::max);
    std::set<std::string> sparse;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const GradientKind& kind = kinds_[i];
      if (kind.is_dense == 0 && kind.is_sparse == 0) continue;
      const auto& [name, tensor] = entries_[i].parameter;
      GradientSum average;
      if (kind.is_sparse != 0) {
        sparse.insert(name);
        average.add(all_gather_rows(entries_[i], kind.rows));
      }
      if (kind.is_dense != 0) average.add(dense_sum(entries_[i]));
      tensor.zero_grad();
      static_cast<Leaf*>(node_of(tensor))->accumulate(average);
    }
    return sparse;
  }

 private:
  /// Takes a parameter's gradient from this pass, with what was stored before.
  void take(std::size_t index, GradientSum gradient) {
    Entry& entry = entries_[index];
    GradientKind& kind = kinds_[index];
    const Tensor& parameter = entry.parameter.tensor;
    if (parameter.has_sparse_grad()) {
      gradient.add(parameter.sparse_grad());
    } else if (parameter.has_grad()) {
      gradient.add(parameter.grad());
    }
    if (gradient.is_sparse()) {
      entry.sparse = gradient.take_sparse();
      kind = {.is_sparse = 1, .rows = entry.sparse.rows.numel()};
    } else if (!gradient.empty()) {
      entry.dense = gradient.take_dense();
      kind = {.is_dense = 1};
    }
    if (entry.place) buckets_.put(*entry.place, std::exchange(entry.dense, {}), scale_);
  }

  Tensor dense_sum(const Entry& entry) {
    const Tensor& parameter = entry.parameter.tensor;
    if (entry.place) return packed(buckets_.sum(*entry.place), parameter.dtype());
    Buckets late(group_, bucket_bytes_);
    late.put(late.reserve(parameter), entry.dense, scale_);
    late.finish();
    return packed(late.sum(0), parameter.dtype());
  }

  /// The rows of all ranks, in the order of the ranks. None has more than `most`.
  RowSparse all_gather_rows(const Entry& entry, std::int64_t most) {
    const Tensor& parameter = entry.parameter.tensor;
    Shape shape = parameter.shape();
    shape[0] = most;
    const Tensor rows = allocate({most}, DType::int64, parameter.device());
    const Tensor values = allocate(shape, parameter);
    std::int64_t count = entry.sparse.rows.defined() && scale_ > 0 ? entry.sparse.rows.numel() : 0;
    if (count > 0) {
      copy(narrow_view(rows, 0, 0, count), entry.sparse.rows);
      copy(narrow_view(values, 0, 0, count), entry.sparse.values * scale_);
    }
    const auto counts = group_.all_gather(wrap(&count, {})).to_vector<std::int64_t>();
    const Tensor all_rows = view(group_.all_gather(rows), {group_.size * most});
    shape[0] *= group_.size;
    const Tensor all_values = view(group_.all_gather(values), shape);
    std::vector<RowSparse> parts;
    parts.reserve(group_.size);
    for (int rank = 0; rank < group_.size; ++rank) {
      parts.push_back({narrow_view(all_rows, 0, rank * most, counts[rank]),
                       narrow_view(all_values, 0, rank * most, counts[rank]), parameter.shape()});
    }
    return join(parts);
  }

  Group& group_;
  std::int64_t bucket_bytes_;
  double scale_;
  Buckets buckets_;
  std::vector<Entry> entries_;
  std::vector<GradientKind> kinds_;
  std::unordered_map<const Node*, std::size_t> index_of_;
};

constexpr std::int64_t sample_size = 16;
/// Two units in the last place of a bfloat16. Different CPUs may round an update differently.
constexpr double drift_tolerance = 1.0 / 64;

/// Evenly spaced elements, padded with zeros.
std::vector<double> sample_of(const Tensor& parameter) {
  const Tensor reals = as_reals(packed(parameter));
  const std::int64_t count = std::min(reals.numel(), sample_size);
  std::vector<double> sample;
  if (count > 0) sample = view(reals, {count}, {reals.numel() / count}).to_vector<double>();
  sample.resize(sample_size);
  return sample;
}

/// For use inside Group::collective. Throws on every rank if a sample of a parameter's elements
/// differs between the ranks by more than rounding could explain.
void check_replicas(Group& group, std::span<const nn::NamedTensor> parameters) {
  if (group.size == 1 || parameters.empty()) return;
  std::vector<double> highest;
  for (const nn::NamedTensor& parameter : parameters) {
    for (const double value : sample_of(parameter.tensor)) {
      highest.push_back(std::isfinite(value) ? value : 0);
    }
  }
  std::vector<double> lowest = highest;
  group.host().all_reduce(wrap(highest.data(), {highest.size()}), Reduce::max);
  group.host().all_reduce(wrap(lowest.data(), {lowest.size()}), Reduce::min);

  for (std::size_t i = 0; i < parameters.size(); ++i) {
    double spread = 0;
    double magnitude = 0;
    for (std::size_t at = i * sample_size; at < (i + 1) * sample_size; ++at) {
      spread = std::max(spread, highest[at] - lowest[at]);
      magnitude = std::max({magnitude, highest[at], -lowest[at]});
    }
    if (spread <= drift_tolerance * magnitude) continue;
    fail<Error>(
        "DataParallel::backward: the ranks' copies of '{}' differ, by {:g}; every rank must load "
        "the same checkpoint and take the same steps, or call world.broadcast(module) afterwards",
        parameters[i].name, spread);
  }
}

void check_loss(const Tensor& loss, double weight) {
  constexpr const char* op = "DataParallel::backward";
  check_defined(op, "the loss", loss);
  if (!loss.requires_grad()) {
    fail<Error>(
        "{}: the loss has no graph; no tensor that it depends on requires a gradient, or it was "
        "computed under NoGrad",
        op);
  }
  if (loss.numel() != 1 || is_complex(loss.dtype())) {
    fail("{}: the loss is {} {}, not one real number", op, loss.dtype(), loss.shape());
  }
  check_not_negative(op, "the weight", weight);
}

}  // namespace

DataParallel::DataParallel(World& world, nn::Module& module, const DataParallelOptions& options)
    : world_(world), module_(module), options_(options) {
  check_at_least("DataParallel", "bucket_bytes", options.bucket_bytes, 1);
  world.broadcast(module);
}

void DataParallel::backward(const Tensor& loss, const AverageOptions& options) {
  check_loss(loss, options.weight);
  std::vector<nn::NamedTensor> parameters = module_.named_parameters();
  std::erase_if(parameters, [](const nn::NamedTensor& p) { return !p.tensor.requires_grad(); });
  // Modules tend to list their parameters in the order of use, and gradients come in the reverse.
  std::reverse(parameters.begin(), parameters.end());
  std::string call =
      fmt::format("DataParallel::backward ({}-byte buckets)\n", options_.bucket_bytes);
  for (const auto& [name, x] : parameters) {
    call += fmt::format("'{}', {}\n", name, describe_for_ranks(x));
  }

  const NoGrad unrecorded;
  Group& group = world_.group_;
  group.collective(call, [&] {
    // Replicas most often diverge in the first steps, and sampling a GPU's makes the host wait.
    ++steps_;
    if (std::has_single_bit(steps_) || steps_ % 1024 == 0) check_replicas(group, parameters);
    double total = options.weight;
    group.host().all_reduce(wrap(&total, {}), Reduce::sum);
    if (total == 0) fail("DataParallel::backward: the weight is 0 on every rank");
    Step step(group, options_.bucket_bytes, options.weight / total);
    for (nn::NamedTensor& parameter : parameters) {
      const bool expects_sparse = sparse_.contains(parameter.name);
      step.add(std::move(parameter), expects_sparse);
    }
    step.run_pass(loss);
    sparse_ = step.store();
  });
}

}  // namespace spool::distributed
