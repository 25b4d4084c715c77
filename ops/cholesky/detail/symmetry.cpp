#include <spool/ops/cholesky/detail/symmetry.h>

#include <span>
#include <string>

#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/ops/cholesky/detail/kernels.h>
#include <spool/ops/sparse/detail/structure.h>

namespace spool::detail {
namespace {

template <class T>
std::string text_of(T x) {
  if constexpr (ComplexNumber<T>) {
    return fmt::format("{}{:+}i", x.re, x.im);
  } else {
    return fmt::format("{}", x);
  }
}

}  // namespace

void check_symmetry(const char* op, const CsrPattern& pattern, const Schedule& schedule,
                    const Tensor& values) {
  const auto on_host = [](const Tensor& x) { return copy_of(x, x.dtype(), Device::cpu()); };
  const CsrPattern host_pattern = to(pattern, Device::cpu());
  const CsrView rows = view_of(host_pattern);
  const Tensor host_values = on_host(values);
  const Tensor bytes = on_host(schedule.entries);
  const std::span entries(static_cast<const FrontEntry*>(bytes.raw_data()),
                          bytes.numel() / sizeof(FrontEntry));
  dispatch<CholeskyTypes>(values.dtype(), [&]<class T>() {
    for (std::int64_t copy = 0; copy < schedule.copies; ++copy) {
      const SymmetryCheck<T> check{rows, host_values.data<T>() + copy * schedule.values};
      const FrontEntry* first = nullptr;
      for (const FrontEntry& entry : entries) {
        if (!check.passes(entry) && (first == nullptr || entry.source < first->source)) {
          first = &entry;
        }
      }
      if (first == nullptr) continue;

      const std::int64_t stacked_row = rows.segment_of(first->source);
      const std::int64_t row = stacked_row % rows.rows;
      const std::int64_t column = rows.indices[first->source];
      const std::int64_t member = copy * rows.members + stacked_row / rows.rows;
      std::string conflict = "the diagonal must be real";
      if (row != column) {
        conflict =
            fmt::format("({}, {}) is {}", column, row,
                        first->mirror >= 0 ? text_of(check.values[first->mirror]) : "not stored");
      }
      fail(
          "{}: {} is not {}: entry ({}, {}) is {}, but {}; to factor the lower triangle alone, "
          "pass tril of the matrix or {{.gradient = CholeskyGradient::lower}}",
          op, pattern.rank() == 2 ? "the matrix" : fmt::format("batch member {}", member),
          ComplexNumber<T> ? "Hermitian" : "symmetric", row, column,
          text_of(check.values[first->source]), conflict);
    }
  });
}

}  // namespace spool::detail
