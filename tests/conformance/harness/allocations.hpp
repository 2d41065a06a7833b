#pragma once

#include <cstddef>

namespace test {

// A count of this process's heap allocations. Only differences mean anything.
std::size_t allocations();

}  // namespace test
