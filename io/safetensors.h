// Named tensors in the safetensors format. A failure to read or write throws a FileError that
// names the path and the cause.
#pragma once

#include <map>
#include <string>

#include <spool/core/options.h>
#include <spool/io/options.h>
#include <spool/io/tensor_map.h>

namespace spool {

/// Free text that travels with the tensors.
using Metadata = std::map<std::string, std::string>;

struct SaveOptions {
  ByName by_name = ByName();
  Metadata metadata = Metadata();
};

/// Saves the values of tensors of any dtype, strides and device. Names and metadata are any UTF-8
/// text, except that no tensor may be called "__metadata__". A file that is already at `path` is
/// replaced whole or not at all.
///
/// The format has no complex128. Such a tensor is stored as float64 with a last axis of size 2, and
/// listed under the metadata key "spool.complex128", which loading consumes.
void save_safetensors(const std::string& path, const TensorMap& tensors,
                      const SaveOptions& options = {});

/// Contiguous tensors that need no gradient. The whole header is checked against the size of the
/// file before any tensor is allocated. The types that spool lacks are widened exactly: I8 to
/// int16, U16 to int32, and the 8-bit and 4-bit floats to bfloat16.
TensorMap load_safetensors(const std::string& path, const LoadOptions& options = {});
/// The file's metadata, whatever its tensors are. They are neither read nor checked.
Metadata load_safetensors_metadata(const std::string& path);

}  // namespace spool
