// Every elementwise op is one launch of map_kernel. It is instantiated for each dtype and family of
// functions, and picks the function at run time: the choice is the same for all threads and costs
// nothing beside the memory traffic, while a kernel for each function would take minutes to
// compile.
#include <cuda_runtime.h>

#include <vector>

#include <cstdint>
#include <type_traits>

#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/launch.h>
#include <spool/ops/elementwise/detail/kernels.h>

namespace spool::detail::cuda {
namespace {

/// Functions share a kernel if they need as many operands and about as many registers. The last two
/// families are not inlined, and the special functions also need a stack.
enum class Family : std::uint8_t { unary, binary, ternary, predicate, outlined, special };

template <class F, class... Listed>
constexpr bool is_among = (std::same_as<F, Listed> || ...);

template <class F, class T>
constexpr Family family_of = [] {
  using namespace fn;
  if (F::is_predicate) return Family::predicate;
  if (is_among<F, Lgamma, Polygamma, Erfc, Erfinv, LogNdtr>) return Family::special;
  if (is_among<F, Remainder, FloorDivide, Pow, Sin, Cos, Tan, Asin, Acos, Atan, Atan2, Hypot, Sinh,
               Cosh, Log2, Log10> ||
      (ComplexNumber<T> && is_among<F, Exp, Log, Sqrt, Tanh>)) {
    return Family::outlined;
  }
  return F::arity == 1 ? Family::unary : (F::arity == 2 ? Family::binary : Family::ternary);
}();

template <class F, Family family, class T>
constexpr bool belongs = F::Domain::contains(dtype_of<T>) && family_of<F, T> == family;

template <Family family>
constexpr int arity_of = family == Family::unary ? 1 : (family == Family::ternary ? 3 : 2);

constexpr int most_outer_axes = 5;

/// An operand as rows along the output's last axis.
template <class T>
struct Source {
  const void* data = nullptr;  ///< Null for a number.
  Compute<T> number = 0;
  bool is_mask = false;
  std::int64_t stride = 0;
  std::int64_t outer_strides[most_outer_axes] = {};
};

/// Each thread takes one pack of one row. The outer axes are listed from the innermost.
template <class T, int Arity>
struct Job {
  int function;
  int outer_rank;
  std::int64_t packs;
  std::int64_t columns;
  void* out;
  Divisor packs_per_row;
  Divisor outer[most_outer_axes - 1];  ///< The outermost axis takes what the others leave.
  Source<T> in[Arity];
};

template <int N, class T>
__device__ bool is_whole_pack(const T* address, int count) {
  return count == N && reinterpret_cast<std::uintptr_t>(address) % sizeof(Pack<T, N>) == 0;
}

/// A pack of T as bare words. Splitting it into lanes here would wait for the load, and so hold
/// back the next operand's. Lanes past `count` repeat the first.
template <class T, class Stored>
__device__ uint4 read(const Stored* from, std::int64_t stride, int count) {
  constexpr int lanes = widest_pack<T>;
  Pack<Stored, lanes> stored;
  if (stride == 1 && is_whole_pack<lanes>(from, count)) {
    if constexpr (std::same_as<T, Stored>) return *reinterpret_cast<const uint4*>(from);
    stored = load<lanes>(from);
  } else {
    const Stored first = *from;
    for (int lane = 0; lane < lanes; ++lane) {
      stored.lane[lane] = lane > 0 && lane < count && stride != 0 ? from[lane * stride] : first;
    }
  }
  Pack<T, lanes> pack;
  for (int lane = 0; lane < lanes; ++lane) pack.lane[lane] = convert<T>(stored.lane[lane]);
  return bit_cast<uint4>(pack);
}

template <int N, class Stored, class Value>
__device__ void write(Stored* to, int count, const Value (&values)[N]) {
  Pack<Stored, N> pack;
  for (int lane = 0; lane < N; ++lane) pack.lane[lane] = convert<Stored>(values[lane]);
  if (is_whole_pack<N>(to, count)) return store(to, pack);
  for (int lane = 0; lane < N; ++lane) {
    if (lane < count) to[lane] = pack.lane[lane];
  }
}

template <class F, Family family, class T, int Arity, int N, class Result>
__device__ bool evaluate_if(int function, const T (&in)[Arity][N], Result (&out)[N]) {
  if constexpr (belongs<F, family, T>) {
    if (function != fn::AllFunctions::index_of<F>) return false;
    for (int lane = 0; lane < N; ++lane) {
      out[lane] = fn::evaluate<F>(in[0][lane], in[Arity > 1 ? 1 : 0][lane], in[Arity - 1][lane]);
    }
    return true;
  } else {
    return false;
  }
}

template <Family family, class T, int Arity, int N, class Result, class... F>
__device__ void evaluate(fn::List<F...> /*all*/, int function, const T (&in)[Arity][N],
                         Result (&out)[N]) {
  static_cast<void>((evaluate_if<F, family>(function, in, out) || ...));
}

/// Long functions are compiled once for each compute type, and not for each lane of each kernel.
template <Family family, class T>
__device__ __attribute__((noinline)) T evaluate_outlined(int function, T a, T b) {
  const T in[2][1] = {{a}, {b}};
  T out[1] = {};
  evaluate<family>(fn::AllFunctions{}, function, in, out);
  return out[0];
}

template <Family family, class T>
__global__ void __launch_bounds__(block_size)
    map_kernel(const __grid_constant__ Job<T, arity_of<family>> job) {
  constexpr int arity = arity_of<family>;
  constexpr int lanes = widest_pack<T>;
  using Out = std::conditional_t<family == Family::predicate, bool, T>;

  for (auto pack = grid_index(); pack < job.packs; pack += grid_size()) {
    std::int64_t column = pack * lanes;
    std::int64_t out_offset = column;
    std::int64_t offsets[arity] = {};
    if (job.outer_rank > 0) {
      std::int64_t row = pack;
      column = job.packs_per_row.take(row) * lanes;
      out_offset = row * job.columns + column;
#pragma unroll 1
      for (int axis = 0; axis < job.outer_rank; ++axis) {
        const std::int64_t index = axis + 1 < job.outer_rank ? job.outer[axis].take(row) : row;
        for (int i = 0; i < arity; ++i) offsets[i] += index * job.in[i].outer_strides[axis];
      }
    }
    const int count = job.columns - column < lanes ? static_cast<int>(job.columns - column) : lanes;

    uint4 words[arity] = {};
#pragma unroll
    for (int i = 0; i < arity; ++i) {
      const Source<T>& source = job.in[i];
      const std::int64_t offset = offsets[i] + column * source.stride;
      if (source.is_mask) {
        words[i] =
            read<T>(static_cast<const std::uint8_t*>(source.data) + offset, source.stride, count);
      } else if (source.data != nullptr) {
        words[i] = read<T>(static_cast<const T*>(source.data) + offset, source.stride, count);
      }
    }
    Compute<T> in[arity][lanes];
    for (int i = 0; i < arity; ++i) {
      const auto values = bit_cast<Pack<T, lanes>>(words[i]);
      for (int lane = 0; lane < lanes; ++lane) {
        in[i][lane] = job.in[i].data != nullptr ? Compute<T>(values.lane[lane]) : job.in[i].number;
      }
    }

    Compute<Out> out[lanes] = {};
    if constexpr (family >= Family::outlined) {
      for (int lane = 0; lane < lanes; ++lane) {
        out[lane] = evaluate_outlined<family>(job.function, in[0][lane], in[1][lane]);
      }
    } else {
      evaluate<family>(fn::AllFunctions{}, job.function, in, out);
    }
    write(static_cast<Out*>(job.out) + out_offset, count, out);
  }
}

/// The axes of the output, merged as far as every operand allows, and the operands' strides.
struct Walk {
  Walk(const Tensor& out, const Operands& in) {
    bool is_flat = true;
    for (std::size_t i = 0; i < in.size(); ++i) {
      const Tensor* x = in[i].tensor();
      const bool is_single = x == nullptr || x->numel() == 1;
      is_flat = is_flat && (is_single || (x->is_contiguous() && x->numel() == out.numel()));
      strides[i].push_back(is_single ? 0 : 1);
    }
    shape.push_back(out.numel());
    if (is_flat) return;
    shape = out.shape();
    for (std::size_t i = 0; i < in.size(); ++i) {
      const Tensor* x = in[i].tensor();
      strides[i] = x != nullptr ? broadcast_strides(x->shape(), x->strides(), shape)
                                : Shape::filled(shape.rank(), 0);
    }
    coalesce(shape, {strides, in.size()});
  }

  std::int64_t outer_rank() const { return shape.rank() - 1; }

  Shape shape;
  Strides strides[Operands::most];
};

template <Family family, class T>
void run(Function function, const Tensor& out, const Operands& in, const Walk& walk) {
  const std::int64_t outer_rank = walk.outer_rank();
  Job<T, arity_of<family>> job{};
  job.function = function.index;
  job.outer_rank = static_cast<int>(outer_rank);
  job.columns = walk.shape.back();
  job.packs = ceil_div(job.columns, widest_pack<T>);
  job.out = out.raw_data();
  if (outer_rank > 0) job.packs_per_row = Divisor(job.packs);
  for (std::int64_t axis = 0; axis < outer_rank; ++axis) {
    const std::int64_t size = walk.shape[outer_rank - 1 - axis];
    job.packs *= size;
    if (axis + 1 < outer_rank) job.outer[axis] = Divisor(size);
  }
  for (std::size_t i = 0; i < in.size(); ++i) {
    Source<T>& source = job.in[i];
    const Tensor* x = in[i].tensor();
    if (x == nullptr) {
      source.number = scalar_as<Compute<T>>(in[i].scalar());
      continue;
    }
    source.data = x->raw_data();
    source.is_mask = x->dtype() != dtype_of<T>;
    source.stride = walk.strides[i].back();
    for (std::int64_t axis = 0; axis < outer_rank; ++axis) {
      source.outer_strides[axis] = walk.strides[i][outer_rank - 1 - axis];
    }
  }
  launch(out.device(), map_kernel<family, T>, blocks_for(job.packs), block_size, job);
}

using Runner = void (*)(Function, const Tensor&, const Operands&, const Walk&);

class Kernels final : public ElementwiseKernels {
 public:
  Kernels() { add_all(fn::AllFunctions{}); }

  void map(Function function, DType dtype, const Tensor& out, const Operands& in) const override {
    const Walk walk(out, in);
    if (walk.outer_rank() > most_outer_axes) return map_copies(function, dtype, out, in);
    runners_[function.index][static_cast<int>(dtype)](function, out, in, walk);
  }

 private:
  /// Contiguous copies of the operands have just one axis to walk.
  void map_copies(Function function, DType dtype, const Tensor& out, const Operands& in) const {
    Tensor copies[Operands::most];
    std::vector<Operand> copied(in.begin(), in.end());
    for (std::size_t i = 0; i < in.size(); ++i) {
      if (in[i].tensor() == nullptr) continue;
      copies[i] = packed(broadcast_view(*in[i].tensor(), out.shape()));
      copied[i] = copies[i];
    }
    map(function, dtype, out, std::span<const Operand>(copied));
  }

  template <class... F>
  void add_all(fn::List<F...> /*functions*/) {
    (add<F>(typename F::Domain{}), ...);
  }
  template <class F, class... T>
  void add(Types<T...> /*domain*/) {
    ((runners_[function_of<F>.index][static_cast<int>(dtype_of<T>)] = run<family_of<F, T>, T>),
     ...);
  }

  Runner runners_[fn::AllFunctions::size][dtype_count] = {};
};

}  // namespace

const ElementwiseKernels& elementwise_kernels() { return immortal<Kernels>(); }

}  // namespace spool::detail::cuda
