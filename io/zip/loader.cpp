#include <dlfcn.h>

#include <spool/core/library_path.h>
#include <spool/io/zip/zip.h>

namespace spool::detail {

const ZipModule& zip_module() {
  static const ZipModule* const loaded = [] {
    const std::string path = path_beside_library("libspool_zip.so");
    void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    const void* const entry = library == nullptr ? nullptr : dlsym(library, "spool_zip_module");
    if (entry == nullptr) throw ZipError(std::string("the zip module did not load: ") + dlerror());
    return static_cast<const ZipModule*>(entry);
  }();
  return *loaded;
}

}  // namespace spool::detail
