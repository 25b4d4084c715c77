#pragma once

#include <spool/core/tensor.h>

#include <string>
#include <vector>

/// The grid in an npy file, as float64 [rows, columns] with NaN in the cells that held NaN or one
/// of the `missing` values. Throws if another value looks like a no-data marker, unless NaN is
/// among `missing`.
spool::Tensor read_grid(const std::string& path, const std::vector<double>& missing);
