// Named arrays in NumPy's .npz format, a zip archive of .npy files. A failure to read or write
// throws a FileError that names the path and the cause.
#pragma once

#include <string>

#include <spool/core/options.h>
#include <spool/io/options.h>
#include <spool/io/tensor_map.h>

namespace spool {

struct NpzOptions {
  ByName by_name = ByName();
  /// Deflates the arrays, as numpy.savez_compressed does.
  bool compress = false;
};

/// Saves each tensor as save_npy would, under its name. Names are UTF-8 text. A file that is
/// already at `path` is replaced whole or not at all.
void save_npz(const std::string& path, const TensorMap& tensors, const NpzOptions& options = {});

/// The arrays that numpy.savez or numpy.savez_compressed wrote, each as load_npy would give it.
TensorMap load_npz(const std::string& path, const LoadOptions& options = {});

}  // namespace spool
