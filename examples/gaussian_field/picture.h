// Grids of numbers as a PNG.
#pragma once

#include <spool/core/tensor.h>

#include <string>
#include <vector>

/// Colours run from dark blue at `low` to yellow at `high`. NaN is left white.
struct Panel {
  std::string title;
  spool::Tensor grid;
  double low;
  double high;
};

/// A panel of standard deviations, whose few largest do not use up the colours.
Panel deviation_panel(std::string title, const spool::Tensor& grid);

/// Draws grids of one shape side by side, each below its title and above a numbered colour bar.
void write_picture(const std::string& path, const std::vector<Panel>& panels);
