// Every call that the stand-in has, declared with the toolkit's own prototype and exported by its real name.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <type_traits>

#if CUDA_VERSION < 12050
using PFN_cuCtxRecordEvent_v12050 = CUresult (*)(CUcontext, CUevent);
#endif

#if CUDA_VERSION < 12080
struct CUmemcpyAttributes_v1 {
  int srcAccessOrder;
};
using PFN_cuMemcpyBatchAsync_v12080 = CUresult (*)(CUdeviceptr*, CUdeviceptr*, size_t*, size_t,
                                                   CUmemcpyAttributes_v1*, size_t*, size_t, size_t*,
                                                   CUstream);
#endif

// The name here, the base name, the symbol's suffix, the prototype's version, and the version of the next
// prototype, if there is one.
#define STAND_IN_CALLS(CALL)                                                   \
  CALL(get_proc_address, cuGetProcAddress, "_v2", 12000, 0)                    \
  CALL(old_get_proc_address, cuGetProcAddress, "", 11030, 12000)               \
  CALL(init, cuInit, "", 2000, 0)                                              \
  CALL(driver_get_version, cuDriverGetVersion, "", 2020, 0)                    \
  CALL(get_error_name, cuGetErrorName, "", 6000, 0)                            \
  CALL(get_error_string, cuGetErrorString, "", 6000, 0)                        \
  CALL(device_get_count, cuDeviceGetCount, "", 2000, 0)                        \
  CALL(device_get, cuDeviceGet, "", 2000, 0)                                   \
  CALL(device_get_name, cuDeviceGetName, "", 2000, 0)                          \
  CALL(device_get_attribute, cuDeviceGetAttribute, "", 2000, 0)                \
  CALL(primary_retain, cuDevicePrimaryCtxRetain, "", 7000, 0)                  \
  CALL(primary_release, cuDevicePrimaryCtxRelease, "_v2", 11000, 0)            \
  CALL(primary_get_state, cuDevicePrimaryCtxGetState, "", 7000, 0)             \
  CALL(ctx_get_current, cuCtxGetCurrent, "", 4000, 0)                          \
  CALL(ctx_set_current, cuCtxSetCurrent, "", 4000, 0)                          \
  CALL(ctx_get_device, cuCtxGetDevice, "", 2000, 13000)                        \
  CALL(ctx_push, cuCtxPushCurrent, "_v2", 4000, 0)                             \
  CALL(ctx_pop, cuCtxPopCurrent, "_v2", 4000, 0)                               \
  CALL(ctx_synchronize, cuCtxSynchronize, "", 2000, 13000)                     \
  CALL(ctx_record_event, cuCtxRecordEvent, "", 12050, 0)                       \
  CALL(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, "", 10010, 0) \
  CALL(mem_alloc, cuMemAlloc, "_v2", 3020, 0)                                  \
  CALL(mem_free, cuMemFree, "_v2", 3020, 0)                                    \
  CALL(mem_get_address_range, cuMemGetAddressRange, "_v2", 3020, 0)            \
  CALL(host_register, cuMemHostRegister, "_v2", 6050, 0)                       \
  CALL(host_unregister, cuMemHostUnregister, "", 4000, 0)                      \
  CALL(pointer_get_attributes, cuPointerGetAttributes, "", 7000, 0)            \
  CALL(pointer_set_attribute, cuPointerSetAttribute, "", 6000, 0)              \
  CALL(memset_async, cuMemsetD8Async, "", 3020, 0)                             \
  CALL(memcpy_async, cuMemcpyAsync, "", 4000, 0)                               \
  CALL(memcpy_2d_async, cuMemcpy2DAsync, "_v2", 3020, 0)                       \
  CALL(memcpy_batch_async, cuMemcpyBatchAsync, "", 12080, 13000)               \
  CALL(memcpy_to_device, cuMemcpyHtoD, "_v2", 3020, 0)                         \
  CALL(memcpy_to_host, cuMemcpyDtoH, "_v2", 3020, 0)                           \
  CALL(stream_create, cuStreamCreate, "", 2000, 0)                             \
  CALL(stream_destroy, cuStreamDestroy, "_v2", 4000, 0)                        \
  CALL(stream_synchronize, cuStreamSynchronize, "", 2000, 0)                   \
  CALL(stream_get_ctx, cuStreamGetCtx, "", 9020, 12050)                        \
  CALL(begin_capture, cuStreamBeginCapture, "_v2", 10010, 0)                   \
  CALL(end_capture, cuStreamEndCapture, "", 10000, 0)                          \
  CALL(is_capturing, cuStreamIsCapturing, "", 10000, 0)                        \
  CALL(graph_destroy, cuGraphDestroy, "", 10000, 0)                            \
  CALL(event_create, cuEventCreate, "", 2000, 0)                               \
  CALL(event_destroy, cuEventDestroy, "_v2", 4000, 0)                          \
  CALL(event_record, cuEventRecord, "", 2000, 0)                               \
  CALL(event_query, cuEventQuery, "", 2000, 0)                                 \
  CALL(event_synchronize, cuEventSynchronize, "", 2000, 0)                     \
  CALL(get_dma_buf, cuMemGetHandleForAddressRange, "", 11070, 0)               \
  CALL(flush_rdma_writes, cuFlushGPUDirectRDMAWrites, "", 11030, 0)            \
  CALL(ipc_get_handle, cuIpcGetMemHandle, "", 4010, 0)                         \
  CALL(ipc_open_handle, cuIpcOpenMemHandle, "_v2", 11000, 0)                   \
  CALL(ipc_close_handle, cuIpcCloseMemHandle, "", 4010, 0)                     \
  CALL(get_granularity, cuMemGetAllocationGranularity, "", 10020, 0)           \
  CALL(address_reserve, cuMemAddressReserve, "", 10020, 0)                     \
  CALL(address_free, cuMemAddressFree, "", 10020, 0)                           \
  CALL(mem_create, cuMemCreate, "", 10020, 0)                                  \
  CALL(mem_release, cuMemRelease, "", 10020, 0)                                \
  CALL(mem_map, cuMemMap, "", 10020, 0)                                        \
  CALL(mem_unmap, cuMemUnmap, "", 10020, 0)                                    \
  CALL(mem_set_access, cuMemSetAccess, "", 10020, 0)                           \
  CALL(mem_retain, cuMemRetainAllocationHandle, "", 11000, 0)                  \
  CALL(mem_export, cuMemExportToShareableHandle, "", 10020, 0)                 \
  CALL(mem_import, cuMemImportFromShareableHandle, "", 10020, 0)               \
  CALL(module_load_data, cuModuleLoadData, "", 2000, 0)                        \
  CALL(module_unload, cuModuleUnload, "", 2000, 0)                             \
  CALL(module_get_function, cuModuleGetFunction, "", 2000, 0)                  \
  CALL(launch_kernel, cuLaunchKernel, "", 4000, 0)

namespace stand_in {

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a declarator
#define STAND_IN_DECLARE(name, base, suffix, version, next) \
  [[gnu::visibility("default")]] std::remove_pointer_t<PFN_##base##_v##version> name asm(#base suffix);
STAND_IN_CALLS(STAND_IN_DECLARE)
#undef STAND_IN_DECLARE
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace stand_in
