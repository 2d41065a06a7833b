#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/process.hpp"
#include "headrace/core/time.hpp"

/// Both `CUstream` and `cudaStream_t` point to this.
struct CUstream_st;  // NOLINT(readability-identifier-naming)

// These interfaces are what the library asks of a GPU. Only headrace/cuda.hpp implements them, so no other
// header needs the toolkit. Calls that are not `noexcept` throw `Error`, and all leave the caller's context
// as it was.
namespace headrace::detail {

/// Keeps something alive until its last copy goes, on any thread.
using KeepAlive = std::shared_ptr<void>;

/// Describes a copy, each side of which is host or device memory.
struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t size = 0;
  /// Each side lies in the same allocation as in the copy before, so that one call may serve both.
  bool same_allocations = false;
};

/// Runs batches of copies in order, asynchronously. One thread at a time may use it. The destructor waits for
/// them.
class CopyStream {
 public:
  virtual ~CopyStream() = default;
  /// Starts the copies, which may run in any order.
  virtual void start_batch(std::span<const Copy> copies) = 0;
  /// Takes the oldest batch, if it has ended.
  virtual bool take_batch() = 0;
  virtual void wait() = 0;
  /// Says why a batch may take a driver call for each copy. It is empty if none does.
  [[nodiscard]] virtual std::string_view why_unbatched() const noexcept = 0;
};

/// Marks a point in a stream of the caller's. The destructor waits for it.
class Fence {
 public:
  virtual ~Fence() = default;
  [[nodiscard]] virtual bool passed() noexcept = 0;
};

/// Marks a point in a stream of the caller's, for requests to follow. The destructor does not wait. One
/// thread at a time may use it.
class StreamMark {
 public:
  /// A GPU wakes nobody, so a mark is asked this often.
  static constexpr Duration poll_interval = std::chrono::microseconds{20};

  virtual ~StreamMark() = default;
  [[nodiscard]] virtual bool is_pending() noexcept = 0;
  /// Says why the stream's work did not end well, once the mark is no longer pending.
  [[nodiscard]] virtual Failure failure() const = 0;
};

/// This is thrown for a stream that is being captured into a graph.
class StreamIsCaptured : public Error {
 public:
  StreamIsCaptured()
      : Error{
            Errc::gpu_failure,
            "cannot wait for a CUDA stream while it is being captured into a graph; end the capture first"} {}
};

struct DmaBuf {
  Fd file;
  /// The memory that was asked for starts here in the file.
  std::uint64_t offset = 0;
};

/// Names a whole allocation to the other processes of a host.
using IpcHandle = std::array<std::byte, 64>;

/// Describes what the driver shares as one: an allocation, or one mapping of virtual memory.
struct DeviceAllocation {
  Bytes bytes;
  /// Other memory that comes to lie at this address has another id, for as long as this object lives.
  std::uint64_t id = 0;
  /// Only virtual memory has this. It is shared by a descriptor, and its owner may free it while a peer still
  /// maps it.
  KeepAlive virtual_memory;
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

  virtual DeviceAllocation find_allocation(const std::byte* inside) = 0;
  /// The first two share an ordinary allocation, and the other two virtual memory.
  virtual IpcHandle export_ipc(const DeviceAllocation& allocation) = 0;
  virtual DeviceMemory import_ipc(const IpcHandle& handle) = 0;
  virtual Fd export_descriptor(const DeviceAllocation& allocation) = 0;
  virtual DeviceMemory import_descriptor(const Fd& file, std::size_t size) = 0;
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
  /// Marks the stream's present work. A default stream is that of `owner`, or if that is null, of the current
  /// context.
  virtual std::unique_ptr<StreamMark> mark(CUstream_st* stream, Device* owner) = 0;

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
/// Any thread may use it, and it never starts the driver or makes a context.
class PinningRuntime {
 public:
  /// Does as `DeviceRuntime::pin`, but throws unless the memory is registered at once.
  virtual KeepAlive pin_now(Bytes bytes) = 0;
  /// Says whether the process has a context, and a driver that can `record_all`.
  virtual bool can_record_all() = 0;
  /// Gives a fence behind the present work of all streams, or none unless it `can_record_all`. It throws if a
  /// stream is being captured. The driver then spoils that capture, if the stream is a non-blocking one.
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
