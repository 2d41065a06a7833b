// Where the tests' buffers live. Nothing here needs CUDA: cuda/harness supplies the way to device memory.
#pragma once

#include <cstddef>
#include <headrace/memory/buffer.hpp>
#include <span>

namespace hr = headrace;

namespace test {

// Both have taken effect when they return, and neither waits for the library's own copies.
struct DeviceAccess {
  void (*upload)(hr::Slice to, std::size_t offset, std::span<const std::byte> from) = nullptr;
  void (*download)(hr::ConstSlice from, std::size_t offset, std::span<std::byte> to) = nullptr;
};

inline DeviceAccess device_access;

// Set once, before the first test. A forked child cannot use CUDA, so in there it is host memory again.
inline hr::Memory buffer_memory = hr::Memory::host;

}  // namespace test
