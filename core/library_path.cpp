#include <spool/core/library_path.h>

#include <dlfcn.h>

#include <climits>

#include <spool/core/check.h>

namespace spool::detail {

std::string path_beside_library(std::string_view file) {
  static constexpr char anchor = 0;
  Dl_info self{};
  dladdr(&anchor, &self);
  void* const library = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  char folder[PATH_MAX];
  if (library == nullptr || dlinfo(library, RTLD_DI_ORIGIN, folder) != 0) {
    fail<Error>("spool cannot find its own folder, which holds {}", file);
  }
  return fmt::format("{}/{}", folder, file);
}

}  // namespace spool::detail
