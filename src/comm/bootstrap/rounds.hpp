#pragma once

#include <array>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runtime/fail.hpp"
#include "tileweft/world.hpp"

namespace tileweft::detail::comm {

/// Copies as much of `text` as leaves a zero at the end.
template <std::size_t Size>
std::array<char, Size> clipped(std::string_view text) {
  std::array<char, Size> letters{};
  text.copy(letters.data(), Size - 1);
  return letters;
}

/// The steps that all ranks take together while they join.
struct Rounds {
  int size;
  const AllGatherBytes& all_gather_bytes;

  /// Returns every rank's value.
  template <class Value>
  [[nodiscard]] std::vector<Value> gather(const Value& own) const {
    std::vector<Value> all(size);
    all_gather_bytes(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  /// Runs `step` and gathers its result from every rank. If it throws on any, the first such error is thrown on all,
  /// so that no rank is left waiting for one that has given up.
  template <class Step, class Result = std::invoke_result_t<Step>>
  std::vector<Result> take(const Step& step) const {  // NOLINT(modernize-use-nodiscard)
    struct Outcome {
      Result result;
      ErrorKind kind;
      std::array<char, 512> error;
    };
    Outcome own{};
    try {
      own.result = step();
    } catch (const Error& error) {
      own.kind = error.kind();
      own.error = clipped<512>(error.what());
    }
    std::vector<Result> results;
    for (Outcome& outcome : gather(own)) {
      outcome.error.back() = 0;
      if (outcome.error.front() != 0) fail(outcome.kind, "{} (on rank {})", outcome.error.data(), results.size());
      results.push_back(outcome.result);
    }
    return results;
  }
};

}  // namespace tileweft::detail::comm
