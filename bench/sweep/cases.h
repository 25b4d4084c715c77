// The sweep: many small cases, one op each, that look for sizes and layouts where spool is slow.
#pragma once

#include <filesystem>
#include <vector>

#include "../sides.h"

namespace bench {

/// A job for each case in a file such as cases.txt, which describes the format. The jobs refer to
/// `sides`. Cases that are for the CPU only are left out on any other device.
std::vector<Job> read_cases(const std::filesystem::path& path, spool::Device device, Sides& sides,
                            int repeats);

/// One dense case, with no choices in its text.
Row row_of_case(const std::string& text);

}  // namespace bench
