# Parsing the standard library is half the time that most of our files take to compile. The lint
# preset turns these headers off, and so notices a missing #include.

set(SPOOL_STANDARD_HEADERS
  <algorithm> <array> <atomic> <cmath> <functional> <map> <memory> <numeric> <optional> <span>
  <string> <vector>)
