// The npy format, for a file of its own or a member of an npz archive.
#pragma once

#include <string>
#include <string_view>

#include <spool/io/file.h>

namespace spool::detail {

/// All the bytes that come before the elements. Throws if the format cannot hold the tensor, which
/// the message calls `name`.
std::string npy_preamble(const char* op, std::string_view name, const Tensor& tensor);

/// The one array that `file` holds, as a contiguous tensor.
Tensor read_npy(const Input& file, Device device);

}  // namespace spool::detail
