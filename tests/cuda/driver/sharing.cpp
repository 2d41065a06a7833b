// Device memory for other processes, by IPC, and for other devices, by dma-buf.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>

#include "cuda/driver/memory.hpp"

namespace stand_in {
namespace {

struct IpcHandle {
  pid_t owner;
  int file;
  ino_t id;
  std::size_t lead;
  std::size_t size;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));

// Negative once the owner has freed the memory, or gone.
int open_file_of(const IpcHandle& handle) {
  std::array<char, 64> path{};
  std::snprintf(path.data(), path.size(), "/proc/%d/fd/%d", handle.owner, handle.file);
  struct stat status{};
  if (::stat(path.data(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_ino != handle.id) return -1;
  const int file = ::open(path.data(), O_RDWR | O_CLOEXEC);
  if (file >= 0) ::flock(file, LOCK_SH);
  return file;
}

}  // namespace

// As with a real driver, any address in an allocation gives the handle of all of it.
CUresult ipc_get_handle(CUipcMemHandle* opaque, CUdeviceptr address) {
  return in_context([&] {
    if (!abilities().ipc_export) return CUDA_ERROR_NOT_SUPPORTED;
    const Allocation* const found = allocation_around(address);
    if (found == nullptr || found->growable || found->opens > 0) return CUDA_ERROR_INVALID_VALUE;
    const IpcHandle handle{::getpid(), found->file, found->id, found->lead, found->size};
    *opaque = {};
    std::memcpy(opaque, &handle, sizeof handle);
    return CUDA_SUCCESS;
  });
}

CUresult ipc_open_handle(CUdeviceptr* address, CUipcMemHandle opaque, unsigned flags) {
  return in_context([&] {
    IpcHandle handle{};
    std::memcpy(&handle, &opaque, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return misuse(CUDA_ERROR_INVALID_VALUE, "IPC flags");
    if (handle.owner == ::getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (!abilities().ipc_import) return CUDA_ERROR_NOT_SUPPORTED;
    Allocation* import = allocation_with_id(handle.id, current_context());
    if (import == nullptr) {
      const int file = open_file_of(handle);
      if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
      import = map({.file = file, .lead = handle.lead, .size = handle.size});
      if (import == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
      ++counters().imports;
    }
    ++import->opens;
    ++counters().ipc_opens;
    *address = import->base();
    return CUDA_SUCCESS;
  });
}

CUresult ipc_close_handle(CUdeviceptr address) {
  return in_context([&] {
    Allocation* const import = allocation_around(address);
    if (import == nullptr || import->opens == 0 || import->base() != address) {
      return misuse(CUDA_ERROR_INVALID_VALUE, "closing what cuIpcOpenMemHandle did not give");
    }
    if (--import->opens > 0) return CUDA_SUCCESS;
    unmap(*import);
    --counters().imports;
    return CUDA_SUCCESS;
  });
}

CUresult get_dma_buf(void* handle, CUdeviceptr address, std::size_t size, CUmemRangeHandleType type,
                     unsigned long long /*flags*/) {
  return in_context([&] {
    if (!abilities().dma_buf) return CUDA_ERROR_NOT_SUPPORTED;
    const Allocation* const found = allocation_around(address);
    if (type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || address % page_size != 0 || size % page_size != 0 ||
        size == 0 || found == nullptr || !found->pages_hold(address, size)) {
      return misuse(CUDA_ERROR_INVALID_VALUE, "a dma-buf of what is not whole pages of one allocation");
    }
    const DmaBuf contents{address, size};
    const int file = ::memfd_create("dma-buf", MFD_CLOEXEC);
    if (::write(file, &contents, sizeof contents) < 0) return CUDA_ERROR_OUT_OF_MEMORY;
    *static_cast<int*>(handle) = file;
    return CUDA_SUCCESS;
  });
}

CUresult flush_rdma_writes(CUflushGPUDirectRDMAWritesTarget /*target*/,
                           CUflushGPUDirectRDMAWritesScope /*scope*/) {
  return in_context([] {
    ++counters().flushes;
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
