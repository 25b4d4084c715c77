// The stages that give one element for each of their input's.
#include <spool/autograd/convert.h>
#include <spool/train/data/stage.h>
#include <spool/train/data/structure.h>
#include <spool/train/pattern_copier.h>

namespace spool::data::detail {
namespace {

using spool::detail::PatternCopier;

constexpr std::int64_t max_workers = 1024;

CursorPtr work_on_demand(const Stage& stage, const Epoch& epoch, Work work) {
  return make_cursor(epoch, [source = stage.open_input(epoch), work = std::move(work),
                             index = epoch.first]() mutable {
    Item item = source->next();
    return item ? work(item, index++) : Item();
  });
}

/// Replaces the parts by copies on the stream's device, and returns the new tensors. Patterns are
/// left out of the result, because a pattern synchronises the streams that read it.
std::vector<Tensor> copy_parts(const DeviceParts& parts, Stream stream, PatternCopier& patterns) {
  const StreamGuard guard(stream);
  const auto is_elsewhere = [&](const auto* x) {
    return x->defined() && x->device() != stream.device();
  };
  std::vector<Tensor> copies;
  const auto copy = [&](const Tensor& x) { return copies.emplace_back(to(x, stream.device())); };
  for (Tensor* x : parts.tensors) {
    if (is_elsewhere(x)) *x = copy(*x);
  }
  for (CsrMatrix* s : parts.matrices) {
    if (is_elsewhere(s)) *s = CsrMatrix(patterns(s->pattern()), copy(s->values()));
  }
  for (CsrPattern* pattern : parts.patterns) {
    if (is_elsewhere(pattern)) *pattern = patterns(*pattern);
  }
  patterns.forget_idle();
  return copies;
}

}  // namespace

Plan convert(const Plan& input, Transform transform) {
  auto open = [transform = std::move(transform)](const Stage& stage, const Epoch& epoch) {
    return work_on_demand(stage, epoch, [&](Item& item, std::int64_t) { return transform(item); });
  };
  return make_stage({input}, input->cardinality, std::move(open), {.can_seek = true});
}

Plan map(const Plan& input, Transform transform, std::int64_t workers, Seed seed) {
  if (workers < 0 || workers > max_workers) {
    fail("map: workers is {}, but must be from 0 to {}", workers, max_workers);
  }
  auto open = [transform = std::move(transform), workers](const Stage& stage, const Epoch& epoch) {
    const auto work = [&, key = epoch.key(stage)](Item& item, std::int64_t index) {
      const RandomScope draws(element_state(key, index));
      return transform(item);
    };
    return workers == 0 ? work_on_demand(stage, epoch, work)
                        : work_ahead(stage, epoch, workers, 2 * workers, work);
  };
  return make_stage(
      {input}, input->cardinality, std::move(open),
      {.can_seek = true, .state_name = "map", .seed = resolve_seed(seed), .signature = "map"});
}

Plan prefetch(const Plan& input, std::int64_t depth) {
  check_at_least("prefetch", "the depth", depth, 1);
  const auto open = [depth](const Stage& stage, const Epoch& epoch) {
    return work_ahead(stage, epoch, 1, depth, [](Item& item, std::int64_t) {
      item.load();
      return std::move(item);
    });
  };
  return make_stage({input}, input->cardinality, open, {.can_seek = true});
}

Plan copy_to(const Plan& input, Device device, void (*find)(Item&, DeviceParts&)) {
  const Stream stream = device.is_cpu() ? Stream(device) : Stream::create(device);
  const auto open = [=](const Stage& stage, const Epoch& epoch) {
    auto work = [=, patterns = PatternCopier(device)](Item& item, std::int64_t) mutable {
      DeviceParts parts;
      find(item, parts);
      std::vector<Tensor> copies = copy_parts(parts, stream, patterns);
      std::unique_ptr<Box> contents = item.release();
      if (device.is_cuda() && !copies.empty()) {
        contents->pending_copy =
            std::make_shared<PendingCopy>(PendingCopy{device, Event(stream), std::move(copies)});
      }
      return Item(std::move(contents));
    };
    return work_on_demand(stage, epoch, std::move(work));
  };
  return make_stage({input}, input->cardinality, open, {.can_seek = true});
}

}  // namespace spool::data::detail
