// Shows that spool_conformance fails what README.md says must fail.

#include <fmt/format.h>
#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>

#include <spool/io/safetensors.h>
#include <spool/ops/create/create.h>

#include "support/testing.h"

namespace spool {
namespace {

namespace fs = std::filesystem;

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

/// A concat of one input, which passes until a test spoils it.
struct Planted {
  TensorMap tensors = {{"in.x0", tensor<double>({1, inf, nan, 0})},
                       {"out.y", tensor<double>({1.0015, inf, nan, -0.0})},
                       {"cotangent.y", tensor<double>({1, 2, 3, 4})},
                       {"grad.x0", tensor<double>({1, 2, 3, 4})}};
  Metadata metadata = {{"op", "concat"},
                       {"attrs", R"({"axis": 0, "count": 1})"},
                       {"rtol", "0.001"},
                       {"atol", "1e-03"},
                       {"complex", "[]"}};
};

struct Outcome {
  int status = 0;
  std::string output;

  bool says(std::string_view text) const { return output.find(text) != std::string::npos; }
};

class CaseFolder {
 public:
  CaseFolder() { REQUIRE(mkdtemp(path_.data()) != nullptr); }
  CaseFolder(const CaseFolder&) = delete;
  CaseFolder& operator=(const CaseFolder&) = delete;
  ~CaseFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  std::string file(std::string_view name) const { return fs::path(path_) / name; }
  void add(const Planted& planted) const {
    save_safetensors(file("concat-000.safetensors"), planted.tensors,
                     {.metadata = planted.metadata});
  }

  Outcome run(std::string_view arguments = "") const {
    const fs::path runner =
        fs::read_symlink("/proc/self/exe").replace_filename("spool_conformance");
    const std::string command = fmt::format(SPOOL_LAUNCHER " '{}' '{}'{} >'{}' 2>&1",
                                            runner.string(), path_, arguments, file("log"));
    const int status = std::system(command.c_str());
    REQUIRE(WIFEXITED(status));
    Outcome outcome{WEXITSTATUS(status), ""};
    std::getline(std::ifstream(file("log")), outcome.output, '\0');
    return outcome;
  }

 private:
  std::string path_ = fs::temp_directory_path() / "spool_cases.XXXXXX";
};

Outcome outcome_of(const Planted& planted) {
  const CaseFolder folder;
  folder.add(planted);
  return folder.run();
}

void check_passes(const Planted& planted) {
  const Outcome outcome = outcome_of(planted);
  CHECK(outcome.output == "1 passed, 0 failed\n");
  CHECK(outcome.status == 0);
}

void check_fails(const Planted& planted, std::string_view cause) {
  const Outcome outcome = outcome_of(planted);
  CAPTURE(cause, outcome.output);
  CHECK(outcome.says(cause));
  CHECK(outcome.output.ends_with("\n0 passed, 1 failed\n"));
  CHECK(outcome.status == 1);
}

Planted with(const std::string& name, const Tensor& value) {
  Planted planted;
  planted.tensors[name] = value;
  return planted;
}

TEST_CASE("the runner compares values, shapes and dtypes") {
  check_passes({});
  check_fails(with("out.y", tensor<double>({1.0025, inf, nan, 0})), "out.y is 1 at [0]");
  check_fails(with("out.y", tensor<double>({1, -inf, nan, 0})), "at [1], expected -inf");
  check_fails(with("out.y", tensor<double>({1, inf, 0, 0})), "is nan at [2]");
  check_fails(with("out.y", tensor<double>({1, inf, nan, nan})), "at [3], expected nan");
  check_fails(with("out.y", tensor<double>({1, inf, nan, 0}, {1, 4})), "expected float64 [1, 4]");
  check_fails(with("out.y", zeros({4})), "expected float32 [4]");
  check_fails(with("out.z", zeros({4})), "no output z");
  check_fails(with("grad.x0", tensor<double>({1, 2, 3, 5})), "grad.x0 is 4 at [3]");
}

TEST_CASE("the runner gives integers no tolerance, and complex numbers one on the modulus") {
  Planted planted;
  constexpr std::int64_t large = std::int64_t{1} << 60;
  planted.tensors = {{"in.x0", tensor({large})}, {"out.y", tensor({large + 1})}};
  check_fails(planted, "out.y is");

  planted.metadata["complex"] = R"(["in.x0", "out.y"])";
  planted.tensors = {{"in.x0", zeros({1, 2})}, {"out.y", full({1, 2}, 0.0006)}};
  check_passes(planted);
  planted.tensors["out.y"] = full({1, 2}, 0.0009);
  check_fails(planted, "out.y is 0+0i");
}

TEST_CASE("only spool's own error counts as a refusal") {
  Planted planted;
  planted.tensors = {{"in.x0", zeros({2})}};
  planted.metadata["error"] = "planted";
  check_fails(planted, "must be refused: planted");
  planted.metadata["attrs"] = R"({"axis": 1, "count": 1})";
  check_passes(planted);
  planted.metadata["attrs"] = R"({"axis": 0, "count": 2})";
  check_fails(planted, "no tensor in.x1");
  planted.metadata["attrs"] = R"({"count": 1})";
  check_fails(planted, "axis");
  planted.metadata["op"] = "unheard_of";
  check_fails(planted, "not implemented");
}

TEST_CASE("a case that cannot be read fails, and the others still run") {
  Planted planted;
  planted.tensors.erase("out.y");
  check_fails(planted, "neither an output nor an error");
  planted = {};
  planted.metadata["rtol"] = "inf";
  check_fails(planted, "rtol is not a finite number");

  const CaseFolder folder;
  folder.add({});
  std::ofstream(folder.file("avg_pool-000.safetensors")) << "not a case";
  const Outcome outcome = folder.run();
  CHECK(outcome.says("avg_pool-000.safetensors: the case cannot be read"));
  CHECK(outcome.says("1 passed, 1 failed"));
  CHECK(outcome.status == 1);
}

TEST_CASE("having no cases to run is an error") {
  const CaseFolder folder;
  CHECK(folder.run().status != 0);
  CHECK(folder.run("/missing").status != 0);
  folder.add({});
  CHECK(folder.run(" --ops concat").status == 0);
  const Outcome outcome = folder.run(" --ops concat,conv");
  CHECK(outcome.says("no cases of conv"));
  CHECK(outcome.status != 0);
}

}  // namespace
}  // namespace spool
