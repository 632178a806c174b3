#include "tests/emulator/races/releases.hpp"

#include <span>
#include <utility>

namespace tileweft::emulator {
namespace {

std::span<const Scope> scopes_within(Scope widest) {
  static constexpr std::array all{Scope::block, Scope::gpu, Scope::system};
  return std::span(all).first(static_cast<int>(widest) + 1);
}

auto& of_scope(auto& clocks, Scope scope) { return clocks.at(static_cast<int>(scope)); }

}  // namespace

void Fences::fence(View& view, Scope scope) {
  for (const Scope each : scopes_within(scope)) view.acquire(std::exchange(of_scope(observed_, each), {}));
  const Clock published = view.published();
  for (const Scope each : scopes_within(scope)) of_scope(released_, each) = published;
}

void Releases::read(View& view, Fences& fences, Scope scope, bool acquires) const {
  for (const Scope each : scopes_within(scope)) {
    const auto found = clocks_.find(domain_of(view.actor, each));
    if (found == clocks_.end()) continue;
    Clock& taker = acquires ? view.clock : of_scope(fences.observed_, each);
    taker = taker.joined(found->second);
  }
}

void Releases::check_order(const Access& store, const View& view, std::size_t offset) {
  if (last_signal_ && !is_ordered(*last_signal_, store, view, Space::global))
    report_race(*last_signal_, store, view, Space::global, offset);
  last_signal_ = store;
}

void Releases::write(const View& view, const Fences& fences, Scope scope, bool releases, bool continues) {
  if (writer_ != view.actor && !continues) clocks_.clear();
  writer_ = clocks_.empty() || writer_ == view.actor ? view.actor : Actor();
  const Clock published = releases ? view.published() : Clock();
  for (const Scope each : scopes_within(scope)) {
    const Clock& given = releases ? published : of_scope(fences.released_, each);
    if (given.empty()) continue;
    Clock& left = clocks_[domain_of(view.actor, each)];
    left = left.joined(given);
  }
}

}  // namespace tileweft::emulator
