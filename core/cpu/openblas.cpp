// OpenBLAS is opened with dlopen instead of being linked. As it loads it maps a buffer for each
// core, which under an address-space limit would hang every program before `main`.
#include <spool/core/cpu/openblas.h>

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include <spool/core/allocator.h>
#include <spool/core/check.h>
#include <spool/core/cpu/loaded_library.h>
#include <spool/core/cpu/system_memory.h>

namespace spool::detail::cpu {
namespace {

/// The largest BUFFER_SIZE of its usual builds, and a little more.
constexpr std::int64_t buffer_bytes = std::int64_t{129} << 20;
/// The library itself and the Fortran runtime.
constexpr std::int64_t code_bytes = std::int64_t{64} << 20;

template <class Function>
Function* find(void* library, const std::string& name) {
  void* const address = dlsym(library, name.c_str());
  if (address == nullptr) fail<Error>("{} has no function {}", SPOOL_OPENBLAS_NAME, name);
  return reinterpret_cast<Function*>(address);
}

template <class T>
BlasRoutines<T> find_routines(void* library) {
  const std::string letter(1, "sdcz"[blas_index<T>]);
  const auto bind = [&]<class Function>(Function*& routine, const std::string& name) {
    routine = find<Function>(library, name);
  };
  BlasRoutines<T> routines{};
  bind(routines.gemm, "cblas_" + letter + "gemm");
  bind(routines.trsm, "cblas_" + letter + "trsm");
  bind(routines.potrf, letter + "potrf_");
  return routines;
}

/// A semaphore that counts the buffers which OpenBLAS has mapped and no call of ours is using. A
/// call takes the first free entry in OpenBLAS's table, and an entry stays mapped once it is.
class Buffers {
 public:
  /// `is_new` says that nothing else has used the library.
  Buffers(void* library, bool is_new)
      : allocate_(find<void*(int)>(library, "blas_memory_alloc")),
        free_(find<void(void*)>(library, "blas_memory_free")) {
    // The table has two entries for each of MAX_THREADS, and half may serve OpenBLAS's own threads.
    const char* field =
        std::strstr(find<char*()>(library, "openblas_get_config")(), "MAX_THREADS=");
    if (field != nullptr) {
      const long useful = std::max(64L, sysconf(_SC_NPROCESSORS_CONF));
      most_ = std::clamp(std::strtol(std::strchr(field, '=') + 1, nullptr, 10), 1L, useful);
    }
    if (is_new && find<int()>(library, "openblas_get_parallel")() == OPENBLAS_OPENMP) {
      // This frees the buffers of its own threads, until somebody wants those threads.
      idle_ = mapped_ = find<int()>(library, "openblas_get_num_threads")();
      find<int()>(library, "blas_thread_shutdown_")();
    }
  }

  void acquire() {
    if (try_acquire()) return;
    const std::lock_guard first_in_line(mutex_);
    if (!try_acquire() && !add_buffers()) wait_and_acquire();
  }

  void release() { ++idle_; }

 private:
  bool try_acquire() {
    int idle = idle_;
    while (idle > 0 && !idle_.compare_exchange_weak(idle, idle - 1)) {
    }
    return idle > 0;
  }

  void wait_and_acquire() {
    while (!try_acquire()) std::this_thread::yield();
  }

  /// Maps more buffers, and acquires one. Holding more than are mapped forces new ones. Calls under
  /// way are waited for, since their buffers and these together could overrun the table. The count
  /// doubles, so that this is rare, unless addresses are scarce.
  bool add_buffers() {
    if (mapped_ == 0 && !make_room_to_map(buffer_bytes)) {
      fail<OutOfMemory>("there is no room for OpenBLAS's buffer of {} bytes", buffer_bytes);
    }
    if (mapped_ >= most_) return false;
    const int count =
        mapped_ == 0 || address_space_limit() ? mapped_ + 1 : std::min<int>(2 * mapped_, most_);
    // At worst they are all new, as the program's own calls may be using the others.
    if (!can_map(count * buffer_bytes)) return false;
    std::vector<void*> buffers(count);
    for (int held = 0; held < mapped_; ++held) wait_and_acquire();
    for (void*& buffer : buffers) buffer = allocate_(0);
    for (void* buffer : buffers) free_(buffer);
    mapped_ = count;
    idle_ += count - 1;
    return true;
  }

  void* (*allocate_)(int);
  void (*free_)(void*);
  long most_ = 1;
  std::atomic<int> idle_ = 0;
  std::mutex mutex_;  ///< Guards mapped_.
  int mapped_ = 0;
};

struct OpenBlas {
  OpenBlas(void* library, bool is_new)
      : routines(find_routines<float>(library), find_routines<double>(library),
                 find_routines<Complex<float>>(library), find_routines<Complex<double>>(library)),
        buffers(library, is_new) {
    // Its finaliser unmaps the buffers, in which other threads may be computing.
    LoadedLibrary(std::get<0>(routines).gemm).skip_finalisers();
  }

  std::tuple<BlasRoutines<float>, BlasRoutines<double>, BlasRoutines<Complex<float>>,
             BlasRoutines<Complex<double>>>
      routines;
  Buffers buffers;
};

/// At most how many buffers OpenBLAS maps as it loads.
std::int64_t buffers_at_load() {
  const std::int64_t cores = sysconf(_SC_NPROCESSORS_CONF);
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const std::int64_t asked = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
  return asked > 0 ? std::min(asked, cores) : cores;
}

/// The search, the scope and the sharing of a copy that is there already are those of a library
/// that is linked.
OpenBlas* open_openblas() {
  constexpr int mode = RTLD_LAZY | RTLD_GLOBAL;
  if (void* library = dlopen(SPOOL_OPENBLAS_NAME, mode | RTLD_NOLOAD)) {
    return new OpenBlas(library, false);
  }
  const std::int64_t bytes = code_bytes + buffers_at_load() * buffer_bytes;
  if (!make_room_to_map(bytes)) {
    fail<OutOfMemory>(
        "there is no room to load OpenBLAS, which maps up to {} bytes; it needs less with a lower "
        "OMP_NUM_THREADS",
        bytes);
  }
  void* library = dlopen(SPOOL_OPENBLAS_NAME, mode);
  // A sanitizer makes the call on our behalf, and so without our RUNPATH.
  if (library == nullptr) library = dlopen(SPOOL_OPENBLAS_FOLDER "/" SPOOL_OPENBLAS_NAME, mode);
  if (library == nullptr) fail<Error>("OpenBLAS cannot be loaded: {}", dlerror());
  return new OpenBlas(library, true);
}

OpenBlas& openblas() {
  static OpenBlas& instance = *open_openblas();
  return instance;
}

/// With no limit it is loaded at the start, where a program can find its functions as if it were
/// linked. That is also safer than on a worker thread, whose caller may hold the loader's lock, and
/// its buffers are mapped before any limit is set.
[[gnu::constructor]] void load_unless_limited() {
  try {
    if (!address_space_limit()) openblas();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first call reports it.
  }
}

}  // namespace

template <class T>
BlasCall<T>::BlasCall() : routines_(&std::get<BlasRoutines<T>>(openblas().routines)) {
  openblas().buffers.acquire();
}

template <class T>
BlasCall<T>::~BlasCall() {  // NOLINT(bugprone-exception-escape): the library is open by now.

  openblas().buffers.release();
}

template class BlasCall<float>;
template class BlasCall<double>;
template class BlasCall<Complex<float>>;
template class BlasCall<Complex<double>>;

}  // namespace spool::detail::cpu
