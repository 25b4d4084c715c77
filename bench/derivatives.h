// The rows for second derivatives, whose cost is given in spool's own first derivatives.
#pragma once

#include <vector>

#include <spool/core/device.h>

#include "result.h"

namespace bench {

std::vector<Job> derivative_rows(spool::Device device, int repeats);

}  // namespace bench
