// docs/checkpoints.md describes the format.
#include <spool/train/checkpoint.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <vector>

#include <spool/autograd/grad_mode.h>
#include <spool/core/check.h>
#include <spool/core/random_state.h>
#include <spool/core/raw.h>
#include <spool/io/safetensors_file.h>
#include <spool/io/tensor_map.h>
#include <spool/ops/create/create.h>
#include <spool/train/ranks.h>
#include <spool/train/state_transfer.h>

namespace spool {
namespace {

using namespace detail;

constexpr const char* version_key = "spool.checkpoint";
constexpr const char* version = "1";
constexpr const char* random_name = "random";

std::string part_of(const std::string& name) { return name.substr(0, name.find('.')); }

/// The name in the file without its part's prefix.
std::string key_of(const std::string& name) {
  const std::size_t dot = name.find('.');
  return dot == std::string::npos ? "" : name.substr(dot + 1);
}

std::string name_in_file(const std::string& part, const std::string& key) {
  return key.empty() ? part : part + '.' + key;
}

/// Placeholders for a part's state, under the names that they have in a file.
TensorMap schema_of(const std::string& part, const TensorMap& state) {
  TensorMap schema;
  for (const auto& [key, tensor] : state) {
    const std::string name = name_in_file(part, key);
    if (!tensor.defined()) fail("Checkpoint: '{}' is an unset tensor", name);
    schema.emplace(name, placeholder(tensor.shape(), tensor.dtype()));
  }
  return schema;
}

bool is_same_schema(const TensorMap& first, const TensorMap& second) {
  return std::ranges::equal(first, second, [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.dtype() == b.second.dtype() &&
           a.second.shape() == b.second.shape();
  });
}

std::int64_t bytes_in(const TensorMap& tensors) {
  std::int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.numel() * size_of(tensor.dtype());
  return bytes;
}

/// Whether a saved state may lack this name, as older dataset states do. Matching by suffix also
/// covers a user's part that wraps a dataset.
bool is_optional(std::string_view name) {
  return name.ends_with(".stages") || name.ends_with(".source_size") || name.ends_with(".rank");
}

/// describe_misfits, leaving out the optional names that `saved` lacks.
std::string describe_part_misfits(TensorMap wanted, const TensorMap& saved) {
  std::erase_if(wanted, [&](const auto& named) {
    return is_optional(named.first) && !saved.contains(named.first);
  });
  return describe_misfits(wanted, saved);
}

/// This process's random state and, in a distributed job, the other ranks'.
TensorMap random_part() {
  const auto [seed, draws] = random_state();
  TensorMap state{{"seed", tensor({seed}, {})}, {"draws", tensor({draws}, {})}};
  const auto [rank, size] = membership();
  if (size == 1) return state;
  std::vector<std::uint64_t> rows;
  for (const RandomState& row : random_states_of_ranks()) {
    rows.insert(rows.end(), {row.seed, row.draws});
  }
  state["rank"] = tensor<std::int64_t>({rank}, {});
  state["ranks"] = tensor(rows, {rows.size() / 2, 2});
  return state;
}

std::uint64_t read_number(const TensorMap& state, const std::string& name) {
  const auto found = state.find(name);
  if (found == state.end() || found->second.rank() != 0 || !is_integer(found->second.dtype())) {
    fail("'random.{}' is missing, or is not one integer", name);
  }
  return found->second.item<std::uint64_t>();
}

class SavedRandomState {
 public:
  /// Throws an InvalidArgument unless random_part() could have returned `state`.
  explicit SavedRandomState(const TensorMap& state)
      : of_writer_{.seed = read_number(state, "seed"), .draws = read_number(state, "draws")} {
    if (!state.contains("ranks")) return;
    writer_ = static_cast<std::int64_t>(read_number(state, "rank"));
    const Tensor& table = state.at("ranks");
    if (table.dtype() != DType::uint64 || table.rank() != 2 || table.size(1) != 2) {
      fail("'random.ranks' is {} {}, not uint64 [ranks, 2]", table.dtype(), table.shape());
    }
    const auto rows = table.to_vector<std::uint64_t>();
    for (std::size_t i = 0; i < rows.size(); i += 2) of_ranks_.push_back({rows[i], rows[i + 1]});
  }

  /// Gives this rank its own state back.
  void restore() const {
    const int rank = membership().rank;
    RandomState own = of_writer_;
    if (is_other_rank(writer_)) {
      // A rank that the file does not list keeps the seed that the program has given it.
      own = rank < std::ssize(of_ranks_) ? of_ranks_[rank]
                                         : RandomState{random_state().seed, of_writer_.draws};
    }
    set_random_state(own);
    note_random_states(of_ranks_);
  }

 private:
  RandomState of_writer_;
  std::int64_t writer_ = 0;
  std::vector<RandomState> of_ranks_;
};

/// An open checkpoint, whose parts are read one at a time.
class CheckpointReader {
 public:
  CheckpointReader(const char* op, const std::string& path) : reader_(op, path) {
    const auto found = reader_.metadata().find(version_key);
    if (found == reader_.metadata().end()) {
      reader_.file().fail(
          "it is not a checkpoint, as its metadata has no '{}'; read plain tensors with "
          "load_safetensors",
          version_key);
    }
    if (found->second != version) {
      reader_.file().fail("it has format version '{}', but this spool reads only version {}",
                          found->second, version);
    }
    for (const auto& [name, entry] : reader_.entries()) {
      schemas_[part_of(name)].emplace(name, placeholder(entry.shape, entry.type->dtype));
    }
  }

  /// By part.
  const std::map<std::string, TensorMap>& schemas() const { return schemas_; }
  TensorMap schema(const std::string& part) const {
    const auto found = schemas_.find(part);
    return found == schemas_.end() ? TensorMap() : found->second;
  }

  /// On the CPU, under the part's own names.
  TensorMap read(const std::string& part) const {
    const TensorMap names = schema(part);
    std::vector<const SafetensorsEntry*> entries;
    for (const auto& [name, model] : names) entries.push_back(&reader_.entries().at(name));
    std::vector<Tensor> values = reader_.read_all(entries, Device::cpu());
    TensorMap state;
    auto value = values.begin();
    for (const auto& [name, model] : names) state.emplace(key_of(name), std::move(*value++));
    return state;
  }

 private:
  SafetensorsReader reader_;
  std::map<std::string, TensorMap> schemas_;
};

}  // namespace

void CheckpointPart::bind_tensors(const std::function<TensorMap()>& tensors) {
  state_ = tensors;
  load_ = [tensors](const TensorMap& state) { write_state(tensors(), state, {}); };
}

TensorMap CheckpointPart::state() const {
  const NoGrad unrecorded;
  return state_();
}

TensorMap CheckpointPart::backup() const {
  const NoGrad unrecorded;
  TensorMap copies = state();
  // A user's state() may give its live tensors, too.
  for (auto& [key, tensor] : copies) {
    if (tensor.device().is_cpu() && is_exclusive(tensor)) continue;
    tensor = copy_of(tensor, tensor.dtype(), Device::cpu());
  }
  return copies;
}

Checkpoint::Checkpoint(std::initializer_list<CheckpointPart> parts) {
  for (const CheckpointPart& part : parts) add(part);
}

void Checkpoint::add(CheckpointPart part) {
  const std::string& name = part.name_;
  if (name.empty() || name.find('.') != std::string::npos) {
    fail("Checkpoint: a part is named '{}', but a name cannot be empty or hold a '.'", name);
  }
  if (name == random_name || !names_.insert(name).second) {
    fail("Checkpoint: the name '{}' is already taken", name);
  }
  parts_.push_back(std::move(part));
}

void Checkpoint::save(const std::string& path, const SaveOptions& options) const {
  constexpr const char* op = "Checkpoint::save";
  Metadata metadata = options.metadata;
  if (!metadata.emplace(version_key, version).second) {
    fail("{}: the metadata key '{}' is reserved", op, version_key);
  }
  // The header comes first and lists every tensor, so each part is asked twice. That way no more
  // than one part's copies exist at a time.
  const TensorMap random = random_part();
  TensorMap all = schema_of(random_name, random);
  std::vector<TensorMap> schemas;
  for (const CheckpointPart& part : parts_) {
    const TensorMap& schema = schemas.emplace_back(schema_of(part.name_, part.state()));
    all.insert(schema.begin(), schema.end());
  }

  SafetensorsWriter writer(op, path, all, metadata, Access::random);
  const auto write = [&](const std::string& part, const TensorMap& state) {
    for (const auto& [key, tensor] : state) writer.write(name_in_file(part, key), tensor);
  };
  write(random_name, random);
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const std::string& name = parts_[i].name_;
    const TensorMap state = parts_[i].state();
    if (!is_same_schema(schema_of(name, state), schemas[i])) {
      fail("{}: the names or shapes in '{}' changed while it was being saved", op, name);
    }
    write(name, state);
  }
  writer.commit();
}

void Checkpoint::load(const std::string& path) const {
  const CheckpointReader saved("Checkpoint::load", path);
  const auto refuse = [&](const std::string& part, std::string_view reason) {
    fail("Checkpoint::load: {} does not fit{}, so nothing was loaded:{}", path,
         part.empty() ? "" : fmt::format(" '{}'", part), reason);
  };

  std::string misfits;
  bool may_load = true;
  std::map<const CheckpointPart*, bool> has_misfits;
  for (const CheckpointPart& part : parts_) {
    const std::string lines =
        describe_part_misfits(schema_of(part.name_, part.state()), saved.schema(part.name_));
    misfits += lines;
    has_misfits[&part] = !lines.empty();
    may_load &= lines.empty() || part.checks_own_state_;
  }
  for (const auto& [part, schema] : saved.schemas()) {
    if (part == random_name || names_.contains(part)) continue;
    misfits += describe_misfits({}, schema);
    may_load = false;
  }
  if (!may_load) refuse("", misfits);

  // A part may still refuse its values, or run out of memory, so each is backed up before it is
  // loaded. The last part needs no backup, so loading the largest last keeps the peak at one copy.
  std::vector<const CheckpointPart*> order;
  order.reserve(parts_.size());
  for (const CheckpointPart& part : parts_) order.push_back(&part);
  const auto largest = std::ranges::max_element(
      order, {}, [&](const CheckpointPart* part) { return bytes_in(saved.schema(part->name_)); });
  if (largest != order.end()) std::rotate(largest, largest + 1, order.end());

  std::vector<TensorMap> backups;
  const auto undo = [&] {
    for (; !backups.empty(); backups.pop_back()) order[backups.size() - 1]->load_(backups.back());
  };
  const CheckpointPart* current = nullptr;
  try {
    const SavedRandomState random(saved.read(random_name));
    backups.reserve(order.size());
    for (const CheckpointPart* part : order) {
      current = part;
      TensorMap backup = part == order.back() ? TensorMap() : part->backup();
      part->load_(saved.read(part->name_));
      backups.push_back(std::move(backup));
    }
    backups.clear();
    random.restore();
  } catch (const InvalidArgument& refusal) {
    undo();
    if (has_misfits[current]) refuse("", misfits);
    refuse(current == nullptr ? "" : current->name_, fmt::format(" {}", refusal.what()));
  } catch (...) {
    undo();
    throw;
  }
}

bool Checkpoint::resume(const std::string& path) const {
  if (path.empty()) fail<FileError>("Checkpoint::resume: the path is empty");
  // Any other failure, such as a lack of permission, must not start a run afresh.
  std::error_code error;
  if (std::filesystem::status(path, error).type() == std::filesystem::file_type::not_found) {
    return false;
  }
  load(path);
  return true;
}

TensorMap load_checkpoint_part(const std::string& path, const std::string& name) {
  const CheckpointReader saved("load_checkpoint_part", path);
  if (!saved.schemas().contains(name)) {
    std::string names;
    for (const auto& [part, schema] : saved.schemas()) names += fmt::format(" '{}'", part);
    fail("load_checkpoint_part: {} has no part '{}', only{}", path, name, names);
  }
  return saved.read(name);
}

}  // namespace spool
