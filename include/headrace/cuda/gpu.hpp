#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "headrace/cuda/stream.hpp"
#include "headrace/memory/pinning.hpp"

namespace headrace::detail::cuda {

/// Returns an owner that runs one driver call when its last copy is destroyed.
template <class Release>
KeepAlive release_on_drop(const Context& context, void* memory, Release release) {
  return {memory, [context, release](void* /*unused*/) { context.try_run(release); }};
}

/// The result is empty if the memory is registered already, as a framework's pinned memory is.
inline KeepAlive register_host(const Context& context, Bytes bytes) {
  const CUresult result = context.try_run([&](const Driver& cu) {
    return cu.host_register(bytes.data(), bytes.size(), CU_MEMHOSTREGISTER_PORTABLE);
  });
  if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) return {};
  context.driver().check(result, ("cannot register " + format_size(bytes.size()) + " with CUDA").c_str());
  return release_on_drop(context, bytes.data(),
                         [bytes](const Driver& cu) { return cu.host_unregister(bytes.data()); });
}

class Gpu final : public Device {
 public:
  explicit Gpu(const Context& context) : context_{context} {
    context_.run("cannot query a CUDA context",
                 [&](const Driver& cu) { return cu.context_device(&device_); });
    needs_flush_ = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
                       CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER &&
                   (attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0;
  }

  [[nodiscard]] const Context& context() const noexcept { return context_; }

  /// The memory is zeroed, and in whole pages so that it can be a dma-buf.
  DeviceMemory allocate(std::size_t size) {
    if (size == 0) return {shared_from_this(), {}, {}};
    CUdeviceptr start = 0;
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (size <= SIZE_MAX / 2) {
      result = context_.try_run(
          [&](const Driver& cu) { return cu.allocate(&start, round_up(size, page_size())); });
    }
    const std::string doing = "cannot allocate " + format_size(size) + " of CUDA memory";
    if (result == CUDA_ERROR_OUT_OF_MEMORY) throw system_failure(doing, ENOMEM);
    context_.driver().check(result, doing.c_str());
    DeviceMemory memory{
        shared_from_this(),
        {pointer(start), size},
        release_on_drop(context_, pointer(start), [start](const Driver& cu) { return cu.free(start); })};
    Stream stream{context_};
    context_.run(doing.c_str(),
                 [&](const Driver& cu) { return cu.set_async(start, 0, size, stream.handle()); });
    stream.wait();
    return memory;
  }

  std::unique_ptr<CopyStream> open_stream() override { return std::make_unique<Stream>(context_); }
  KeepAlive register_host(Bytes bytes) override { return cuda::register_host(context_, bytes); }

  /// Without this attribute the caller's "synchronous" copies may return unfinished. Growable segments refuse
  /// it.
  void enable_nic_access(Bytes bytes) noexcept override {
    const unsigned on = 1;
    context_.try_run([&](const Driver& cu) {
      return cu.set_pointer_attribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address(bytes.data()));
    });
  }

  DmaBuf export_dma_buf(Bytes bytes) override {
    if (context_.driver().export_range == nullptr || attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0)
      throw Error{Errc::gpu_failure,
                  "the GPU has no dma-buf, which needs CUDA 11.7 and the open kernel modules"};
    const Bytes pages = pages_of(bytes);
    CUresult result = CUDA_SUCCESS;
    Fd file = Fd::open([&] {
      int number = -1;
      result = context_.try_run([&](const Driver& cu) {
        return cu.export_range(&number, address(pages.data()), pages.size(),
                               CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
      });
      return result == CUDA_SUCCESS ? number : -1;
    });
    context_.driver().check(result, "the driver refused a dma-buf");
    return {std::move(file), static_cast<std::uint64_t>(bytes.data() - pages.data())};
  }

  [[nodiscard]] bool needs_nic_flush() const noexcept override { return needs_flush_; }

  void flush_nic_writes() override {
    if (!needs_flush_) return;
    context_.run("cannot flush a NIC's writes to the GPU", [](const Driver& cu) {
      return cu.flush_writes(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                             CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
    });
  }

  /// In virtual memory, the driver's address range is that of one mapping. Its handle serves as the id, since
  /// no other memory gets that while it is retained.
  DeviceAllocation find_allocation(const std::byte* inside) override {
    constexpr const char* doing = "cannot find the memory's CUDA allocation";
    const Bytes whole = allocation_of(inside, doing);
    CUmemGenericAllocationHandle handle = 0;
    const auto retain = [&](const Driver& cu) { return cu.virtual_retain(&handle, whole.data()); };
    if (context_.try_run(retain) == CUDA_SUCCESS) {
      return {whole, handle, release_on_drop(context_, whole.data(), [handle](const Driver& cu) {
                return cu.virtual_release(handle);
              })};
    }
    unsigned long long id = 0;
    CUpointer_attribute which = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    void* value = &id;
    context_.run(doing,
                 [&](const Driver& cu) { return cu.pointer_attributes(1, &which, &value, address(inside)); });
    return {whole, id, {}};
  }

  IpcHandle export_ipc(const DeviceAllocation& allocation) override {
    CUipcMemHandle handle{};
    context_.run("the memory has no IPC handle",
                 [&](const Driver& cu) { return cu.ipc_export(&handle, address(allocation.bytes.data())); });
    return std::bit_cast<IpcHandle>(handle);
  }

  DeviceMemory import_ipc(const IpcHandle& handle) override {
    constexpr const char* doing =
        "cannot open an IPC handle, which needs another process and a GPU within reach";
    CUdeviceptr start = 0;
    context_.run(doing, [&](const Driver& cu) {
      return cu.ipc_open(&start, std::bit_cast<CUipcMemHandle>(handle), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    });
    KeepAlive open =
        release_on_drop(context_, pointer(start), [start](const Driver& cu) { return cu.ipc_close(start); });
    const Bytes whole = allocation_of(pointer(start), doing);
    return {shared_from_this(), {pointer(start), whole.data() + whole.size()}, std::move(open)};
  }

  Fd export_descriptor(const DeviceAllocation& allocation) override {
    CUresult result = CUDA_SUCCESS;
    Fd file = Fd::open([&] {
      int number = -1;
      result = context_.try_run([&](const Driver& cu) {
        return cu.virtual_export(&number, allocation.id, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
      });
      return result == CUDA_SUCCESS ? number : -1;
    });
    context_.driver().check(result, "the virtual memory cannot be shared by a file descriptor");
    return file;
  }

  DeviceMemory import_descriptor(const Fd& file, std::size_t size) override {
    constexpr const char* doing = "cannot map a peer's virtual memory, which needs a GPU within reach";
    CUdeviceptr start = 0;
    context_.run(doing, [&](const Driver& cu) { return cu.address_reserve(&start, size, 0, 0, 0); });
    KeepAlive reservation = release_on_drop(context_, pointer(start),
                                            [=](const Driver& cu) { return cu.address_free(start, size); });
    context_.run(doing, [&](const Driver& cu) {
      CUmemGenericAllocationHandle handle = 0;
      void* const number = pointer(static_cast<CUdeviceptr>(file.get()));
      const CUresult imported = cu.virtual_import(&handle, number, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
      if (imported != CUDA_SUCCESS) return imported;
      const CUresult mapped = cu.virtual_map(start, size, 0, handle, 0);
      // The mapping keeps the memory.
      cu.virtual_release(handle);
      return mapped;
    });
    KeepAlive mapping = release_on_drop(context_, pointer(start),
                                        [start, size, reserved = std::move(reservation)](const Driver& cu) {
                                          return cu.virtual_unmap(start, size);
                                        });
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = device_;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    context_.run(doing, [&](const Driver& cu) { return cu.set_access(start, size, &access, 1); });
    return {shared_from_this(), {pointer(start), size}, std::move(mapping)};
  }

 private:
  /// Returns zero where the driver does not know it.
  [[nodiscard]] int attribute(CUdevice_attribute which) const noexcept {
    int value = 0;
    return context_.driver().device_attribute(&value, which, device_) == CUDA_SUCCESS ? value : 0;
  }

  [[nodiscard]] Bytes allocation_of(const std::byte* inside, const char* doing) const {
    CUdeviceptr base = 0;
    std::size_t size = 0;
    context_.run(doing, [&](const Driver& cu) { return cu.address_range(&base, &size, address(inside)); });
    return {pointer(base), size};
  }

  Context context_;
  CUdevice device_ = 0;
  bool needs_flush_ = false;
};

}  // namespace headrace::detail::cuda
