// Takes the place of gpu.cpp where the CUDA headers are missing.
#include <stdexcept>

#include "gpu.hpp"

namespace bench {
namespace {

[[noreturn]] void refuse_cuda() {
  throw std::invalid_argument(
      "--memory cuda is not in this build; install the headers of CUDA 11.7 or later, and rebuild");
}

}  // namespace

hr::Memory gpu_memory(int) { refuse_cuda(); }
void use_gpu(int) { refuse_cuda(); }
void fill_on_gpu(hr::Slice, std::uint64_t, std::size_t) { refuse_cuda(); }
void check_on_gpu(hr::ConstSlice, std::uint64_t, std::size_t) { refuse_cuda(); }

}  // namespace bench
