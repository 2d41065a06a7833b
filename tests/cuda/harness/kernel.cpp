#include "cuda/harness/kernel.hpp"

#include <array>

namespace test {

Comparer::Comparer() {
  constexpr const char* ptx =
#include "count_differences.inc"
      ;
  const InContext context{0};
  EXPECT_CU(DRIVER(cuModuleLoadData)(&module_, ptx));
  EXPECT_CU(DRIVER(cuModuleGetFunction)(&function_, module_, "count_differences"));
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has made the same calls
Comparer::~Comparer() {
  const InContext context{0};
  DRIVER(cuModuleUnload)(module_);
}

std::uint64_t Comparer::differences(hr::ConstSlice left, hr::ConstSlice right) const {
  constexpr unsigned blocks = 64;
  constexpr unsigned threads = 256;
  const void* left_data = left.device_data();
  const void* right_data = right.device_data();
  std::uint64_t size = left.size();
  CUdeviceptr count = count_.address();
  std::array<void*, 4> arguments{static_cast<void*>(&left_data), static_cast<void*>(&right_data), &size,
                                 &count};

  std::uint64_t found = 0;
  const InContext context{0};
  EXPECT_CU(DRIVER(cuMemsetD8Async)(count, 0, sizeof found, stream_.get()));
  EXPECT_CU(DRIVER(cuLaunchKernel)(function_, blocks, 1, 1, threads, 1, 1, 0, stream_.get(), arguments.data(),
                                   nullptr));
  stream_.copy(&found, count_.span().data(), sizeof found);
  stream_.finish();
  return found;
}

}  // namespace test
