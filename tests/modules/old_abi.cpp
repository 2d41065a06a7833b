#include "modules/old_abi.hpp"

#include "headrace/core/error.hpp"
#include "headrace/memory/region.hpp"

namespace modules::old_abi {

std::error_code closed_code() { return headrace::Errc::closed; }
std::size_t message_length(std::error_code code) { return code.message().size(); }
const void* region_counts() { return &headrace::detail::process_wide<headrace::detail::RegionCounts>(); }

}  // namespace modules::old_abi
