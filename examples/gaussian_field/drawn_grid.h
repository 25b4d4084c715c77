// The grid that an example draws for itself when it is given no data.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <string>

struct DrawnGrid {
  std::int64_t size;
  double observed;
  std::uint64_t seed = 1;

  /// None of the options goes with `data`. `values` is the help's word for what the cells hold.
  void add_options(CLI::App& app, CLI::Option* data, const std::string& values) {
    app.add_option("--size", size, "The side of the grid that is drawn")
        ->check(CLI::Range(2, 40000))
        ->excludes(data);
    app.add_option("--observed", observed, "The share of its cells that are observed")
        ->check(CLI::Range(0.0, 1.0))
        ->excludes(data);
    app.add_option("--seed", seed, "Decides the field and the " + values)->excludes(data);
  }
};
