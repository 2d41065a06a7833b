// What tests may change in the stand-in driver and read from it, while no other thread is inside it.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace stand_in {

inline constexpr int most_devices = 2;

struct Abilities {
  int version = CUDA_VERSION;
  int devices = most_devices;  // read by cuInit
  bool dma_buf = true;
  bool host_registration = true;
  bool ipc_export = true;
  bool ipc_import = true;
  bool needs_flush = false;        // a NIC's writes are unordered until cuFlushGPUDirectRDMAWrites
  bool growable_segments = false;  // cuMemAlloc's memory is mapped in segments, and cannot be shared
  bool batch_copies = true;        // if not, the driver has the call and refuses it
  std::size_t largest_allocation = std::size_t{8} << 30U;
};

inline constexpr std::size_t segment_size = std::size_t{2} << 20U;

struct Counters {
  // As things are now.
  std::size_t contexts = 0;  // one bit for each device
  std::size_t allocations = 0;
  std::size_t imports = 0;
  std::size_t virtual_handles = 0;
  std::size_t reservations = 0;
  std::size_t registered_bytes = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t pending_copies = 0;

  // Since the process began.
  std::size_t initialisations = 0;
  std::size_t registrations = 0;
  std::size_t ipc_opens = 0;
  std::size_t descriptor_imports = 0;
  std::size_t copy_calls = 0;  // asynchronous ones, each of which may have many copies
  std::size_t event_records = 0;
  std::size_t blocking_waits = 0;  // for a stream or an event
  std::size_t flushes = 0;
  std::size_t pageable_bytes = 0;  // copied to or from host memory that was not registered
  std::size_t stalls_waited_out = 0;

  // Mistakes of the caller's, which hardware refuses or punishes.
  std::size_t misuses = 0;
  const char* last_misuse = "";
};

// The contents of the memfd that stands for a dma-buf.
struct DmaBuf {
  CUdeviceptr address = 0;
  std::size_t size = 0;
};

struct Control {
  Abilities abilities;
  Counters counters;

  // While set, no query finds a copy done. A call that blocks still does.
  bool copies_held = false;

  // While set, some non-blocking stream is being captured in the global mode. It may change while the driver
  // is in use.
  std::atomic<bool> capturing{false};

  // While set, cuEventQuery gives it, and the context is sound.
  CUresult query_error = CUDA_SUCCESS;

  // Once set, every call that needs a context gives it, and no work runs.
  CUresult sticky_error = CUDA_SUCCESS;

  // Queues a slow kernel. It ends when a call blocks on it; `resume` ends the oldest.
  void (*stall)(CUstream) = nullptr;
  void (*resume)(CUstream) = nullptr;

  // Where a DMA engine finds this range; null unless it lies in the pages of one device allocation.
  std::byte* (*alias)(CUdeviceptr, std::size_t size) = nullptr;
};

// The name, for dlsym, of a function that gives a `Control*`. A real driver has none.
inline constexpr const char* control_symbol = "cuda_stand_in_control";

}  // namespace stand_in
