#include <spool/train/data/sources.h>

#include <spool/autograd/convert.h>
#include <spool/core/raw.h>
#include <spool/ops/create/create.h>
#include <spool/ops/index/index.h>
#include <spool/ops/shape/shape.h>
#include <spool/train/data/stage.h>

namespace spool::data {
namespace detail {
namespace {

struct Counting final : Table {
  std::unique_ptr<Box> row(std::int64_t index) const override { return box(tensor({index}, {})); }
  std::unique_ptr<Box> batch(std::span<const std::int64_t> rows) const override {
    return box(tensor(rows));
  }
};

}  // namespace

Columns::Columns(TensorList tensors) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& column = tensors[i];
    if (!column.defined()) fail("from_tensors: input {} is an unset tensor", i);
    if (column.rank() == 0) fail("from_tensors: input {} is a scalar, with no axis to slice", i);
    if (column.size(0) != tensors[0].size(0)) {
      fail("from_tensors: input {} has shape {}, but input 0 has {}; they must agree on axis 0", i,
           column.shape(), tensors[0].shape());
    }
    columns_.push_back(detach(column));
  }
}

Tensor Columns::slice(std::size_t column, std::int64_t row) const {
  return spool::detail::copy_of(select(columns_[column], 0, row));
}

Tensor Columns::gather(std::size_t column, std::span<const std::int64_t> rows) const {
  const Tensor& table = columns_[column];
  return spool::gather(table, tensor(rows, {rows.size()}, {.device = table.device()}));
}

Plan read_table(std::shared_ptr<const Table> table, std::int64_t size) {
  auto open = [table = std::move(table), size](const Stage&, const Epoch& epoch) {
    return make_cursor(epoch, [&, row = epoch.first]() mutable {
      return row < size ? Item(*table, row++) : Item();
    });
  };
  return make_stage({}, {size}, std::move(open), {.can_seek = true, .signature = "rows"});
}

Plan generate(std::function<Generator()> start) {
  auto open = [start = std::move(start)](const Stage& stage, const Epoch& epoch) {
    const std::uint64_t key = epoch.key(stage);
    return make_cursor(epoch, [&, key, generator = Generator(), index = std::int64_t{0}]() mutable {
      const RandomScope draws(element_state(key, index++));
      if (!generator) generator = start();
      return generator();
    });
  };
  return make_stage({}, {}, std::move(open), ordering_traits("from_generator", "from_generator"));
}

}  // namespace detail

Dataset<Tensor> range(std::int64_t count) {
  detail::check_at_least("range", "the count", count, 0);
  return Dataset<Tensor>(detail::read_table(std::make_shared<detail::Counting>(), count));
}

}  // namespace spool::data
