#include "tools/cli/comm/spawn.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "runtime/fail.hpp"
#include "tools/cli/commands.hpp"

namespace tileweft::cli {
namespace {

using namespace std::chrono_literals;

pid_t spawn(std::span<char*> arguments, std::vector<std::string> settings) {
  std::vector<char*> words(arguments.begin(), arguments.end());
  words.push_back(nullptr);
  // The first of two with one name is the one that counts.
  std::vector<char*> environment;
  environment.reserve(settings.size());
  for (std::string& setting : settings) environment.push_back(setting.data());
  for (char* const* inherited = environ; *inherited != nullptr; ++inherited) environment.push_back(*inherited);
  environment.push_back(nullptr);

  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) detail::fail(ErrorKind::world_failed, "cannot start a process for each rank");
  if (child > 0) return child;
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent)
    ::execve("/proc/self/exe", words.data(), environment.data());
  ::_exit(exit_failed);
}

}  // namespace

int spawn_ranks(int ranks, std::span<char*> arguments) {
  std::random_device entropy;
  const std::string job = fmt::format("TILEWEFT_JOB={}-{:x}{:x}", ::getpid(), entropy(), entropy());
  std::map<pid_t, int> running;
  for (int rank = 0; rank < ranks; ++rank)
    running[spawn(arguments,
                  {job, fmt::format("TILEWEFT_RANK={}", rank), fmt::format("TILEWEFT_WORLD_SIZE={}", ranks)})] = rank;

  // Once one has failed, the rest have a moment to say what they saw. A stopped one would never end.
  int result = exit_verified;
  std::optional<std::chrono::steady_clock::time_point> deadline;
  while (!running.empty() && (!deadline || std::chrono::steady_clock::now() < *deadline)) {
    int status = 0;
    const pid_t ended = ::waitpid(-1, &status, deadline ? WNOHANG : 0);
    if (ended < 0 && errno != EINTR) detail::fail(ErrorKind::world_failed, "cannot wait for the ranks' processes");
    if (!running.contains(ended)) {
      std::this_thread::sleep_for(10ms);
      continue;
    }
    if (WIFSIGNALED(status))
      fmt::print(stderr, "tileweft: rank {} was ended by signal {}\n", running[ended], WTERMSIG(status));
    running.erase(ended);
    if (status == 0 || deadline) continue;
    result = WIFEXITED(status) ? WEXITSTATUS(status) : exit_failed;
    deadline = std::chrono::steady_clock::now() + 3s;
  }
  for (const auto& [process, rank] : running) ::kill(process, SIGKILL);
  return result;
}

}  // namespace tileweft::cli
