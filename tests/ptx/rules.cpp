#include "tests/ptx/rules.hpp"

#include <algorithm>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string_view>

namespace tileweft::test {
namespace {

struct Instruction {
  std::string text;  ///< Without its predicate.
  bool predicated;

  [[nodiscard]] bool is(std::string_view prefix) const { return text.starts_with(prefix); }
  [[nodiscard]] bool has(std::string_view part) const { return text.find(part) != std::string::npos; }
};

using Test = std::function<bool(const Instruction&)>;

class ControlFlow {
 public:
  explicit ControlFlow(const std::string& kernel) {
    std::istringstream lines(kernel);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream statements(line.substr(0, line.find("//")));
      for (std::string statement; std::getline(statements, statement, ';');) add(statement);
    }
  }

  [[nodiscard]] bool any(const Test& test) const { return std::ranges::any_of(code_, test); }

  /// Whether a thread can go from `from` to `to` without passing `between`. A predicated `between` instruction may not
  /// run, so it does not count.
  [[nodiscard]] bool has_path(const Test& from, const Test& to, const Test& between) const {
    std::vector<bool> seen(code_.size());
    std::vector<std::size_t> frontier;
    for (std::size_t at = 0; at < code_.size(); ++at) {
      if (from(code_[at])) add_successors(at, frontier);
    }
    while (!frontier.empty()) {
      const std::size_t at = frontier.back();
      frontier.pop_back();
      if (at >= code_.size() || seen[at] || (between(code_[at]) && !code_[at].predicated)) continue;
      if (to(code_[at])) return true;
      seen[at] = true;
      add_successors(at, frontier);
    }
    return false;
  }

 private:
  void add(const std::string& statement) {
    Instruction instruction{.text = {}, .predicated = false};
    std::istringstream words(statement);
    for (std::string word; words >> word;) {
      if (!instruction.text.empty()) {
        instruction.text += " " + word;
      } else if (word.ends_with(':')) {
        labels_.emplace(word.substr(0, word.size() - 1), code_.size());
      } else if (word.starts_with('@')) {
        instruction.predicated = true;
      } else if (word != "{" && word != "}") {
        instruction.text = word;
      }
    }
    if (instruction.is("brx") || instruction.is("call")) throw std::runtime_error("cannot follow " + instruction.text);
    if (!instruction.text.empty()) code_.push_back(instruction);
  }

  void add_successors(std::size_t at, std::vector<std::size_t>& frontier) const {
    const Instruction& instruction = code_[at];
    const bool branches = instruction.is("bra ") || instruction.is("bra.");
    if (instruction.predicated || !(branches || instruction.is("ret") || instruction.is("exit")))
      frontier.push_back(at + 1);
    if (!branches) return;
    // Inline assembly repeats its labels, and branches back to the nearest.
    const auto [first, last] = labels_.equal_range(instruction.text.substr(instruction.text.find(' ') + 1));
    if (first == last) throw std::runtime_error("no label for " + instruction.text);
    std::size_t target = first->second;
    for (auto label = first; label != last && label->second <= at; ++label) target = label->second;
    frontier.push_back(target);
  }

  std::vector<Instruction> code_;
  std::multimap<std::string, std::size_t> labels_;
};

bool acquires(const Instruction& it) { return it.is("ld.acquire.sys"); }
bool releases(const Instruction& it) { return it.is("st.release.sys"); }
/// `read_counter`, which orders the blocks of one GPU. A signal has 64 bits.
bool acquires_counter(const Instruction& it) { return it.is("ld.acquire.gpu.global.s32"); }
/// A packet carries its own flag and orders no other access, so a relaxed load may poll it.
bool polls(const Instruction& it) {
  return acquires(it) || acquires_counter(it) || it.is("ld.relaxed.sys.global.v2.u64");
}
bool pauses(const Instruction& it) { return it.is("nanosleep") && !it.has("rest"); }
bool loads_by_tma(const Instruction& it) { return it.is("cp.async.bulk") && it.has(".shared::cluster.global"); }
bool stores_by_tma(const Instruction& it) { return it.is("cp.async.bulk") && it.has(".global.shared::cta"); }
bool fences_global(const Instruction& it) {
  return it.text == "fence.proxy.async.global" || it.text == "fence.proxy.async";
}
bool awaits_stores(const Instruction& it) { return it.text == "cp.async.bulk.wait_group 0"; }

bool is_narrow_signal(const Instruction& it) {
  // A signal is one word. These vectors are `post` and `peek`, which never leave their GPU.
  if (it.has(".relaxed.gpu.global.v4.u32") || acquires_counter(it)) return false;
  const bool ordered = it.has(".acquire") || it.has(".release") || it.has(".relaxed") || it.has(".volatile");
  return (it.is("ld.") || it.is("st.")) && ordered && !it.has(".sys");
}

}  // namespace

std::map<std::string, std::string> kernels_in(const std::string& module) {
  const std::string marker = ".entry ";
  std::map<std::string, std::string> kernels;
  for (std::size_t at = module.find(marker); at != std::string::npos;) {
    const std::size_t name = at + marker.size();
    at = module.find(marker, name);
    kernels.emplace(module.substr(name, module.find('(', name) - name), module.substr(name, at - name));
  }
  return kernels;
}

std::vector<std::string> broken_rules(const std::string& kernel) {
  const ControlFlow flow(kernel);
  std::vector<std::string> broken;
  if (flow.any(is_narrow_signal)) broken.emplace_back("a signal is not at system scope");
  if (flow.has_path(pauses, pauses, polls)) broken.emplace_back("a loop polls without an acquire");
  if (flow.any(acquires) && !flow.any(releases)) broken.emplace_back("signals are acquired but never released");
  if (flow.has_path(acquires, loads_by_tma, fences_global))
    broken.emplace_back("a TMA load follows a signal with no proxy fence");
  if (flow.has_path(stores_by_tma, releases, awaits_stores))
    broken.emplace_back("a signal follows a TMA store that may not have landed");
  return broken;
}

}  // namespace tileweft::test
