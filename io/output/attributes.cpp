#include <spool/io/output/attributes.h>

#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <string>
#include <string_view>

namespace spool::detail {
namespace {

constexpr const char* acl_name = "system.posix_acl_access";

/// The bytes that `call`, a getxattr or a listxattr, writes to a buffer. Nothing if it fails.
template <class Call>
std::optional<std::string> result_of(Call call) {
  std::string bytes(XATTR_SIZE_MAX, '\0');
  const ssize_t size = call(bytes.data(), bytes.size());
  if (size < 0) return std::nullopt;
  return bytes.substr(0, size);
}

/// These attributes certify the old contents. A write in place would also drop or renew them.
bool belongs_to_contents(std::string_view name) {
  return name == "security.capability" || name == "security.ima" || name == "security.evm";
}

bool copy_attribute(const char* original, int copy, const char* name) {
  const auto value =
      result_of([&](char* to, std::size_t room) { return ::getxattr(original, name, to, room); });
  const auto present =
      result_of([&](char* to, std::size_t room) { return ::fgetxattr(copy, name, to, room); });
  // A security label is often the same already, and may not be set even to that.
  return value &&
         (value == present || ::fsetxattr(copy, name, value->data(), value->size(), 0) == 0);
}

bool copy_extended_attributes(const char* original, int copy) {
  const auto names =
      result_of([&](char* to, std::size_t room) { return ::listxattr(original, to, room); });
  if (!names) return errno == ENOTSUP;
  bool has_acl = false;
  for (std::size_t at = 0; at < names->size(); at = names->find('\0', at) + 1) {
    const std::string name = names->c_str() + at;
    has_acl |= name == acl_name;
    if (name == acl_name || belongs_to_contents(name)) continue;
    if (!copy_attribute(original, copy, name.c_str())) return false;
  }
  // The ACL comes last, since it may take away the right to set the others. A new file can have
  // one that the original lacks, inherited from the folder.
  if (has_acl) return copy_attribute(original, copy, acl_name);
  return ::fgetxattr(copy, acl_name, nullptr, 0) < 0 || ::fremovexattr(copy, acl_name) == 0;
}

}  // namespace

bool copy_attributes(const std::filesystem::path& original, int copy) {
  struct stat wanted{};
  struct stat present{};
  if (::stat(original.c_str(), &wanted) != 0 || ::fstat(copy, &present) != 0) return false;
  // A file system with no owners or modes refuses to set them, but gives every file the same.
  const bool has_owner = present.st_uid == wanted.st_uid && present.st_gid == wanted.st_gid;
  return (has_owner || ::fchown(copy, wanted.st_uid, wanted.st_gid) == 0) &&
         copy_extended_attributes(original.c_str(), copy) &&
         (present.st_mode == wanted.st_mode || ::fchmod(copy, wanted.st_mode & ALLPERMS) == 0);
}

}  // namespace spool::detail
