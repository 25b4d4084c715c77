// Sharing tensors with other libraries through DLPack, without copying. To look inside the struct,
// include <dlpack/dlpack.h> yourself.
#pragma once

#include <spool/core/options.h>
#include <spool/core/tensor.h>

struct DLManagedTensor;

namespace spool {

struct ToDlpackOptions {
  ByName by_name = ByName();
  /// Waits for the GPU's current stream, so that the receiver may read on any. Turn it off only if
  /// the receiver orders its work after Stream::current(device).native_handle().
  bool synchronize = true;
};

/// x's memory, without its graph. The receiver must call the deleter once, from any thread, when
/// its own work on the memory is done. A backward pass throws if the receiver has changed what it
/// needs.
DLManagedTensor* to_dlpack(const Tensor& x, const ToDlpackOptions& options = {});

/// A tensor over the memory that `managed` describes, on the terms of `wrap`. spool calls the
/// deleter once it has finished with the memory; if this throws, `managed` is still the caller's.
/// On a GPU, the sender's work must be finished, or ordered before spool's current stream.
Tensor from_dlpack(DLManagedTensor* managed);

}  // namespace spool
