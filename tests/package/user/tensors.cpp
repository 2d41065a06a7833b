// Succeeds if a tensor becomes a buffer, and CUDA is switched on. It needs no driver, to link or to run.
#include <array>
#include <cstdint>
#include <iostream>
#include <string_view>

#include <headrace/cuda.hpp>
#include <headrace/dlpack.hpp>

int main() {
  std::array<float, 6> values{};
  std::array<std::int64_t, 2> shape{2, 3};
  DLManagedTensor tensor{};
  tensor.dl_tensor = {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
  try {
    if (headrace::from_dlpack(&tensor).size() != sizeof values) return 1;
    // A device that no machine has, so that only the words of the refusal vary.
    tensor.dl_tensor.device = {kDLCUDA, 1000};
    static_cast<void>(headrace::from_dlpack(&tensor));
  } catch (const headrace::Error& error) {
    const std::string_view text = error.what();
    std::cerr << text << '\n';
    if (error.code() == headrace::Errc::no_gpu && text.find("built without CUDA") == text.npos) return 0;
  }
  return 1;
}
