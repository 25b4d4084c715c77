#pragma once

#include <cmath>

#include <spool/core/portable.h>

namespace spool::detail::cells {

using std::tanh;

#include <spool/ops/recurrent/detail/cells-inl.h>

}  // namespace spool::detail::cells
