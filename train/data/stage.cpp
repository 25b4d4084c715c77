#include <spool/train/data/stage.h>

#include <limits>
#include <unordered_set>

#include <spool/core/philox.h>

namespace spool::data::detail {
namespace {

/// Unwinds a worker thread after its reader is dropped. It never reaches the user.
struct Stopped : std::exception {};

using spool::detail::philox;

void collect(const Stage& stage, std::unordered_set<const Stage*>& seen,
             std::vector<const Stage*>& stages) {
  if (!seen.insert(&stage).second) return;
  for (const Plan& input : stage.inputs) collect(*input, seen, stages);
  stages.push_back(&stage);
}

}  // namespace

void Item::load() {
  if (box_ == nullptr) box_ = table_->row(row_);
}

void Item::unload() {
  if (table_ != nullptr) box_.reset();
}

Box& Item::open() {
  load();
  // The wait is left until now, so that no stream is held up by the copy of a later element.
  if (const auto pending_copy = std::exchange(box_->pending_copy, nullptr)) {
    const Stream stream = Stream::current(pending_copy->device);
    stream.wait(pending_copy->done);
    for (const Tensor& tensor : pending_copy->tensors) record_stream(tensor, stream);
  }
  return *box_;
}

Item Item::batch_of_rows(std::span<const Item> items) {
  const Table* table = items[0].table_;
  std::vector<std::int64_t> rows;
  rows.reserve(items.size());
  for (const Item& item : items) {
    if (item.table_ == nullptr || item.table_ != table) return {};
    rows.push_back(item.row_);
  }
  return Item(table->batch(rows));
}

Epoch Epoch::repeated(std::uint64_t round) const {
  return {keys, philox(repetition, round, 0).wide(0), stop};
}

Epoch Epoch::from(std::int64_t index, std::int64_t stride) const {
  constexpr std::int64_t past_any_end = std::numeric_limits<std::int64_t>::max() / 2;
  return {keys, repetition, stop, index > past_any_end / stride ? past_any_end : index * stride};
}

std::uint64_t Epoch::key(const Stage& stage) const {
  const auto [seed, number] = keys.at(&stage);
  return philox(seed, number, repetition).wide(0);
}

std::uint64_t resolve_seed(Seed seed) {
  if (seed) return *seed;
  return randint(0, std::numeric_limits<std::int64_t>::max(), {}).item<std::int64_t>();
}

RandomState element_state(std::uint64_t key, std::int64_t index) {
  return {.seed = philox(key, index, 0).wide(0)};
}

Item Cursor::next() {
  if (failure_) std::rethrow_exception(failure_);
  if (has_ended_) return {};
  if (stop_ != nullptr && stop_->is_raised()) throw Stopped();
  try {
    Item item = advance();
    has_ended_ = !item;
    return item;
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
}

CursorPtr Stage::open(const Epoch& epoch) const {
  if (epoch.first == 0 || traits.can_seek) return open_cursor(*this, epoch);
  CursorPtr start = open_cursor(*this, epoch.from(0));
  return make_cursor(epoch, [skip = epoch.first, source = std::move(start)]() mutable {
    while (skip > 0 && source->next()) --skip;
    return source->next();
  });
}

Plan make_stage(std::vector<Plan> inputs, Cardinality cardinality, Stage::Open open,
                Traits traits) {
  return std::make_shared<Stage>(
      Stage{std::move(inputs), cardinality, std::move(open), std::move(traits)});
}

Traits ordering_traits(const char* name, std::string signature, Seed seed) {
  return {.state_name = name,
          .seed = resolve_seed(seed),
          .signature = std::move(signature),
          .affects_order = true};
}

std::vector<const Stage*> stages_of(const Stage& last) {
  std::unordered_set<const Stage*> seen;
  std::vector<const Stage*> stages;
  collect(last, seen, stages);
  return stages;
}

std::string describe_stages(const Stage& last) {
  std::string text;
  for (const Stage* stage : stages_of(last)) {
    const std::string& signature = stage->traits.signature;
    if (!signature.empty()) text += (text.empty() ? "" : ", ") + signature;
  }
  return text;
}

std::uint64_t source_size(const Stage& last) {
  std::uint64_t rows = 0;
  for (const Stage* stage : stages_of(last)) {
    if (stage->inputs.empty()) rows += stage->cardinality.size.value_or(0);
  }
  return rows;
}

std::optional<std::int64_t> known_size(const Plan& plan) { return plan->cardinality.size; }

}  // namespace spool::data::detail
