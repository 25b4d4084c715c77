#include <atomic>
#include <cmath>
#include <limits>
#include <mutex>
#include <numeric>

#include <spool/core/check.h>
#include <spool/core/dispatch.h>
#include <spool/core/fork.h>
#include <spool/core/kernels.h>
#include <spool/core/op_scope.h>
#include <spool/core/random_resets.h>
#include <spool/core/raw.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/create/random.h>

namespace spool {

using namespace detail;

namespace {

constinit ForkSafeMutex process_mutex;
constinit RandomState process_state;
constinit std::atomic<std::uint64_t> process_resets = 0;
constinit thread_local RandomState* scoped_state = nullptr;

/// Calls `use` on the state that holds for this thread, and returns that state as it was.
template <class Use>
RandomState update_state(Use use) {
  std::unique_lock lock(process_mutex, std::defer_lock);
  if (scoped_state == nullptr) lock.lock();
  RandomState& state = scoped_state != nullptr ? *scoped_state : process_state;
  const RandomState before = state;
  use(state);
  return before;
}

RandomState next_draw() {
  return update_state([](RandomState& state) { ++state.draws; });
}

Tensor draw_reals(const char* op, RandomDraw::Kind kind, const Shape& shape,
                  const TensorOptions& options) {
  const OpScope scope(op);
  Tensor out = blank(op, shape, options, DType::float32);
  if (!is_differentiable(out.dtype())) {
    fail("{}: the dtype must be floating or complex, not {}; randint draws integers", op,
         out.dtype());
  }
  if (is_complex(out.dtype())) {
    fill_random(parts_view(out), {.kind = kind, .scale = std::sqrt(0.5)});
  } else {
    fill_random(out, {.kind = kind});
  }
  return out;
}

/// Throws unless `dtype` holds every integer from `least` to `most` exactly.
void check_holds(std::string_view op, DType dtype, std::int64_t least, std::int64_t most) {
  bool holds = false;
  dispatch<AllTypes>(real_dtype(dtype), [&]<class T>() {
    if constexpr (std::integral<T>) {
      holds = __int128_t{least} >= std::numeric_limits<T>::min() &&
              __int128_t{most} <= std::numeric_limits<T>::max();
    } else {
      constexpr int half_digits = std::same_as<T, Float16> ? 11 : 8;
      constexpr int digits = HalfPrecision<T> ? half_digits : std::numeric_limits<T>::digits;
      holds = least >= -(std::int64_t{1} << digits) && most <= std::int64_t{1} << digits;
    }
  });
  if (!holds) fail("{}: {} cannot hold every integer from {} to {}", op, dtype, least, most);
}

}  // namespace

RandomState random_state() {
  return update_state([](RandomState&) {});
}

void set_random_state(RandomState state) {
  update_state([&](RandomState& current) { current = state; });
  if (scoped_state == nullptr) ++process_resets;
}

std::uint64_t detail::random_resets() { return process_resets; }

void manual_seed(std::uint64_t seed) { set_random_state({.seed = seed, .draws = 0}); }

RandomScope::RandomScope(RandomState state)
    : state_(state), outer_(std::exchange(scoped_state, &state_)) {}

RandomScope::~RandomScope() { scoped_state = outer_; }

void detail::fill_random(const Tensor& out, RandomDraw draw) {
  const RandomState state = next_draw();
  draw.seed = state.seed;
  draw.index = state.draws;
  if (out.numel() > 0) backend(out.device()).core.random(out, draw);
}

Tensor rand(const Shape& shape, const TensorOptions& options) {
  return draw_reals("rand", RandomDraw::Kind::uniform, shape, options);
}

Tensor randn(const Shape& shape, const TensorOptions& options) {
  return draw_reals("randn", RandomDraw::Kind::normal, shape, options);
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape,
               const TensorOptions& options) {
  const OpScope scope("randint");
  if (low >= high) fail("randint: low is {} and high is {}, but low must be less", low, high);
  Tensor out = blank("randint", shape, options, DType::int64);
  check_holds("randint", out.dtype(), low, high - 1);
  const Tensor wide =
      out.dtype() == DType::int64 ? out : allocate(shape, DType::int64, out.device());
  fill_random(wide, {.kind = RandomDraw::Kind::integer,
                     .low = low,
                     .range = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low)});
  if (!wide.is(out)) copy(out, wide);
  return out;
}

Tensor randperm(std::int64_t size, const TensorOptions& options) {
  const OpScope scope("randperm");
  Tensor out = blank("randperm", {size}, options, DType::int64);
  if (size > 0) check_holds("randperm", out.dtype(), 0, size - 1);
  const Tensor on_host = allocate({size}, DType::int64, Device::cpu());
  auto* order = on_host.data<std::int64_t>();
  std::iota(order, order + size, std::int64_t{0});
  // Fisher and Yates's shuffle. std::shuffle's result differs between standard libraries.
  const RandomState state = next_draw();
  for (std::int64_t i = 1; i < size; ++i) {
    std::swap(order[i], order[below(i + 1, philox(state.seed, state.draws, i).wide(0))]);
  }
  copy(out, on_host);
  return out;
}

Tensor rand_like(const Tensor& model, const TensorOptions& options) {
  check_defined("rand_like", "the model", model);
  return draw_reals("rand_like", RandomDraw::Kind::uniform, model.shape(), like(model, options));
}

Tensor randn_like(const Tensor& model, const TensorOptions& options) {
  check_defined("randn_like", "the model", model);
  return draw_reals("randn_like", RandomDraw::Kind::normal, model.shape(), like(model, options));
}

}  // namespace spool
