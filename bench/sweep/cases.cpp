#include "cases.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <fstream>
#include <limits>

#include <spool/autograd/convert.h>
#include <spool/ops/create/random.h>
#include <spool/ops/elementwise/arithmetic.h>

#include "../cholesky_rows.h"
#include "../job_rows.h"
#include "../measure.h"
#include "ops.h"
#include "tasks.h"
#include "words.h"

namespace bench {
namespace {

using spool::Tensor;

/// "a|b x=1|2" gives "a x=1", "a x=2", "b x=1" and "b x=2". The choice "-" leaves a word out.
std::vector<Words> expand(const std::string& line) {
  std::vector<Words> cases(1);
  for (const std::string& word : split(line, ' ')) {
    const std::string key = word.substr(0, word.find('=') + 1);
    std::vector<Words> longer;
    for (const Words& start : cases) {
      for (const std::string& choice : split(word.substr(key.size()), '|')) {
        longer.push_back(start);
        if (choice != "-") longer.back().push_back(key + choice);
      }
    }
    cases = std::move(longer);
  }
  return cases;
}

Tensor draw(const OperandText& operand) {
  const spool::Shape& shape = operand.shape;
  if (const auto limit = operand.tag("index")) {
    return astype(spool::randint(0, std::stoll(*limit), shape), spool::DType::float32);
  }
  if (operand.tag("bool") || operand.tag("binary"))
    return astype(spool::rand(shape) < 0.5, spool::DType::float32);
  if (operand.tag("unit")) return spool::rand(shape) * 0.9 + 0.05;
  if (operand.tag("masked")) {
    const Tensor is_hidden = spool::arange(shape.back()) > spool::randint(0, shape.back(), shape);
    return where(is_hidden, -std::numeric_limits<double>::infinity(), spool::randn(shape));
  }
  return spool::randn(shape);
}

double tolerance_of(const Setup& setup) {
  const auto has = [&](const std::string& dtype) {
    return setup.is("dtype", dtype) || setup.is("to", dtype) || setup.is("autocast", dtype);
  };
  if (!setup.text("tolerance").empty()) return number_of(setup, "tolerance");
  if (has("bfloat16")) return 2e-2;
  return has("float16") ? 4e-3 : 2e-5;
}

/// An op or a task, with its operands.
Row row_with_operands(const Words& words) {
  Words operands;
  Words settings;
  for (auto word = words.begin() + 1; word != words.end(); ++word) {
    (word->find('=') == word->npos ? operands : settings).push_back(*word);
  }
  const Task* const task = task_named(words[0]);
  const std::string setup =
      fmt::format("{} op={} operands={} {}", task != nullptr ? "task keep=on" : "sweep", words[0],
                  fmt::join(operands, ";"), fmt::join(settings, " "));
  std::int64_t elements = 0;
  for (const std::string& operand : operands) elements += OperandText(operand).shape.numel();
  const auto inputs = [=] {
    Tensors tensors;
    for (const std::string& operand : operands) tensors.push_back(draw(OperandText(operand)));
    if (task == nullptr) tensors.push_back(spool::randn(result_shape(Setup(setup), tensors)));
    return tensors;
  };
  Variants peers = task != nullptr ? task->peers : Variants{"torch"};
  if (elements < (1 << 17)) peers.push_back(peers[0] + " threads=1");
  return {.name = words[0],
          .setup = setup,
          .inputs = inputs,
          .peers = peers,
          .tolerance = tolerance_of(Setup(setup))};
}

Row sweep_row(const Words& words, spool::Device device) {
  const std::string name = fmt::to_string(fmt::join(words, " "));
  const Setup setup(name);
  Row row;
  if (setup.workload() == "cholesky") {
    row = cholesky_case(setup, device);
  } else if (setup.workload() == "minibatch") {
    row = minibatch_row(setup.text("model"), required(setup, "nodes"));
  } else {
    const std::optional<Row> resized = resized_row(setup);
    row = resized ? *resized : row_with_operands(words);
    row.sample_seconds = 0.004;
  }
  row.name = name;
  row.target = 0.9;
  return row;
}

bool is_for_cpu(const std::string& name) {
  return name == "minibatch" || task_named(name) != nullptr;
}

}  // namespace

Row row_of_case(const std::string& text) { return row_with_operands(split(text, ' ')); }

std::vector<Job> read_cases(const std::filesystem::path& path, spool::Device device, Sides& sides,
                            int repeats) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  std::vector<Job> jobs;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    try {
      for (const Words& words : expand(line.substr(0, line.find_first_of("#\r")))) {
        if (words.empty() || (!device.is_cpu() && is_for_cpu(words[0]))) continue;
        jobs.push_back(job_of(sweep_row(words, device), device, sides, repeats));
      }
    } catch (const std::exception& error) {
      throw std::runtime_error(fmt::format("{}:{}: {}", path.string(), number, error.what()));
    }
  }
  return jobs;
}

}  // namespace bench
