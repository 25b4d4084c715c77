#pragma once

#include <filesystem>

namespace spool::detail {

/// Gives the open file `copy` the owner, group, mode, ACL and other extended attributes of
/// `original`. False if this process may not; a `copy` that only its owner could use is then still
/// open to nobody whom `original` keeps out.
bool copy_attributes(const std::filesystem::path& original, int copy);

}  // namespace spool::detail
