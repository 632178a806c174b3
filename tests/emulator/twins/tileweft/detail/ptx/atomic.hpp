#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

std::uint64_t load_relaxed(const std::uint64_t& word, Site site = Site::current());
std::uint64_t load_acquire(const std::uint64_t& word, Site site = Site::current());
void store_relaxed(std::uint64_t& word, std::uint64_t value, Site site = Site::current());
void store_release(std::uint64_t& word, std::uint64_t value, Site site = Site::current());

int increment_global(int& counter, Site site = Site::current());
int increment_relaxed(int& counter, Site site = Site::current());
void add_to_counter(int& counter, int amount, Site site = Site::current());
int read_counter(const int& counter, Site site = Site::current());

}  // namespace tileweft::detail::ptx
