#pragma once

#include <filesystem>

namespace spool::detail {

/// Gives the open file `copy` the owner, group, mode, ACL and other extended attributes of
/// `original`. False if this process lacks the permission. A `copy` that began with mode 0600 then
/// still grants no access that `original` denies.
bool copy_attributes(const std::filesystem::path& original, int copy);

}  // namespace spool::detail
