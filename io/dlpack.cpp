#include <spool/io/dlpack.h>

#include <dlpack/dlpack.h>

#include <span>

#include <spool/core/check.h>
#include <spool/core/digest.h>
#include <spool/core/raw.h>
#include <spool/core/stream.h>
#include <spool/core/wrap.h>

namespace spool {

using namespace detail;

namespace {

/// kDLBool, which came with DLPack 0.8.
constexpr std::uint8_t boolean_code = 6;

std::uint8_t code_of(DType dtype) {
  switch (dtype) {
    case DType::boolean: return boolean_code;
    case DType::int16:
    case DType::int32:
    case DType::int64: return kDLInt;
    case DType::uint8:
    case DType::uint32:
    case DType::uint64: return kDLUInt;
    case DType::bfloat16: return kDLBfloat;
    default: return is_complex(dtype) ? kDLComplex : kDLFloat;
  }
}

DLDataType type_of(DType dtype) {
  return {
      .code = code_of(dtype), .bits = static_cast<std::uint8_t>(8 * size_of(dtype)), .lanes = 1};
}

DType dtype_from(DLDataType type) {
  for (int i = 0; i <= static_cast<int>(DType::complex128); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (type.code == code_of(dtype) && type.bits == 8 * size_of(dtype) && type.lanes == 1) {
      return dtype;
    }
  }
  fail("from_dlpack: spool has no dtype with code {}, {} bits and {} lanes; convert it first",
       type.code, type.bits, type.lanes);
}

Device device_from(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: return Device::cpu();
    case kDLCUDA:
    case kDLCUDAManaged: return Device::cuda(device.device_id);
    default:
      fail("from_dlpack: the device type is {}, but must be the CPU or CUDA",
           static_cast<int>(device.device_type));
  }
}

/// Owns everything that an exported DLManagedTensor points to. The shape and strides are copies,
/// because DLPack's pointers to them are not const.
struct ExportedTensor {
  explicit ExportedTensor(const Tensor& x) : tensor(alias(x)) {}
  ExportedTensor(const ExportedTensor&) = delete;
  ExportedTensor& operator=(const ExportedTensor&) = delete;

  static void destroy(DLManagedTensor* managed) {
    delete static_cast<ExportedTensor*>(managed->manager_ctx);
  }

  Tensor tensor;
  Shape shape = tensor.shape();
  Strides strides = tensor.strides();
  DLManagedTensor managed{.dl_tensor = {.data = tensor.numel() > 0 ? tensor.raw_data() : nullptr,
                                        .device = {tensor.device().is_cpu() ? kDLCPU : kDLCUDA,
                                                   tensor.device().index()},
                                        .ndim = static_cast<int>(shape.rank()),
                                        .dtype = type_of(tensor.dtype()),
                                        .shape = shape.begin(),
                                        .strides = strides.begin(),
                                        .byte_offset = 0},
                          .manager_ctx = this,
                          .deleter = destroy};
};

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& x, const ToDlpackOptions& options) {
  check_defined("to_dlpack", "the input", x);
  if (options.synchronize) Stream::current(x.device()).synchronize();
  mark_shared(x);
  return &(new ExportedTensor(x))->managed;
}

Tensor from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) fail("from_dlpack: the pointer is null");
  const DLTensor& given = managed->dl_tensor;
  if (given.ndim < 0) fail("from_dlpack: ndim is {}, but must not be negative", given.ndim);
  if (given.ndim > 0 && given.shape == nullptr) {
    fail("from_dlpack: ndim is {}, but the shape is null", given.ndim);
  }
  const DType dtype = dtype_from(given.dtype);
  WrapOptions options{.device = device_from(given.device)};
  if (given.strides != nullptr) options.strides = std::span(given.strides, given.ndim);
  if (managed->deleter != nullptr) options.release = [managed] { managed->deleter(managed); };
  void* first =
      given.data != nullptr ? static_cast<char*>(given.data) + given.byte_offset : nullptr;
  try {
    return wrap(first, dtype, std::span(given.shape, given.ndim), options);
  } catch (const InvalidArgument& error) {
    fail("from_dlpack: {}", error.what());
  }
}

}  // namespace spool
