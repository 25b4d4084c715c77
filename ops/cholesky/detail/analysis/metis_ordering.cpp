// METIS handles its errors by raising SIGABRT or SIGTERM, for which it installs handlers that jump
// out of the call, and it draws from the C library's `rand`. Handlers and `rand` belong to the
// whole process, so METIS's calls of them are redirected to stand-ins that belong to one ordering.
#include <spool/ops/cholesky/detail/analysis/metis_ordering.h>

#include <dlfcn.h>
#include <metis.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <utility>

#include <spool/core/check.h>
#include <spool/core/cpu/loaded_library.h>
#include <spool/core/fork.h>

namespace spool::detail {
namespace {

/// The signal handlers and the random state of the ordering on this thread, while it lives.
struct MetisSandbox {
  MetisSandbox() {
    initstate_r(1, random_bytes.data(), random_bytes.size(), &random);
    current = this;
  }
  MetisSandbox(const MetisSandbox&) = delete;
  MetisSandbox& operator=(const MetisSandbox&) = delete;
  ~MetisSandbox() { current = nullptr; }

  static constinit inline thread_local MetisSandbox* current = nullptr;
  std::array<sighandler_t, NSIG> handlers{};
  random_data random{};
  /// With this size, the numbers are those that `rand` gives.
  alignas(std::int32_t) std::array<char, 128> random_bytes{};
};

// The program's own calls of METIS come here too, and are passed on.

template <sighandler_t (*original)(int, sighandler_t)>
sighandler_t sandboxed_signal(int number, sighandler_t handler) {
  MetisSandbox* const sandbox = MetisSandbox::current;
  if (sandbox == nullptr) return original(number, handler);
  return std::exchange(sandbox->handlers[number], handler);
}

int sandboxed_raise(int number) {
  const MetisSandbox* const sandbox = MetisSandbox::current;
  if (sandbox == nullptr || sandbox->handlers[number] == nullptr) return std::raise(number);
  sandbox->handlers[number](number);
  return 0;
}

void sandboxed_srand(unsigned seed) {
  MetisSandbox* const sandbox = MetisSandbox::current;
  if (sandbox == nullptr) return std::srand(seed);
  srandom_r(seed, &sandbox->random);
}

int sandboxed_rand() {
  MetisSandbox* const sandbox = MetisSandbox::current;
  if (sandbox == nullptr) return std::rand();
  std::int32_t value = 0;
  random_r(&sandbox->random, &value);
  return value;
}

/// A build of METIS with a generator of its own keeps one state for all threads.
constinit bool draws_from_sandbox = false;
constinit ForkSafeMutex shared_generator_mutex;

[[gnu::constructor]] void redirect_metis() {
  // The calls are in GKlib, which is either part of METIS or a library beside it.
  void* const in_gklib = dlsym(RTLD_DEFAULT, "gk_sigtrap");
  for (void* const function : {reinterpret_cast<void*>(METIS_NodeND), in_gklib}) {
    const cpu::LoadedLibrary library(function);
    library.redirect("signal", sandboxed_signal<signal>);
    library.redirect("__sysv_signal", sandboxed_signal<sysv_signal>);
    library.redirect("raise", sandboxed_raise);
    library.redirect("srand", sandboxed_srand);
    draws_from_sandbox |= library.redirect("rand", sandboxed_rand);
  }
}

}  // namespace

bool fits_metis(const Graph& graph) {
  return graph.starts.back() <= std::numeric_limits<idx_t>::max();
}

Indices metis_ordering(const Graph& graph) {
  if (!fits_metis(graph)) {
    fail("cholesky: the matrix has {} entries off its diagonal, too many for METIS; use AMD",
         graph.starts.back());
  }
  idx_t size = graph.size();
  std::vector<idx_t> starts(graph.starts.begin(), graph.starts.end());
  std::vector<idx_t> neighbours(graph.neighbours.begin(), graph.neighbours.end());
  std::vector<idx_t> permutation(size);
  std::vector<idx_t> inverse(size);
  std::unique_lock lock(shared_generator_mutex, std::defer_lock);
  if (!draws_from_sandbox) lock.lock();
  MetisSandbox sandbox;
  const int status = METIS_NodeND(&size, starts.data(), neighbours.data(), nullptr, nullptr,
                                  permutation.data(), inverse.data());
  if (status == METIS_ERROR_MEMORY) fail<OutOfMemory>("cholesky: METIS ran out of memory");
  if (status != METIS_OK) fail<Error>("cholesky: METIS failed with status {}", status);
  return {permutation.begin(), permutation.end()};
}

}  // namespace spool::detail
