// The stages that give one element for each of their input's.
#include <spool/autograd/convert.h>
#include <spool/train/data/stage.h>
#include <spool/train/data/structure.h>
#include <spool/train/data/workers.h>
#include <spool/train/pattern_copier.h>

namespace spool::data::detail {
namespace {

using spool::detail::PatternCopier;

constexpr std::int64_t max_workers = 1024;

CursorPtr work_on_demand(const Stage& stage, const Pass& pass, Work work) {
  return make_cursor(pass, [source = stage.open_input(pass), work = std::move(work),
                            index = pass.first]() mutable {
    Item item = source->next();
    return item ? work(item, index++) : Item();
  });
}

/// Replaces them by copies on the stream's device, and returns the new tensors. A pattern is not
/// among those, since it makes the streams that read it wait by itself.
std::vector<Tensor> copy_residents(const Residents& residents, Stream stream,
                                   PatternCopier& patterns) {
  const StreamGuard guard(stream);
  const auto is_elsewhere = [&](const auto* x) {
    return x->defined() && x->device() != stream.device();
  };
  std::vector<Tensor> copies;
  const auto copy = [&](const Tensor& x) { return copies.emplace_back(to(x, stream.device())); };
  for (Tensor* x : residents.tensors) {
    if (is_elsewhere(x)) *x = copy(*x);
  }
  for (CsrMatrix* s : residents.matrices) {
    if (is_elsewhere(s)) *s = CsrMatrix(patterns(s->pattern()), copy(s->values()));
  }
  for (CsrPattern* pattern : residents.patterns) {
    if (is_elsewhere(pattern)) *pattern = patterns(*pattern);
  }
  patterns.forget_idle();
  return copies;
}

}  // namespace

Plan convert(Plan input, Transform transform) {
  const Extent extent = input->extent();
  auto open = [transform = std::move(transform)](const Stage& stage, const Pass& pass) {
    return work_on_demand(stage, pass, [&](Item& item, std::int64_t) { return transform(item); });
  };
  return make_stage({std::move(input)}, extent, std::move(open), {.can_seek = true});
}

Plan map(Plan input, Transform transform, std::int64_t workers, Seed seed) {
  if (workers < 0 || workers > max_workers) {
    fail("map: workers is {}, but must be from 0 to {}", workers, max_workers);
  }
  const Extent extent = input->extent();
  auto open = [transform = std::move(transform), workers](const Stage& stage, const Pass& pass) {
    const auto work = [&, key = pass.key(stage)](Item& item, std::int64_t index) {
      const RandomScope draws(element_state(key, index));
      return transform(item);
    };
    return workers == 0 ? work_on_demand(stage, pass, work)
                        : work_ahead(stage, pass, workers, 2 * workers, work);
  };
  return make_stage(
      {std::move(input)}, extent, std::move(open),
      {.can_seek = true, .draws_as = "map", .seed = settle_seed(seed), .signature = "map"});
}

Plan prefetch(Plan input, std::int64_t depth) {
  check_at_least("prefetch", "the depth", depth, 1);
  const Extent extent = input->extent();
  const auto open = [depth](const Stage& stage, const Pass& pass) {
    return work_ahead(stage, pass, 1, depth, [](Item& item, std::int64_t) {
      item.load();
      return std::move(item);
    });
  };
  return make_stage({std::move(input)}, extent, open, {.can_seek = true});
}

Plan copy_to(Plan input, Device device, void (*find)(Item&, Residents&)) {
  const Stream stream = device.is_cpu() ? Stream(device) : Stream::create(device);
  const Extent extent = input->extent();
  const auto open = [=](const Stage& stage, const Pass& pass) {
    auto work = [=, patterns = PatternCopier(device)](Item& item, std::int64_t) mutable {
      Residents residents;
      find(item, residents);
      std::vector<Tensor> copies = copy_residents(residents, stream, patterns);
      std::unique_ptr<Box> contents = item.release();
      if (device.is_cuda() && !copies.empty()) {
        contents->arrival =
            std::make_shared<Arrival>(Arrival{device, Event(stream), std::move(copies)});
      }
      return Item(std::move(contents));
    };
    return work_on_demand(stage, pass, std::move(work));
  };
  return make_stage({std::move(input)}, extent, open, {.can_seek = true});
}

}  // namespace spool::data::detail
