#include "cuda/harness/optional.hpp"

namespace test {

std::string use_cuda_buffers() { return "the tests were built without cuda.h"; }
std::byte* device_alias(std::uint64_t /*address*/, std::size_t /*size*/) { return nullptr; }
std::uint64_t dma_buf_address(int /*fd*/, std::uint64_t /*offset*/, std::size_t /*size*/) { return 0; }
bool on_stand_in() { return false; }
std::size_t gpu_flushes() { return 0; }
std::string driver_misuse() { return {}; }

}  // namespace test
