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

/// Tells whether a call's result means that its context will run no more work.
inline bool is_fatal(CUresult result) noexcept {
  // Older headers have no names for CONTAINED, TENSOR_MEMORY_LEAK and MPS_CLIENT_TERMINATED.
  const int number = result;
  if (number == 226 || number == 721 || number == 810) return true;
  switch (result) {
    case CUDA_ERROR_NOT_INITIALIZED:
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_INVALID_CONTEXT:
    case CUDA_ERROR_INVALID_HANDLE:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
    case CUDA_ERROR_UNKNOWN: return true;
    default: return false;
  }
}

#if CUDA_VERSION >= 12080
using BatchAttributes = CUmemcpyAttributes_v1;
inline constexpr BatchAttributes source_in_stream_order{CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, {}, {}, 0};
#else
/// This is `CUmemcpyAttributes_v1`, which these headers lack.
struct BatchAttributes {
  int source_order;
  CUmemLocation source_hint;
  CUmemLocation destination_hint;
  unsigned flags;
};
inline constexpr BatchAttributes source_in_stream_order{1, {}, {}, 0};
#endif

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
  PFN_cuMemcpy2DAsync_v3020 copy_2d_async;
  /// This is null on drivers before 12.8. It is that version's prototype: 13.0's has no `failed_index`.
  CUresult (*copy_batch_async)(CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes, std::size_t count,
                               BatchAttributes* attributes, std::size_t* first_copy_of_attributes,
                               std::size_t attribute_count, std::size_t* failed_index, CUstream stream);
  PFN_cuMemHostRegister_v6050 host_register;
  PFN_cuMemHostUnregister_v4000 host_unregister;
  PFN_cuMemGetAddressRange_v3020 address_range;
  PFN_cuPointerGetAttributes_v7000 pointer_attributes;
  PFN_cuPointerSetAttribute_v6000 set_pointer_attribute;
  PFN_cuStreamCreate_v2000 stream_create;
  PFN_cuStreamDestroy_v4000 stream_destroy;
  PFN_cuStreamSynchronize_v2000 stream_wait;
  PFN_cuStreamGetCtx_v9020 stream_context;
  PFN_cuStreamIsCapturing_v10000 stream_capture_status;
  PFN_cuEventCreate_v2000 event_create;
  PFN_cuEventDestroy_v4000 event_destroy;
  PFN_cuEventRecord_v2000 event_record;
  PFN_cuEventQuery_v2000 event_query;
  PFN_cuEventSynchronize_v2000 event_wait;
  PFN_cuIpcGetMemHandle_v4010 ipc_export;
  PFN_cuIpcOpenMemHandle_v11000 ipc_open;
  PFN_cuIpcCloseMemHandle_v4010 ipc_close;
  PFN_cuMemRetainAllocationHandle_v11000 virtual_retain;
  PFN_cuMemRelease_v10020 virtual_release;
  PFN_cuMemExportToShareableHandle_v10020 virtual_export;
  PFN_cuMemImportFromShareableHandle_v10020 virtual_import;
  PFN_cuMemAddressReserve_v10020 address_reserve;
  PFN_cuMemAddressFree_v10020 address_free;
  PFN_cuMemMap_v10020 virtual_map;
  PFN_cuMemUnmap_v10020 virtual_unmap;
  PFN_cuMemSetAccess_v10020 set_access;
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
    require(copy_2d_async, "cuMemcpy2DAsync", 3020);
    require(host_register, "cuMemHostRegister", 6050);
    require(host_unregister, "cuMemHostUnregister", 4000);
    require(address_range, "cuMemGetAddressRange", 3020);
    require(pointer_attributes, "cuPointerGetAttributes", 7000);
    require(set_pointer_attribute, "cuPointerSetAttribute", 6000);
    require(stream_create, "cuStreamCreate", 2000);
    require(stream_destroy, "cuStreamDestroy", 4000);
    require(stream_wait, "cuStreamSynchronize", 2000);
    require(stream_context, "cuStreamGetCtx", 9020);
    require(stream_capture_status, "cuStreamIsCapturing", 10000);
    require(event_create, "cuEventCreate", 2000);
    require(event_destroy, "cuEventDestroy", 4000);
    require(event_record, "cuEventRecord", 2000);
    require(event_query, "cuEventQuery", 2000);
    require(event_wait, "cuEventSynchronize", 2000);
    require(ipc_export, "cuIpcGetMemHandle", 4010);
    require(ipc_open, "cuIpcOpenMemHandle", 11000);
    require(ipc_close, "cuIpcCloseMemHandle", 4010);
    require(virtual_retain, "cuMemRetainAllocationHandle", 11000);
    require(virtual_release, "cuMemRelease", 10020);
    require(virtual_export, "cuMemExportToShareableHandle", 10020);
    require(virtual_import, "cuMemImportFromShareableHandle", 10020);
    require(address_reserve, "cuMemAddressReserve", 10020);
    require(address_free, "cuMemAddressFree", 10020);
    require(virtual_map, "cuMemMap", 10020);
    require(virtual_unmap, "cuMemUnmap", 10020);
    require(set_access, "cuMemSetAccess", 10020);
    require(flush_writes, "cuFlushGPUDirectRDMAWrites", 11030);
    require(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode", 10010);
    fetch(copy_batch_async, "cuMemcpyBatchAsync", 12080);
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
