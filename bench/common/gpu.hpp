// The tools' own use of a GPU. The driver is loaded at the first call, which must come after any fork.
#pragma once

#include <cstddef>
#include <cstdint>

#include "host.hpp"

namespace bench {

hr::Memory gpu_memory(int device);

/// Makes the device the one that `fill_on_gpu` and `check_on_gpu` use on this thread.
void use_gpu(int device);

/// Starts the device, and uses it. Throws where there is none. `host` is a `Host` or a node.
hr::Memory open_gpu(auto& host, int device) {
  // The library goes first, since its errors name the remedy.
  const hr::Memory memory = host.allocate(0, gpu_memory(device)).memory();
  use_gpu(device);
  return memory;
}

/// `fill_pattern` and `check_pattern` for a stretch of a message in device memory. The driver makes the
/// copies, so the library is not its own witness.
void fill_on_gpu(hr::Slice stretch, std::uint64_t number, std::size_t offset);
void check_on_gpu(hr::ConstSlice stretch, std::uint64_t number, std::size_t offset);

}  // namespace bench
