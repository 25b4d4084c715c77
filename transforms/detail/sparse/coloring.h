// Colouring a pattern, so that the columns of one colour can share a pass: their sum still shows
// each entry that is wanted from them on its own. Every entry is read directly, with no
// subtraction.
#pragma once

#include <cstdint>
#include <vector>

#include <spool/transforms/detail/sparse/index_lists.h>

namespace spool::detail {

struct Coloring {
  /// For a row or column that takes part in no pass.
  static constexpr std::int32_t none = -1;

  std::vector<std::int32_t> colors;
  std::int32_t count = 0;
};

/// For a symmetric pattern: a restricted star colouring, by Powell and Toint's direct method.
/// Entry (i, j), where j has the lower colour or is i, is row i of the pass for j's colour. So a
/// few dense rows cost one colour each.
Coloring color_symmetric(const IndexLists& pattern);

/// An entry is read from its row's backward pass if the row has a colour, and otherwise from its
/// column's forward pass.
struct Bicoloring {
  Coloring rows;
  Coloring columns;
};

/// Curtis, Powell and Reid's colouring, in whichever direction looks cheaper. If there are both
/// dense rows and dense columns, the dense rows go backward and the others forward.
Bicoloring color_unsymmetric(const IndexLists& pattern, bool can_go_forward);

}  // namespace spool::detail
