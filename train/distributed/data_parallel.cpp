#include <spool/train/distributed/data_parallel.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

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
#include <spool/train/distributed/replicas.h>

namespace spool::distributed {

using namespace spool::detail;

namespace {

/// One parameter's part in a step.
struct Share {
  nn::NamedTensor parameter;
  /// Its place in the buckets, unless its gradient is expected to be row-sparse.
  std::optional<std::size_t> place = std::nullopt;
  /// This rank's gradient, if it is not in a bucket.
  Tensor dense = Tensor();
  RowSparse sparse = RowSparse();
};

/// What the ranks tell each other about a parameter after the pass: each field's largest value.
struct Report {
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
    index_of_.emplace(node_of(parameter.tensor), shares_.size());
    Share& share = shares_.emplace_back(Share{std::move(parameter)});
    if (!expects_sparse) share.place = buckets_.reserve(share.parameter.tensor);
    reports_.emplace_back();
  }

  void run_pass(const Tensor& loss) {
    BackwardPass pass({&loss, 1}, {ones_like(loss)}, /*retain_graph=*/false);
    for (std::size_t i = 0; i < shares_.size(); ++i) {
      if (!pass.reaches(shares_[i].parameter.tensor)) take(i, {});
    }
    pass.accumulate([&](const Node& leaf, GradientSum& gradient) {
      const auto entry = index_of_.find(&leaf);
      if (entry != index_of_.end()) take(entry->second, std::exchange(gradient, {}));
    });
    buckets_.finish();
  }

  /// Stores the averages, and gives the names of the parameters that were row-sparse anywhere.
  std::set<std::string> store() {
    const OpScope scope("average gradients");
    constexpr std::size_t fields = sizeof(Report) / sizeof(std::int64_t);
    group_.host().all_reduce(wrap(reports_.data(), DType::int64, {reports_.size(), fields}),
                             Reduce::max);
    std::set<std::string> sparse;
    for (std::size_t i = 0; i < shares_.size(); ++i) {
      const Report& report = reports_[i];
      if (report.is_dense == 0 && report.is_sparse == 0) continue;
      const auto& [name, tensor] = shares_[i].parameter;
      GradientSum average;
      if (report.is_sparse != 0) {
        sparse.insert(name);
        average.add(joined_rows(shares_[i], report.rows));
      }
      if (report.is_dense != 0) average.add(dense_sum(shares_[i]));
      tensor.zero_grad();
      static_cast<Leaf*>(node_of(tensor))->accumulate(average);
    }
    return sparse;
  }

 private:
  /// Takes a parameter's gradient from this pass, with what was stored before.
  void take(std::size_t index, GradientSum gradient) {
    Share& share = shares_[index];
    Report& report = reports_[index];
    const Tensor& parameter = share.parameter.tensor;
    if (parameter.has_sparse_grad()) {
      gradient.add(parameter.sparse_grad());
    } else if (parameter.has_grad()) {
      gradient.add(parameter.grad());
    }
    if (gradient.is_sparse()) {
      share.sparse = gradient.take_sparse();
      report = {.is_sparse = 1, .rows = share.sparse.rows.numel()};
    } else if (!gradient.empty()) {
      share.dense = gradient.take_dense();
      report = {.is_dense = 1};
    }
    if (share.place) buckets_.put(*share.place, std::exchange(share.dense, {}), scale_);
  }

  Tensor dense_sum(const Share& share) {
    const Tensor& parameter = share.parameter.tensor;
    if (share.place) return packed(buckets_.sum(*share.place), parameter.dtype());
    Buckets late(group_, bucket_bytes_);
    late.put(late.reserve(parameter), share.dense, scale_);
    late.finish();
    return packed(late.sum(0), parameter.dtype());
  }

  /// The rows of all ranks, in the order of the ranks. None has more than `most`.
  RowSparse joined_rows(const Share& share, std::int64_t most) {
    const Tensor& parameter = share.parameter.tensor;
    Shape shape = parameter.shape();
    shape[0] = most;
    const Tensor rows = allocate({most}, DType::int64, parameter.device());
    const Tensor values = allocate(shape, parameter);
    std::int64_t count = share.sparse.rows.defined() && scale_ > 0 ? share.sparse.rows.numel() : 0;
    if (count > 0) {
      copy(narrow_view(rows, 0, 0, count), share.sparse.rows);
      copy(narrow_view(values, 0, 0, count), share.sparse.values * scale_);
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
  std::vector<Share> shares_;
  std::vector<Report> reports_;
  std::unordered_map<const Node*, std::size_t> index_of_;
};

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
  spool::detail::check_not_negative(op, "the weight", weight);
}

}  // namespace

DataParallel::DataParallel(World& world, nn::Module& module, const DataParallelOptions& options)
    : world_(world), module_(module), options_(options) {
  if (options.bucket_bytes < 1) {
    fail("DataParallel: bucket_bytes is {}, but must be at least 1", options.bucket_bytes);
  }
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
  group.together(call, [&] {
    // Copies that part do so most often at the start, and a look at a GPU's makes the host wait.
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
