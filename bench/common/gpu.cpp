#include "gpu.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

#include <headrace/cuda.hpp>

#include "pattern.hpp"

namespace bench {
namespace {

/// Each name has the suffix of its prototype's version; a plain one may be an older call.
template <class Function>
Function driver_call(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* const call = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (call == nullptr) throw std::runtime_error(std::string{"the CUDA driver has no "} + name);
  return reinterpret_cast<Function>(call);
}

void check_cuda(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  driver_call<PFN_cuGetErrorName_v6000>("cuGetErrorName")(result, &name);
  throw std::runtime_error(std::string{doing} + ": " + (name != nullptr ? name : std::to_string(result)));
}

CUdeviceptr device_address(hr::ConstSlice stretch) {
  return reinterpret_cast<std::uintptr_t>(stretch.device_data());
}

std::span<std::byte> scratch(std::size_t length) {
  static std::vector<std::byte> bytes(pattern_piece);
  return std::span{bytes}.first(length);
}

}  // namespace

hr::Memory gpu_memory(int device) { return hr::Memory::cuda(device); }

void use_gpu(int device) {
  constexpr const char* doing = "cannot open the CUDA device";
  CUdevice handle = 0;
  CUcontext context = nullptr;
  check_cuda(driver_call<PFN_cuDeviceGet_v2000>("cuDeviceGet")(&handle, device), doing);
  check_cuda(driver_call<PFN_cuDevicePrimaryCtxRetain_v7000>("cuDevicePrimaryCtxRetain")(&context, handle),
             doing);
  check_cuda(driver_call<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent")(context), doing);
}

void fill_on_gpu(hr::Slice stretch, std::uint64_t number, std::size_t offset) {
  static const auto upload = driver_call<PFN_cuMemcpyHtoD_v3020>("cuMemcpyHtoD_v2");
  static const auto wait = driver_call<PFN_cuStreamSynchronize_v2000>("cuStreamSynchronize");
  constexpr const char* doing = "cannot copy a message to the GPU";
  const std::span<std::byte> piece = scratch(stretch.size());
  fill_pattern(piece, number, offset);
  check_cuda(upload(device_address(stretch), piece.data(), piece.size()), doing);
  // A copy from pageable memory may return before its bytes are on the device.
  check_cuda(wait(nullptr), doing);
}

void check_on_gpu(hr::ConstSlice stretch, std::uint64_t number, std::size_t offset) {
  static const auto download = driver_call<PFN_cuMemcpyDtoH_v3020>("cuMemcpyDtoH_v2");
  const std::span<std::byte> piece = scratch(stretch.size());
  check_cuda(download(piece.data(), device_address(stretch), piece.size()),
             "cannot copy a message from the GPU");
  check_pattern(piece, number, offset);
}

}  // namespace bench
