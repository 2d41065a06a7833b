#pragma once

#include <cstdint>

#include "cuda/harness/driver.hpp"
#include "support/device.hpp"

namespace test {

// A kernel on a stream of its own. All is loaded beforehand, so that nothing waits for the device between the
// end of a request and the launch.
class Comparer {
 public:
  Comparer();
  Comparer(const Comparer&) = delete;
  Comparer& operator=(const Comparer&) = delete;
  ~Comparer();

  // How many bytes differ between two slices of the first device's memory.
  [[nodiscard]] std::uint64_t differences(hr::ConstSlice left, hr::ConstSlice right) const;

 private:
  Stream stream_;
  DeviceMemory count_{sizeof(std::uint64_t)};
  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
};

}  // namespace test
