#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/process.hpp"

/// Both `CUstream` and `cudaStream_t` point to this.
struct CUstream_st;  // NOLINT(readability-identifier-naming)

// These interfaces are what the library asks of a GPU. Only headrace/cuda.hpp implements them, so no other
// header needs the toolkit. Calls that are not `noexcept` throw `Error`, and all leave the caller's context
// as it was.
namespace headrace::detail {

/// Keeps something alive until its last copy goes, on any thread.
using KeepAlive = std::shared_ptr<void>;

/// Runs copies in order, asynchronously. One thread at a time may use it. The destructor waits for them.
class CopyStream {
 public:
  virtual ~CopyStream() = default;
  /// Each side is host or device memory.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t size) = 0;
  /// Puts a mark behind the copies so far.
  virtual void mark() = 0;
  /// Takes the oldest mark, if the stream has passed it.
  virtual bool take_mark() = 0;
  virtual void wait() = 0;
};

/// Marks a point in a stream of the caller's. The destructor waits for it.
class Fence {
 public:
  virtual ~Fence() = default;
  [[nodiscard]] virtual bool passed() noexcept = 0;
};

struct DmaBuf {
  Fd file;
  /// The memory that was asked for starts here in the file.
  std::uint64_t offset = 0;
};

/// Names a whole allocation to the other processes of a host.
using IpcHandle = std::array<std::byte, 64>;

struct IpcExport {
  IpcHandle handle{};
  const std::byte* base = nullptr;
};

class Device;

struct DeviceMemory {
  std::shared_ptr<Device> device;
  Bytes bytes;
  /// This frees or unmaps the memory. It is empty when the caller owns the memory.
  KeepAlive owner;
};

/// Stands for one context of one GPU. Any thread may use it.
class Device : public std::enable_shared_from_this<Device> {
 public:
  virtual ~Device() = default;

  /// Returns when the bytes are there. It waits for no stream of the caller's.
  virtual void copy_now(std::byte* to, const std::byte* from, std::size_t size) = 0;
  virtual std::unique_ptr<CopyStream> open_stream() = 0;
  /// Lets the copy engines reach host memory by themselves.
  virtual KeepAlive register_host(Bytes bytes) = 0;

  /// This call must precede any NIC's access to the memory.
  virtual void enable_nic_access(Bytes bytes) noexcept = 0;
  virtual DmaBuf export_dma_buf(Bytes bytes) = 0;
  /// Tells whether the GPU may miss what a NIC has finished writing, until `flush_nic_writes`.
  [[nodiscard]] virtual bool needs_nic_flush() const noexcept = 0;
  /// Makes what NICs have finished writing visible to the GPU.
  virtual void flush_nic_writes() = 0;

  virtual IpcExport export_ipc(Bytes bytes) = 0;
  virtual DeviceMemory import_ipc(const IpcHandle& handle) = 0;
};

/// Stands for the GPU driver. Any thread may use it.
class DeviceRuntime {
 public:
  virtual DeviceMemory allocate(int device, std::size_t size) = 0;
  virtual DeviceMemory adopt(int device, Bytes bytes) = 0;
  /// Gives the GPU's address as sysfs writes it, or an empty one if the driver does not know it. It makes no
  /// context.
  virtual std::string pci_address(int device) = 0;
  /// Throws if this is device memory. It never starts the driver.
  virtual void require_host(Bytes bytes) = 0;
  /// Registers pinned memory, now or once the process uses a GPU. It never starts the driver.
  virtual KeepAlive pin(Bytes bytes) = 0;
  /// Moves `fence`, which may be empty, behind the stream's present work. `home` may be null.
  virtual void record(std::unique_ptr<Fence>& fence, CUstream_st* stream, Device* home) = 0;

 protected:
  ~DeviceRuntime() = default;
};

/// This is set when a module that includes headrace/cuda.hpp is loaded, and then serves all modules. Its
/// version covers the interfaces above.
struct InstalledRuntime {
  static constexpr const char* process_key = "InstalledRuntime 2";

  std::atomic<DeviceRuntime*> runtime{nullptr};
};

/// Lets memory pass for a framework's pinned memory, which any stream may read without the library's knowing.
/// It is apart from `DeviceRuntime` so that modules of earlier releases can go on sharing that. Any thread
/// may use it, and it never starts the driver or makes a context.
class PinningRuntime {
 public:
  /// Does as `DeviceRuntime::pin`, but throws unless the memory is registered at once.
  virtual KeepAlive pin_now(Bytes bytes) = 0;
  /// Says whether the process has a context, and a driver that can `record_all`.
  virtual bool can_record_all() = 0;
  /// Gives a fence behind the present work of all streams, or none unless it `can_record_all`. It throws if a
  /// stream is being captured, and the driver then spoils that capture.
  virtual std::unique_ptr<Fence> record_all() = 0;

 protected:
  ~PinningRuntime() = default;
};

struct InstalledPinning {
  static constexpr const char* process_key = "InstalledPinning 1";

  std::atomic<PinningRuntime*> runtime{nullptr};
};

/// Returns null if no module has CUDA support.
inline PinningRuntime* find_pinning_runtime() {
  return process_wide<InstalledPinning>().runtime.load(std::memory_order_acquire);
}

/// Returns null if no module has CUDA support.
inline DeviceRuntime* find_device_runtime() {
  return process_wide<InstalledRuntime>().runtime.load(std::memory_order_acquire);
}

inline DeviceRuntime& require_device_runtime() {
  if (DeviceRuntime* const runtime = find_device_runtime()) return *runtime;
  throw Error{
      Errc::no_gpu,
      "this program was built without CUDA: include <headrace/cuda.hpp> in one of its files, and link "
      "headrace::cuda"};
}

}  // namespace headrace::detail
