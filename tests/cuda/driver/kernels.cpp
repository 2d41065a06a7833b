// No PTX is run. The tests' one kernel is known by name, so that the code around its launch can be rehearsed.
#include <string_view>

#include "cuda/driver/engine.hpp"
#include "cuda/driver/memory.hpp"

struct CUmod_st {};
struct CUfunc_st {};

namespace stand_in {
namespace {

std::byte* device_argument(const void* argument, std::size_t size) {
  const CUdeviceptr address = *static_cast<const CUdeviceptr*>(argument);
  const Allocation* const found = allocation_around(address);
  return found != nullptr && found->holds(address, size) ? found->alias(address) : nullptr;
}

}  // namespace

CUresult module_load_data(CUmodule* module, const void* /*image*/) {
  return in_context([&] {
    *module = &the<CUmod_st>();
    return CUDA_SUCCESS;
  });
}

CUresult module_unload(CUmodule /*module*/) {
  return in_context([] { return CUDA_SUCCESS; });
}

CUresult module_get_function(CUfunction* function, CUmodule /*module*/, const char* name) {
  return in_context([&] {
    *function = &the<CUfunc_st>();
    return std::string_view{name} == "count_differences" ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
  });
}

// The arguments are two arrays of bytes, their size, and a 64-bit count to add to.
CUresult launch_kernel(CUfunction /*function*/, unsigned /*grid_x*/, unsigned /*grid_y*/, unsigned /*grid_z*/,
                       unsigned /*block_x*/, unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared*/,
                       CUstream handle, void** arguments, void** /*extra*/) {
  return in_context([&] {
    return on_stream(handle, [&](Stream& stream) {
      const std::size_t size = *static_cast<const std::uint64_t*>(arguments[2]);
      const Work work{.kind = Work::Kind::compare,
                      .to = device_argument(arguments[3], sizeof(std::uint64_t)),
                      .from = device_argument(arguments[0], size),
                      .size = size,
                      .other = device_argument(arguments[1], size)};
      if (work.to == nullptr || work.from == nullptr || work.other == nullptr) {
        control().sticky_error = misuse(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel outside device memory");
      } else {
        stream.queue(work);
      }
      return CUDA_SUCCESS;
    });
  });
}

}  // namespace stand_in
