// Finding and loading the CUDA module. NVIDIA's libraries take 100 ms and 200 MB to load, so
// nothing is loaded until a GPU is asked for, and the module not unless the driver reports one.
#include <dlfcn.h>

#include <atomic>
#include <filesystem>
#include <mutex>
#include <optional>

#include <spool/build_id.h>
#include <spool/core/backend.h>
#include <spool/core/check.h>
#include <spool/core/fork.h>
#include <spool/core/library_path.h>
#include <spool/core/op_scope.h>

namespace spool {
namespace detail {
namespace {

struct Module {
  const Backend* backend = nullptr;
  int device_count = 0;
  bool is_emulated = false;
  std::string why_absent = {};
};

constinit ForkSafeMutex loading;
std::atomic<const Module*> loaded = nullptr;

/// Throws if the file cannot be used.
Module open_module(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail<DeviceError>("the CUDA module cannot be loaded: {}", dlerror());
  const auto* entry = static_cast<const ModuleEntry*>(dlsym(library, "spool_cuda_module"));
  if (entry == nullptr) fail<DeviceError>("{} is not spool's CUDA module", path);
  if (std::string_view(entry->build_id) != SPOOL_BUILD_ID) {
    fail<DeviceError>("the CUDA module {} is from another build of spool; install both together",
                      path);
  }
  const Backend& table = entry->backend();
  return {.backend = &table,
          .device_count = table.runtime.device_count(),
          .is_emulated = entry->is_emulated};
}

/// Why the driver offers no GPU, if it does not.
std::optional<std::string> probe_driver() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (driver == nullptr) return "no NVIDIA driver is installed (libcuda.so.1 was not found)";
  auto* const initialise = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  if (initialise == nullptr) return "libcuda.so.1 is not NVIDIA's driver";
  if (const int status = initialise(0); status != 0) {
    return fmt::format("the NVIDIA driver found no usable GPU (cuInit returned {})", status);
  }
  return std::nullopt;
}

Module find_module() {
  if (const auto reason = probe_driver()) return {.why_absent = *reason};
  const std::string path = path_beside_library("libspool_cuda.so");
  if (!std::filesystem::exists(path)) {
    return {.why_absent = fmt::format("spool was built without CUDA ({} does not exist)", path)};
  }
  return open_module(path);
}

const Module& cuda_module() {
  if (loaded == nullptr) {
    const std::lock_guard lock(loading);
    if (loaded == nullptr) loaded = new Module(find_module());
  }
  return *loaded;
}

}  // namespace

const Backend& cuda_backend(Device device) {
  const Module& cuda = cuda_module();
  if (cuda.backend == nullptr) {
    fail<DeviceError>("{} is not available: {}", device, cuda.why_absent);
  }
  if (device.index() >= cuda.device_count) {
    fail<DeviceError>("{} is not available: the number of GPUs is {}", device, cuda.device_count);
  }
  if (Tracer* listener = tracer()) listener->use_gpu(device);
  return *cuda.backend;
}

void load_cuda_module(const std::string& path) {
  const std::lock_guard lock(loading);
  if (loaded != nullptr) fail<DeviceError>("load_cuda_module: CUDA has already been used");
  loaded = new Module(open_module(path));
}

}  // namespace detail

int cuda_device_count() { return detail::cuda_module().device_count; }

Device Device::best() {
  const detail::Module& found = detail::cuda_module();
  return found.device_count > 0 && !found.is_emulated ? cuda() : cpu();
}

}  // namespace spool
