// Dynamic shared memory, and the asynchronous copies into shared memory.
#pragma once

#include <cstddef>

namespace emulator {

/// Prepares for a launch that asked for this many bytes.
void reset_shared_memory(size_t bytes);

/// Whether the running thread has copies that it has not waited for.
bool has_unfinished_copies();
/// For a launch that was abandoned.
void drop_unfinished_copies();

}  // namespace emulator
