#include <dlfcn.h>

#include <climits>

#include <spool/io/zip/zip.h>

namespace spool::detail {
namespace {

/// Unlike the name that the library was loaded by, this outlasts a change of working directory.
std::string folder_of_this_library() {
  static constexpr char anchor = 0;
  Dl_info self{};
  dladdr(&anchor, &self);
  void* const library = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  char folder[PATH_MAX];
  if (library == nullptr || dlinfo(library, RTLD_DI_ORIGIN, folder) != 0) {
    throw ZipError("spool cannot find its own folder, which holds its zip module");
  }
  return folder;
}

const ZipModule* load_module() {
  const std::string path = folder_of_this_library() + "/libspool_zip.so";
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* const entry = library == nullptr ? nullptr : dlsym(library, "spool_zip_module");
  if (entry == nullptr) throw ZipError(std::string("the zip module did not load: ") + dlerror());
  return static_cast<const ZipModule*>(entry);
}

}  // namespace

const ZipModule& zip_module() {
  static const ZipModule* const loaded = load_module();
  return *loaded;
}

}  // namespace spool::detail
