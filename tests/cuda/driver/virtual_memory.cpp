// Memory that is made apart from its addresses, as PyTorch's expandable segments are. It is a memfd, and
// lives while any process has a handle, a mapping or a descriptor of it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>

#include "cuda/driver/engine.hpp"
#include "cuda/driver/memory.hpp"

namespace stand_in {
namespace {

struct Physical {
  int file = -1;
  std::size_t size = 0;
  CUdevice device = 0;
  bool shareable = false;
  std::size_t handles = 1;
  std::size_t mappings = 0;
};

// Its device addresses are followed by as many for the copy engine.
struct Reservation {
  CUdeviceptr start = 0;
  std::size_t size = 0;

  [[nodiscard]] std::byte* alias(CUdeviceptr address) const {
    return reinterpret_cast<std::byte*>(address + size);
  }
};

struct VirtualMemory {
  std::map<CUmemGenericAllocationHandle, Physical> physical;
  std::map<CUdeviceptr, Reservation> reservations;
  std::map<CUdeviceptr, VirtualMapping> mappings;
};

VirtualMemory& state() { return the<VirtualMemory>(); }

template <class Range>
Range* range_around(std::map<CUdeviceptr, Range>& ranges, CUdeviceptr address) {
  const auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  Range& range = std::prev(after)->second;
  return address - range.start < range.size ? &range : nullptr;
}

// A handle's value is used again as soon as it is free.
CUmemGenericAllocationHandle add_physical(const Physical& physical) {
  CUmemGenericAllocationHandle handle = 1;
  while (state().physical.contains(handle)) ++handle;
  state().physical.emplace(handle, physical);
  ++counters().virtual_handles;
  return handle;
}

void free_if_unused(CUmemGenericAllocationHandle handle) {
  const Physical& physical = state().physical.at(handle);
  if (physical.handles != 0 || physical.mappings != 0) return;
  ::close(physical.file);
  state().physical.erase(handle);
}

template <class Body>
CUresult on_handle(CUmemGenericAllocationHandle handle, Body body) {
  return when_healthy([&] {
    const auto found = state().physical.find(handle);
    if (found == state().physical.end() || found->second.handles == 0)
      return misuse(CUDA_ERROR_INVALID_VALUE, "no such handle of virtual memory");
    return body(found->second);
  });
}

}  // namespace

const VirtualMapping* mapping_around(CUdeviceptr address) { return range_around(state().mappings, address); }
bool is_reserved(CUdeviceptr address) { return range_around(state().reservations, address) != nullptr; }

std::byte* virtual_alias(CUdeviceptr address, std::size_t size) {
  const Reservation* const reservation = range_around(state().reservations, address);
  if (reservation == nullptr || address + size > reservation->start + reservation->size) return nullptr;
  for (CUdeviceptr at = address; at < address + size;) {
    const VirtualMapping* const mapping = mapping_around(at);
    if (mapping == nullptr || (mapping->accessible >> current_context()->device & 1U) == 0) return nullptr;
    at = mapping->start + mapping->size;
  }
  return reservation->alias(address);
}

CUresult get_granularity(std::size_t* granularity, const CUmemAllocationProp* /*properties*/,
                         CUmemAllocationGranularity_flags /*option*/) {
  *granularity = segment_size;
  return CUDA_SUCCESS;
}

CUresult address_reserve(CUdeviceptr* start, std::size_t size, std::size_t /*alignment*/,
                         CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  return when_healthy([&] {
    if (size == 0 || size % segment_size != 0 || size > SIZE_MAX / 2) return CUDA_ERROR_INVALID_VALUE;
    void* const pages =
        ::mmap(nullptr, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *start = reinterpret_cast<CUdeviceptr>(pages);
    state().reservations[*start] = {*start, size};
    ++counters().reservations;
    return CUDA_SUCCESS;
  });
}

CUresult address_free(CUdeviceptr start, std::size_t size) {
  return when_healthy([&] {
    const auto found = state().reservations.find(start);
    const auto mapping = state().mappings.lower_bound(start);
    if (found == state().reservations.end() || found->second.size != size ||
        (mapping != state().mappings.end() && mapping->first < start + size))
      return misuse(CUDA_ERROR_INVALID_VALUE, "a free of what is not a whole, unmapped reservation");
    ::munmap(reinterpret_cast<void*>(start), 2 * size);
    state().reservations.erase(found);
    --counters().reservations;
    return CUDA_SUCCESS;
  });
}

CUresult mem_create(CUmemGenericAllocationHandle* handle, std::size_t size,
                    const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  return when_healthy([&] {
    if (size == 0 || size % segment_size != 0)
      return misuse(CUDA_ERROR_INVALID_VALUE, "a size off the granularity");
    const int file = ::memfd_create("virtual device memory", MFD_CLOEXEC);
    if (::ftruncate(file, static_cast<off_t>(size)) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
    const bool shareable = properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    *handle =
        add_physical({.file = file, .size = size, .device = properties->location.id, .shareable = shareable});
    return CUDA_SUCCESS;
  });
}

CUresult mem_release(CUmemGenericAllocationHandle handle) {
  return on_handle(handle, [&](Physical& physical) {
    --physical.handles;
    --counters().virtual_handles;
    free_if_unused(handle);
    return CUDA_SUCCESS;
  });
}

CUresult mem_map(CUdeviceptr start, std::size_t size, std::size_t offset, CUmemGenericAllocationHandle handle,
                 unsigned long long /*flags*/) {
  return on_handle(handle, [&](Physical& physical) {
    const Reservation* const reservation = range_around(state().reservations, start);
    if (reservation == nullptr || start + size > reservation->start + reservation->size || offset != 0 ||
        mapping_around(start) != nullptr)
      return misuse(CUDA_ERROR_INVALID_VALUE, "a mapping of what is not a free part of a reservation");
    if (size != physical.size) return CUDA_ERROR_NOT_SUPPORTED;
    if (::mmap(reservation->alias(start), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical.file,
               0) == MAP_FAILED)
      return CUDA_ERROR_OUT_OF_MEMORY;
    state().mappings[start] = {.start = start, .size = size, .handle = handle, .device = physical.device};
    ++physical.mappings;
    return CUDA_SUCCESS;
  });
}

CUresult mem_unmap(CUdeviceptr start, std::size_t size) {
  return when_healthy([&] {
    const auto found = state().mappings.find(start);
    if (found == state().mappings.end() || found->second.size != size)
      return misuse(CUDA_ERROR_INVALID_VALUE, "unmapping what is not one whole mapping");
    std::byte* const alias = range_around(state().reservations, start)->alias(start);
    release_from_engine({alias, size});
    if (::mmap(alias, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
      return CUDA_ERROR_OUT_OF_MEMORY;
    --state().physical.at(found->second.handle).mappings;
    free_if_unused(found->second.handle);
    state().mappings.erase(found);
    return CUDA_SUCCESS;
  });
}

CUresult mem_set_access(CUdeviceptr start, std::size_t size, const CUmemAccessDesc* access,
                        std::size_t count) {
  return when_healthy([&] {
    for (CUdeviceptr at = start; at < start + size;) {
      VirtualMapping* const mapping = range_around(state().mappings, at);
      if (mapping == nullptr) return misuse(CUDA_ERROR_INVALID_VALUE, "access to what is not mapped");
      for (const CUmemAccessDesc& granted : std::span{access, count})
        mapping->accessible |= 1U << static_cast<unsigned>(granted.location.id);
      at = mapping->start + mapping->size;
    }
    return CUDA_SUCCESS;
  });
}

CUresult mem_retain(CUmemGenericAllocationHandle* handle, void* address) {
  return when_healthy([&] {
    const VirtualMapping* const mapping = mapping_around(reinterpret_cast<CUdeviceptr>(address));
    if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
    *handle = mapping->handle;
    ++state().physical.at(*handle).handles;
    ++counters().virtual_handles;
    return CUDA_SUCCESS;
  });
}

CUresult mem_export(void* shareable, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                    unsigned long long /*flags*/) {
  return on_handle(handle, [&](const Physical& physical) {
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !physical.shareable)
      return CUDA_ERROR_INVALID_VALUE;
    *static_cast<int*>(shareable) = ::fcntl(physical.file, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
  });
}

// The descriptor is the pointer's value, and stays the caller's.
CUresult mem_import(CUmemGenericAllocationHandle* handle, void* shareable, CUmemAllocationHandleType type) {
  return when_healthy([&] {
    const auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(shareable));
    struct stat status{};
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || ::fstat(file, &status) != 0)
      return misuse(CUDA_ERROR_INVALID_VALUE, "an import of what is no descriptor");
    if (!abilities().ipc_import) return CUDA_ERROR_NOT_SUPPORTED;
    *handle = add_physical(
        {.file = ::fcntl(file, F_DUPFD_CLOEXEC, 0), .size = static_cast<std::size_t>(status.st_size)});
    ++counters().descriptor_imports;
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
