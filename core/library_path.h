#pragma once

#include <string>
#include <string_view>

namespace spool::detail {

/// The path of a file in the folder that holds this library. Unlike the name that the library was
/// loaded by, it outlasts a change of working directory.
std::string path_beside_library(std::string_view file);

}  // namespace spool::detail
