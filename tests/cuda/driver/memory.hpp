// Device memory, whose addresses fault when the CPU touches them, and registered host memory.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <span>

#include "cuda/driver/entry.hpp"

namespace stand_in {

inline constexpr std::size_t page_size = 4096;

// A memfd, mapped twice: with no access at the device address, and elsewhere for the copy engine.
struct Allocation {
  [[nodiscard]] CUdeviceptr base() const { return pages + lead; }
  [[nodiscard]] std::size_t length() const { return (lead + size + page_size - 1) / page_size * page_size; }
  [[nodiscard]] std::byte* alias(CUdeviceptr address) const { return aliased + (address - pages); }

  [[nodiscard]] bool holds(CUdeviceptr address, std::size_t bytes) const {
    return address >= base() && bytes <= size && address - base() <= size - bytes;
  }
  [[nodiscard]] bool pages_hold(CUdeviceptr address, std::size_t bytes) const {
    return address >= pages && bytes <= length() && address - pages <= length() - bytes;
  }

  int file = -1;
  std::size_t lead = 0;  // from the first page's start to the allocation's
  std::size_t size = 0;
  bool growable = false;
  std::size_t opens = 0;  // of its IPC handle; zero for this process's own memory

  CUcontext context = nullptr;
  CUdeviceptr pages = 0;
  std::byte* aliased = nullptr;
  ino_t id = 0;
  bool sync_memops = false;
};

// Takes over the file, and gives the allocation its addresses in the current context. Null if it cannot.
Allocation* map(Allocation wanted);
void unmap(const Allocation& allocation);

// The allocation that has `address` in its pages, or null.
Allocation* allocation_around(CUdeviceptr address);
Allocation* allocation_with_id(ino_t id, CUcontext context);

// One mapping of virtual memory.
struct VirtualMapping {
  CUdeviceptr start = 0;
  std::size_t size = 0;
  CUmemGenericAllocationHandle handle = 0;
  CUdevice device = 0;
  unsigned accessible = 0;  // one bit for each device
};

// The mapping that has `address`, or null.
const VirtualMapping* mapping_around(CUdeviceptr address);

// Tells whether `address` has been reserved for virtual memory, mapped or not.
bool is_reserved(CUdeviceptr address);

// Where the current context's copy engine finds this virtual memory; null unless it may access all of it.
std::byte* virtual_alias(CUdeviceptr address, std::size_t size);

struct Registration {
  CUdeviceptr start = 0;
  std::size_t size = 0;
  CUcontext context = nullptr;
  bool portable = false;
};

// One that overlaps the range, or null.
const Registration* registration_touching(CUdeviceptr address, std::size_t size);

}  // namespace stand_in
