// The tools' own use of a GPU. The driver is loaded at the first call, which must come after any fork.
#pragma once

#include <cstddef>
#include <cstdint>

#include <headrace/headrace.hpp>

namespace bench {

namespace hr = headrace;

/// Starts the device, and makes it the one that the calls below use. Throws where there is none.
hr::Memory open_gpu(hr::AnyNode& node, int device);

/// `fill_pattern` and `check_pattern` for a piece of a message in device memory. The driver makes the
/// copies, so the library is not its own witness.
void fill_on_gpu(hr::Slice message, std::uint64_t number, std::size_t offset, std::size_t length);
void check_on_gpu(hr::ConstSlice message, std::uint64_t number, std::size_t offset, std::size_t length);

}  // namespace bench
