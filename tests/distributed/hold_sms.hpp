#pragma once

#include <cstdint>

namespace tileweft::test {

/// The kernel `hold_sms` stands for another library's. Each of its blocks takes a whole SM until the host releases it.
struct HoldParams {
  std::uint64_t* started;  ///< In pinned memory, like `released`. Each block sets its own word.
  const std::uint64_t* released;
};

}  // namespace tileweft::test
