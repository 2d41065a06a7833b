#pragma once

#include <cstdint>

namespace bench {

/// Calls of `operator new` on this thread so far. A program that uses this links allocations.cpp, which
/// replaces the operator.
std::uint64_t allocation_count();

}  // namespace bench
