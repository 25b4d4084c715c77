// docs/checkpoints.md describes the format.
#include <spool/train/checkpoint.h>

#include <algorithm>
#include <filesystem>

#include <spool/autograd/grad_mode.h>
#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/io/safetensors_file.h>
#include <spool/train/random_part.h>
#include <spool/train/state_transfer.h>

namespace spool {
namespace {

using detail::fail;

constexpr const char* version_key = "spool.checkpoint";
constexpr const char* version = "1";
constexpr const char* random_name = "random";

std::string part_of(const std::string& name) { return name.substr(0, name.find('.')); }

/// A part's name for a tensor, from the file's.
std::string key_of(const std::string& name) {
  const std::size_t dot = name.find('.');
  return dot == std::string::npos ? "" : name.substr(dot + 1);
}

std::string name_in_file(const std::string& part, const std::string& key) {
  return key.empty() ? part : part + '.' + key;
}

/// A tensor that has a dtype and a shape, but next to no memory.
Tensor placeholder(const Shape& shape, DType dtype) {
  return detail::broadcast_view(detail::allocate({}, dtype, Device::cpu()), shape);
}

/// Placeholders for a part's state, under the names that they have in a file.
TensorMap outline_of(const std::string& part, const TensorMap& state) {
  TensorMap outline;
  for (const auto& [key, tensor] : state) {
    const std::string name = name_in_file(part, key);
    if (!tensor.defined()) fail("Checkpoint: '{}' is an unset tensor", name);
    outline.emplace(name, placeholder(tensor.shape(), tensor.dtype()));
  }
  return outline;
}

bool are_alike(const TensorMap& first, const TensorMap& second) {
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

/// Whether spool's own states have gained this name since the first checkpoints were written. They
/// load without it, also from inside a part of the user's that forwards to them.
bool is_optional(std::string_view name) {
  constexpr std::string_view endings[] = {".stages", ".source_size", ".rank"};
  return std::ranges::any_of(endings, [&](auto ending) { return name.ends_with(ending); });
}

/// A line for each tensor at fault, each after a newline.
std::string describe_misfits(TensorMap wanted, const TensorMap& saved) {
  std::erase_if(wanted, [&](const auto& named) {
    return is_optional(named.first) && !saved.contains(named.first);
  });
  return detail::describe_misfits(wanted, saved);
}

/// An open checkpoint, whose parts are read one at a time.
class SavedRun {
 public:
  SavedRun(const char* op, const std::string& path) : reader_(op, path) {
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
      outlines_[part_of(name)].emplace(name, placeholder(entry.shape, entry.type->dtype));
    }
  }

  /// By part.
  const std::map<std::string, TensorMap>& outlines() const { return outlines_; }
  TensorMap outline(const std::string& part) const {
    const auto found = outlines_.find(part);
    return found == outlines_.end() ? TensorMap() : found->second;
  }

  /// On the CPU, under the part's own names.
  TensorMap read(const std::string& part) const {
    TensorMap state;
    for (const auto& [name, model] : outline(part)) {
      state.emplace(key_of(name), reader_.read(reader_.entries().at(name), Device::cpu()));
    }
    return state;
  }

 private:
  detail::SafetensorsReader reader_;
  std::map<std::string, TensorMap> outlines_;
};

}  // namespace

void CheckpointPart::bind_tensors(const std::function<TensorMap()>& tensors) {
  state_ = tensors;
  load_ = [tensors](const TensorMap& state) { detail::write_state(tensors(), state, {}); };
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
    if (tensor.device().is_cpu() && detail::is_exclusive(tensor)) continue;
    tensor = detail::copy_of(tensor, tensor.dtype(), Device::cpu());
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
  const TensorMap random = detail::RandomPart::state();
  TensorMap all = outline_of(random_name, random);
  std::vector<TensorMap> outlines;
  for (const CheckpointPart& part : parts_) {
    const TensorMap& outline = outlines.emplace_back(outline_of(part.name_, part.state()));
    all.insert(outline.begin(), outline.end());
  }

  detail::SafetensorsWriter writer(op, path, all, metadata, detail::Access::random);
  const auto write = [&](const std::string& part, const TensorMap& state) {
    for (const auto& [key, tensor] : state) writer.write(name_in_file(part, key), tensor);
  };
  write(random_name, random);
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const std::string& name = parts_[i].name_;
    const TensorMap state = parts_[i].state();
    if (!are_alike(outline_of(name, state), outlines[i])) {
      fail("{}: the names or shapes in '{}' changed while it was being saved", op, name);
    }
    write(name, state);
  }
  writer.commit();
}

void Checkpoint::load(const std::string& path) const {
  const SavedRun saved("Checkpoint::load", path);
  const auto refuse = [&](const std::string& part, std::string_view reason) {
    fail("Checkpoint::load: {} does not fit{}, so nothing was loaded:{}", path,
         part.empty() ? "" : fmt::format(" '{}'", part), reason);
  };

  std::string misfits;
  bool can_try = true;
  std::map<const CheckpointPart*, bool> has_misfits;
  for (const CheckpointPart& part : parts_) {
    const std::string lines =
        describe_misfits(outline_of(part.name_, part.state()), saved.outline(part.name_));
    misfits += lines;
    has_misfits[&part] = !lines.empty();
    can_try &= lines.empty() || part.checks_own_state_;
  }
  for (const auto& [part, outline] : saved.outlines()) {
    if (part == random_name || names_.contains(part)) continue;
    misfits += describe_misfits({}, outline);
    can_try = false;
  }
  if (!can_try) refuse("", misfits);

  // A part may still refuse its values, or run out of memory, so each is backed up before it is
  // loaded. The last needs no backup: with the largest there, one copy of the run is the peak.
  std::vector<const CheckpointPart*> order;
  order.reserve(parts_.size());
  for (const CheckpointPart& part : parts_) order.push_back(&part);
  const auto largest = std::ranges::max_element(
      order, {}, [&](const CheckpointPart* part) { return bytes_in(saved.outline(part->name_)); });
  if (largest != order.end()) std::rotate(largest, largest + 1, order.end());

  std::vector<TensorMap> backups;
  const auto undo = [&] {
    for (; !backups.empty(); backups.pop_back()) order[backups.size() - 1]->load_(backups.back());
  };
  const CheckpointPart* current = nullptr;
  try {
    const detail::RandomPart random(saved.read(random_name));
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
  const SavedRun saved("load_checkpoint_part", path);
  if (!saved.outlines().contains(name)) {
    std::string names;
    for (const auto& [part, outline] : saved.outlines()) names += fmt::format(" '{}'", part);
    fail("load_checkpoint_part: {} has no part '{}', only{}", path, name, names);
  }
  return saved.read(name);
}

}  // namespace spool
