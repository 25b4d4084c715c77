#include <spool/core/cpu/onednn.h>

#include <dnnl.h>

#include <spool/core/allocator.h>
#include <spool/core/check.h>
#include <spool/core/cpu/loaded_library.h>
#include <spool/core/cpu/system_memory.h>

namespace spool::detail::cpu {
namespace {

/// oneDNN keeps its generated kernels in static objects, which it makes on first use. They would be
/// destroyed before the program's own, and under threads that are still running them.
[[gnu::constructor]] void keep_onednn_alive() { LoadedLibrary(dnnl_sgemm).keep_alive_at_exit(); }

}  // namespace

OneDnnCall::OneDnnCall() {
  constexpr std::int64_t working_room = std::int64_t{32} << 20;
  if (address_space_limit() && !make_room_to_map(working_room)) {
    fail<OutOfMemory>("oneDNN needs {} bytes to work in, which the address-space limit refuses",
                      working_room);
  }
}

}  // namespace spool::detail::cpu
