// What the suites that also run without CUDA need of it. Where there is no cuda.h, absent.cpp defines these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace test {

// Makes `buffer_memory` the first device's, or gives the reason why it cannot.
std::string use_cuda_buffers();

// For a software NIC. These find nothing unless the tests have loaded the stand-in driver.

// Where DMA to a range of device memory goes; null for any other memory.
std::byte* device_alias(std::uint64_t address, std::size_t size);

// The device address of a range in a dma-buf; zero if it has no such range.
std::uint64_t dma_buf_address(int fd, std::uint64_t offset, std::size_t size);

bool on_stand_in();
std::size_t gpu_flushes();

// The last mistake in the use of the driver; empty if there was none.
std::string driver_misuse();

}  // namespace test
