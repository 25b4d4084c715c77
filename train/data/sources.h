// Where pipelines begin.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include <spool/train/data/dataset.h>

namespace spool::data {
namespace detail {

/// Tensors that share their first axis.
class Columns : public Table {
 public:
  explicit Columns(TensorList tensors);
  std::int64_t size() const { return columns_[0].size(0); }

 protected:
  Tensor slice(std::size_t column, std::int64_t row) const;
  Tensor gather(std::size_t column, std::span<const std::int64_t> rows) const;

 private:
  std::vector<Tensor> columns_;
};

template <class Element, std::size_t... Column>
struct TensorTable final : Columns {
  using Columns::Columns;
  std::unique_ptr<Box> row(std::int64_t index) const override {
    return box(Element(slice(Column, index)...));
  }
  std::unique_ptr<Box> batch(std::span<const std::int64_t> rows) const override {
    return box(Element(gather(Column, rows)...));
  }
};

template <class T>
struct VectorTable final : Table {
  explicit VectorTable(std::vector<T> elements) : values(std::move(elements)) {}
  std::unique_ptr<Box> row(std::int64_t index) const override {
    return box_unshared<T>(values[static_cast<std::size_t>(index)]);
  }
  std::vector<T> values;
};

}  // namespace detail

/// The int64 scalar tensors 0 to count - 1, on the CPU.
Dataset<Tensor> range(std::int64_t count);

/// The slices along axis 0 of one tensor, or tuples of the slices of several, which must be equally
/// long. The tensors are shared with the caller, and each slice is copied when it is read.
template <std::same_as<Tensor>... More>
auto from_tensors(const Tensor& first, const More&... more) {
  using Element = std::conditional_t<sizeof...(More) == 0, Tensor, std::tuple<Tensor, More...>>;
  return [&]<std::size_t... Column>(std::index_sequence<Column...>) {
    const auto table = std::make_shared<detail::TensorTable<Element, Column...>>(
        TensorList(std::initializer_list<Tensor>{first, more...}));
    return Dataset<Element>(detail::read_table(table, table->size()));
  }(std::index_sequence_for<Tensor, More...>());
}

/// Copies of the values, in order.
template <class T>
Dataset<T> from_vector(std::vector<T> values) {
  const auto size = static_cast<std::int64_t>(values.size());
  return Dataset<T>(
      detail::read_table(std::make_shared<detail::VectorTable<T>>(std::move(values)), size));
}

/// The values of a generator: a callable that returns a std::optional, which is empty at the end.
/// Each pass runs a fresh copy of `source`. If a generator cannot be copied, as when it reads a
/// file, let `source` be a function that makes one.
template <class F>
auto from_generator(F source) {
  if constexpr (!std::invocable<std::invoke_result_t<F&>&>) {
    return from_generator([source = std::move(source)] { return source; });
  } else {
    using Generator = std::invoke_result_t<F&>;
    using T = typename std::invoke_result_t<Generator&>::value_type;
    return Dataset<T>(detail::generate([source = std::move(source)]() mutable {
      return [generator = std::make_shared<Generator>(source())] {
        std::optional<T> value = (*generator)();
        return value ? detail::Item(detail::box_unshared(std::move(*value))) : detail::Item();
      };
    }));
  }
}

/// Tuples of one element from each dataset, until the shortest ends. A stage that they share gives
/// each of them the same order and draws.
template <class... T>
  requires(sizeof...(T) > 0)
Dataset<std::tuple<T...>> zip(const Dataset<T>&... datasets) {
  const auto to_tuple = [](detail::Item& group) {
    auto& parts = group.value<detail::Items>();
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return detail::Item(detail::box(std::tuple<T...>(std::move(parts[I].value<T>())...)));
    }(std::index_sequence_for<T...>());
  };
  return Dataset<std::tuple<T...>>(
      detail::convert(detail::zip({detail::plan_of(datasets)...}), to_tuple));
}

}  // namespace spool::data
