#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "headrace/core/error.hpp"

static_assert(CUDA_VERSION >= 11070, "headrace::cuda needs the headers of CUDA 11.7 or later");

namespace headrace::detail::cuda {

inline CUdeviceptr address(const void* pointer) noexcept { return reinterpret_cast<std::uintptr_t>(pointer); }
inline std::byte* pointer(CUdeviceptr address) noexcept { return reinterpret_cast<std::byte*>(address); }

/// Holds the driver's entry points. Each is fetched in the version of the prototype that is named here, since
/// a plain name gives the oldest one and a later version may take other arguments. The library is never
/// unloaded.
class Driver {
 public:
  /// Throws `Errc::no_gpu`. It does not start the driver.
  static Driver load() {
    if (void* const library = ::dlopen(file, RTLD_NOW | RTLD_LOCAL)) return Driver{library};
    throw Error{Errc::no_gpu, std::string{"cannot use CUDA memory: there is no CUDA driver ("} + ::dlerror() +
                                  "); install NVIDIA's, or give the container a GPU"};
  }

  /// Tells whether anything in the process has loaded it.
  static bool present() noexcept {
    void* const library = ::dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (library != nullptr) ::dlclose(library);
    return library != nullptr;
  }

  [[nodiscard]] std::string describe(CUresult result) const {
    const char* name = nullptr;
    const char* text = nullptr;
    if (error_name(result, &name) != CUDA_SUCCESS || error_string(result, &text) != CUDA_SUCCESS)
      return "CUDA error " + std::to_string(result);
    return std::string{text} + " (" + name + ")";
  }

  void check(CUresult result, const char* doing, Errc code = Errc::gpu_failure) const {
    if (result != CUDA_SUCCESS) throw Error{code, std::string{doing} + ": " + describe(result)};
  }

  PFN_cuInit_v2000 init;
  PFN_cuGetErrorName_v6000 error_name;
  PFN_cuGetErrorString_v6000 error_string;
  PFN_cuDeviceGetCount_v2000 device_count;
  PFN_cuDeviceGet_v2000 device_get;
  PFN_cuDeviceGetAttribute_v2000 device_attribute;
  PFN_cuDevicePrimaryCtxRetain_v7000 primary_retain;
  PFN_cuDevicePrimaryCtxGetState_v7000 primary_state;
  PFN_cuCtxGetCurrent_v4000 context_current;
  PFN_cuCtxGetDevice_v2000 context_device;
  PFN_cuCtxPushCurrent_v4000 context_push;
  PFN_cuCtxPopCurrent_v4000 context_pop;
  PFN_cuMemAlloc_v3020 allocate;
  PFN_cuMemFree_v3020 free;
  PFN_cuMemsetD8Async_v3020 set_async;
  PFN_cuMemcpyAsync_v4000 copy_async;
  PFN_cuMemHostRegister_v6050 host_register;
  PFN_cuMemHostUnregister_v4000 host_unregister;
  PFN_cuMemGetAddressRange_v3020 address_range;
  PFN_cuPointerGetAttributes_v7000 pointer_attributes;
  PFN_cuPointerSetAttribute_v6000 set_pointer_attribute;
  PFN_cuStreamCreate_v2000 stream_create;
  PFN_cuStreamDestroy_v4000 stream_destroy;
  PFN_cuStreamSynchronize_v2000 stream_wait;
  PFN_cuStreamGetCtx_v9020 stream_context;
  PFN_cuEventCreate_v2000 event_create;
  PFN_cuEventDestroy_v4000 event_destroy;
  PFN_cuEventRecord_v2000 event_record;
  PFN_cuEventQuery_v2000 event_query;
  PFN_cuEventSynchronize_v2000 event_wait;
  PFN_cuIpcGetMemHandle_v4010 ipc_export;
  PFN_cuIpcOpenMemHandle_v11000 ipc_open;
  PFN_cuIpcCloseMemHandle_v4010 ipc_close;
  PFN_cuFlushGPUDirectRDMAWrites_v11030 flush_writes;
  /// This is null on drivers before 11.7.
  PFN_cuMemGetHandleForAddressRange_v11070 export_range;
  /// This is null on drivers before 12.5, whose headers also lack its type.
  CUresult (*context_record)(CUcontext, CUevent);
  PFN_cuThreadExchangeStreamCaptureMode_v10010 exchange_capture_mode;

 private:
  static constexpr const char* file = "libcuda.so.1";

  explicit Driver(void* library)
      : find_{reinterpret_cast<Find>(::dlsym(library, "cuGetProcAddress"))},
        find_v2_{reinterpret_cast<FindV2>(::dlsym(library, "cuGetProcAddress_v2"))} {
    require(init, "cuInit", 2000);
    require(error_name, "cuGetErrorName", 6000);
    require(error_string, "cuGetErrorString", 6000);
    require(device_count, "cuDeviceGetCount", 2000);
    require(device_get, "cuDeviceGet", 2000);
    require(device_attribute, "cuDeviceGetAttribute", 2000);
    require(primary_retain, "cuDevicePrimaryCtxRetain", 7000);
    require(primary_state, "cuDevicePrimaryCtxGetState", 7000);
    require(context_current, "cuCtxGetCurrent", 4000);
    require(context_device, "cuCtxGetDevice", 2000);
    require(context_push, "cuCtxPushCurrent", 4000);
    require(context_pop, "cuCtxPopCurrent", 4000);
    require(allocate, "cuMemAlloc", 3020);
    require(free, "cuMemFree", 3020);
    require(set_async, "cuMemsetD8Async", 3020);
    require(copy_async, "cuMemcpyAsync", 4000);
    require(host_register, "cuMemHostRegister", 6050);
    require(host_unregister, "cuMemHostUnregister", 4000);
    require(address_range, "cuMemGetAddressRange", 3020);
    require(pointer_attributes, "cuPointerGetAttributes", 7000);
    require(set_pointer_attribute, "cuPointerSetAttribute", 6000);
    require(stream_create, "cuStreamCreate", 2000);
    require(stream_destroy, "cuStreamDestroy", 4000);
    require(stream_wait, "cuStreamSynchronize", 2000);
    require(stream_context, "cuStreamGetCtx", 9020);
    require(event_create, "cuEventCreate", 2000);
    require(event_destroy, "cuEventDestroy", 4000);
    require(event_record, "cuEventRecord", 2000);
    require(event_query, "cuEventQuery", 2000);
    require(event_wait, "cuEventSynchronize", 2000);
    require(ipc_export, "cuIpcGetMemHandle", 4010);
    require(ipc_open, "cuIpcOpenMemHandle", 11000);
    require(ipc_close, "cuIpcCloseMemHandle", 4010);
    require(flush_writes, "cuFlushGPUDirectRDMAWrites", 11030);
    require(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode", 10010);
    fetch(context_record, "cuCtxRecordEvent", 12050);
    fetch(export_range, "cuMemGetHandleForAddressRange", 11070);
  }

  template <class Function>
  bool fetch(Function& function, const char* name, int version) const noexcept {
    void* found = nullptr;
    CUresult result = CUDA_ERROR_NOT_FOUND;
    if (find_v2_ != nullptr) {
      result = find_v2_(name, &found, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    } else if (find_ != nullptr) {
      result = find_(name, &found, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
    }
    function = result == CUDA_SUCCESS ? reinterpret_cast<Function>(found) : nullptr;
    return function != nullptr;
  }

  template <class Function>
  void require(Function& function, const char* name, int version) const {
    if (fetch(function, name, version)) return;
    throw Error{Errc::no_gpu, std::string{"cannot use CUDA memory: the driver has no "} + name +
                                  "; install one for CUDA 11.3 or later"};
  }

  using Find = CUresult (*)(const char*, void**, int, cuuint64_t);
#if CUDA_VERSION >= 12000
  using FindV2 = PFN_cuGetProcAddress_v12000;
#else
  using FindV2 = CUresult (*)(const char*, void**, int, cuuint64_t, void*);
#endif

  Find find_;
  FindV2 find_v2_;
};

}  // namespace headrace::detail::cuda
