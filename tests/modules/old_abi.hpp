// These calls run in a module that has libstdc++'s older layout of strings.
#pragma once

#include <cstddef>
#include <system_error>

namespace modules::old_abi {

[[gnu::visibility("default")]] std::error_code closed_code();
[[gnu::visibility("default")]] std::size_t message_length(std::error_code code);
[[gnu::visibility("default")]] const void* region_counts();

}  // namespace modules::old_abi
