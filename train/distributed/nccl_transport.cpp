#include <dlfcn.h>

#include <spool/core/check.h>
#include <spool/core/stream.h>
#include <spool/core/wrap.h>
#include <spool/train/distributed/nccl.h>
#include <spool/train/distributed/transport.h>

namespace spool::detail {
namespace {

using distributed::Reduce;

template <class Signature>
Signature* find(const char* name) {
  static void* const library = [] {
    if (void* opened = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL)) return opened;
    fail<DeviceError>("CUDA tensors need NCCL to pass between ranks, but {}", dlerror());
  }();
  void* function = dlsym(library, name);
  if (function == nullptr) fail<DeviceError>("libnccl.so.2 has no {}", name);
  return reinterpret_cast<Signature*>(function);
}

template <class Signature>
class Function {
 public:
  explicit Function(const char* name) : name_(name), function_(find<Signature>(name)) {}

  template <class... Args>
  void operator()(Args... args) const {
    const nccl::Result result = function_(args...);
    if (result == nccl::Result::success) return;
    fail<DeviceError>("{} failed: {}", name_,
                      find<nccl::GetErrorString>("ncclGetErrorString")(result));
  }

 private:
  const char* name_;
  Signature* function_;
};

nccl::Type type_of(DType dtype) {
  switch (dtype) {
    case DType::int32: return nccl::Type::int32;
    case DType::int64: return nccl::Type::int64;
    case DType::uint32: return nccl::Type::uint32;
    case DType::uint64: return nccl::Type::uint64;
    case DType::float32: return nccl::Type::float32;
    default: return nccl::Type::float64;
  }
}

nccl::Operation operation_of(Reduce how) {
  if (how == Reduce::sum) return nccl::Operation::sum;
  return how == Reduce::min ? nccl::Operation::min : nccl::Operation::max;
}

/// All collectives run on one stream of their own, so they keep their order and overlap kernels.
class NcclTransport final : public Transport {
 public:
  NcclTransport(Device device, int rank, int size, Transport& host)
      : stream_(Stream::create(device)) {
    nccl::UniqueId id{};
    if (rank == 0) Function<nccl::GetUniqueId>("ncclGetUniqueId")(&id);
    host.broadcast(wrap(&id, DType::uint8, {sizeof id}), 0);
    // NCCL uses the thread's current CUDA device, which native_handle sets to the stream's.
    stream_.native_handle();
    Function<nccl::CommInitRank>("ncclCommInitRank")(&communicator_, size, id, rank);
  }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override { destroy_(communicator_); }

  void start_all_reduce(const Tensor& x, Reduce how) override {
    hold_and_wait(x);
    all_reduce_(x.raw_data(), x.raw_data(), x.numel(), type_of(x.dtype()), operation_of(how),
                communicator_, stream_.native_handle());
  }

  void finish() override {
    Stream::current(stream_.device()).wait(stream_);
    in_use_.clear();
  }

  void broadcast(const Tensor& x, int root) override {
    hold_and_wait(x);
    broadcast_(x.raw_data(), x.raw_data(), bytes_of(x), nccl::Type::uint8, root, communicator_,
               stream_.native_handle());
    finish();
  }

  void all_gather(const Tensor& all, const Tensor& own) override {
    hold_and_wait(all);
    all_gather_(own.raw_data(), all.raw_data(), bytes_of(own), nccl::Type::uint8, communicator_,
                stream_.native_handle());
    finish();
  }

 private:
  void hold_and_wait(const Tensor& x) {
    in_use_.push_back(x);
    stream_.wait(Stream::current(stream_.device()));
  }

  Function<nccl::AllReduce> all_reduce_{"ncclAllReduce"};
  Function<nccl::Broadcast> broadcast_{"ncclBroadcast"};
  Function<nccl::AllGather> all_gather_{"ncclAllGather"};
  nccl::CommDestroy* destroy_ = find<nccl::CommDestroy>("ncclCommDestroy");
  Stream stream_;
  nccl::Communicator communicator_ = nullptr;
  /// Their memory must not be reused before the current stream has waited.
  std::vector<Tensor> in_use_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(Device device, int rank, int size, Transport& host) {
  return std::make_unique<NcclTransport>(device, rank, size, host);
}

}  // namespace spool::detail
