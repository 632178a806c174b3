#pragma once

#include <map>

namespace tileweft::detail {

/// Remembers a thread's choices of kernel: choosing takes longer than a launch, and programs repeat their shapes.
template <class Key, class Value>
class Memo {
 public:
  /// The result is valid until the next call.
  template <class Make>
  Value& get(const Key& key, const Make& make) {
    if (const auto found = values_.find(key); found != values_.end()) return found->second;
    if (values_.size() >= 4096) values_.clear();
    return values_.emplace(key, make()).first->second;
  }

 private:
  std::map<Key, Value> values_;
};

}  // namespace tileweft::detail
