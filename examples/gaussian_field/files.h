// The files that an example on a grid reads and writes.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

struct GridFiles {
  std::string picture;
  std::optional<std::string> data = std::nullopt;
  std::vector<double> missing = {};
  std::optional<std::string> posterior = std::nullopt;

  /// Returns the option --data.
  CLI::Option* add_options(CLI::App& app) {
    CLI::Option* given = app.add_option(
        "--data", data, "An npy grid with NaN for missing cells; by default one is drawn");
    app.add_option("--missing", missing,
                   "Values that mark missing cells too, such as -9999; nan says that no other does")
        ->delimiter(',')
        ->needs(given);
    app.add_option("--picture", picture, "The PNG to write");
    app.add_option("--posterior", posterior,
                   "An npy file for the posterior's mean and deviation, [2, rows, columns]");
    return given;
  }

  /// A mistake in an output's name should show before the fit, and not cost the input.
  void check_outputs() const {
    namespace fs = std::filesystem;
    for (const std::string& path : {picture, posterior.value_or(picture)}) {
      if (!fs::is_directory(fs::absolute(path).parent_path()) || fs::is_directory(path)) {
        throw std::runtime_error("cannot write " + path + ": it is a folder, or is not in one");
      }
      std::error_code absent;
      if (data && fs::equivalent(path, *data, absent)) {
        throw std::runtime_error("cannot write " + path + ": it is the --data file");
      }
    }
    if (posterior && fs::weakly_canonical(fs::absolute(picture)) ==
                         fs::weakly_canonical(fs::absolute(*posterior))) {
      throw std::runtime_error("--picture and --posterior both name " + picture);
    }
  }
};
