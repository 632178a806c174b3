#pragma once

#include <nlohmann/json.hpp>
#include <sys/wait.h>

#include "io/safetensors.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/trial.hpp"

// Runs the command, which is built beside this program, as a user does.

namespace tileweft::test {

struct Outcome {
  int status;
  std::string out;
  std::string error;

  [[nodiscard]] nlohmann::json json() const { return nlohmann::json::parse(out); }
};

/// In `directory`, after the shell commands in `prelude`.
inline Outcome run(const Scratch& directory, const std::string& arguments, const std::string& prelude = "") {
  const Scratch logs;
  const auto program = std::filesystem::canonical("/proc/self/exe").parent_path() / "tileweft";
  const std::string line = fmt::format("cd '{}' && {} '{}' {} >'{}' 2>'{}'", directory.path(""), prelude,
                                       program.string(), arguments, logs.path("out"), logs.path("error"));
  const int status = std::system(line.c_str());  // NOLINT(bugprone-command-processor,concurrency-mt-unsafe)
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, logs.read("out"), logs.read("error")};
}

inline std::string on(Device device) { return device.is_cuda() ? " --device cuda:0" : " --device cpu"; }

inline void write(const Scratch& directory, const std::string& file, const std::map<std::string, Array>& arrays) {
  std::map<std::string, ConstTensor> tensors;
  for (const auto& [name, array] : arrays) tensors.emplace(name, array.view());
  detail::write_safetensors(directory.path(file), tensors);
}

}  // namespace tileweft::test
