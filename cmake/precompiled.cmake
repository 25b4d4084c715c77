# Parsing the standard library is half the time that most of our files take to compile. The lint
# preset turns these headers off, and so notices a missing #include.

set(SPOOL_STANDARD_HEADERS
  <algorithm> <array> <atomic> <cmath> <functional> <map> <memory> <numeric> <optional> <span>
  <string> <vector>)

# The other arguments are those of target_precompile_headers.
function(spool_precompile target)
  target_precompile_headers(${target} ${ARGN})
  # Without this, ccache cannot tell which precompiled header GCC has used.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
endfunction()
