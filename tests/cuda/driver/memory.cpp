#include "cuda/driver/memory.hpp"

#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "cuda/driver/engine.hpp"

namespace stand_in {
namespace {

using Allocations = std::map<CUdeviceptr, Allocation>;
using Registrations = std::map<CUdeviceptr, Registration>;

// A real driver cuts small allocations from a shared block, at this alignment.
constexpr std::size_t small_alignment = 512;
constexpr std::size_t smallest_aligned = std::size_t{1} << 20U;

// New memory is not zero. Soiling only its ends keeps large allocations cheap.
void soil(const Allocation& allocation) {
  constexpr int dirt = 0xD1;
  std::memset(allocation.aliased, dirt, page_size);
  std::memset(allocation.aliased + allocation.length() - page_size, dirt, page_size);
}

}  // namespace

Allocation* map(Allocation wanted) {
  const std::size_t length = wanted.length();
  void* const pages = ::mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  void* const aliased = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, wanted.file, 0);
  struct stat status{};
  if (pages == MAP_FAILED || aliased == MAP_FAILED || ::fstat(wanted.file, &status) != 0) {
    if (pages != MAP_FAILED) ::munmap(pages, length);
    if (aliased != MAP_FAILED) ::munmap(aliased, length);
    ::close(wanted.file);
    return nullptr;
  }
  wanted.context = current_context();
  wanted.pages = reinterpret_cast<CUdeviceptr>(pages);
  wanted.aliased = static_cast<std::byte*>(aliased);
  wanted.id = status.st_ino;
  return &the<Allocations>().emplace(wanted.pages, wanted).first->second;
}

void unmap(const Allocation& allocation) {
  release_from_engine({allocation.aliased, allocation.length()});
  ::munmap(allocation.aliased, allocation.length());
  ::munmap(reinterpret_cast<void*>(allocation.pages), allocation.length());
  ::close(allocation.file);
  the<Allocations>().erase(CUdeviceptr{allocation.pages});
}

Allocation* allocation_around(CUdeviceptr address) {
  const auto after = the<Allocations>().upper_bound(address);
  if (after == the<Allocations>().begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return allocation.pages_hold(address, 1) ? &allocation : nullptr;
}

Allocation* allocation_with_id(ino_t id, CUcontext context) {
  for (auto& [pages, allocation] : the<Allocations>()) {
    if (allocation.id == id && allocation.context == context) return &allocation;
  }
  return nullptr;
}

const Registration* registration_touching(CUdeviceptr address, std::size_t size) {
  const auto after = the<Registrations>().lower_bound(address + size);
  if (after == the<Registrations>().begin()) return nullptr;
  const Registration& registration = std::prev(after)->second;
  return registration.start + registration.size > address ? &registration : nullptr;
}

CUresult mem_alloc(CUdeviceptr* address, std::size_t size) {
  return outside_capture([&] {
    if (size == 0) return misuse(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
    if (size > abilities().largest_allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    const Allocation wanted{.file = ::memfd_create("device memory", MFD_CLOEXEC),
                            .lead = size < smallest_aligned ? small_alignment : 0,
                            .size = size,
                            .growable = abilities().growable_segments};
    if (::ftruncate(wanted.file, static_cast<off_t>(wanted.length())) != 0) {
      ::close(wanted.file);
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const Allocation* const allocation = map(wanted);
    if (allocation == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
    soil(*allocation);
    *address = allocation->base();
    ++counters().allocations;
    return CUDA_SUCCESS;
  });
}

CUresult mem_free(CUdeviceptr address) {
  return outside_capture([&] {
    const Allocation* const allocation = allocation_around(address);
    if (allocation == nullptr || allocation->base() != address || allocation->opens > 0) {
      return misuse(CUDA_ERROR_INVALID_VALUE, "a free of what cuMemAlloc did not give");
    }
    // Each importer holds a shared lock, which goes with its process too.
    if (::flock(allocation->file, LOCK_EX | LOCK_NB) != 0) {
      misuse(CUDA_SUCCESS, "a free while an importer has the memory open");
      soil(*allocation);
    }
    ::flock(allocation->file, LOCK_UN);
    CUcontext context = allocation->context;
    unmap(*allocation);
    finish_context(context);
    --counters().allocations;
    return CUDA_SUCCESS;
  });
}

CUresult host_register(void* start, std::size_t size, unsigned flags) {
  return outside_capture([&] {
    const auto address = reinterpret_cast<CUdeviceptr>(start);
    if (!abilities().host_registration) return CUDA_ERROR_NOT_SUPPORTED;
    if (size == 0 || start == nullptr || allocation_around(address) != nullptr) {
      return misuse(CUDA_ERROR_INVALID_VALUE, "a registration of what is not host memory");
    }
    if (registration_touching(address, size) != nullptr) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    the<Registrations>()[address] = {address, size, current_context(),
                                     (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0};
    counters().registered_bytes += size;
    ++counters().registrations;
    return CUDA_SUCCESS;
  });
}

CUresult host_unregister(void* start) {
  return outside_capture([&] {
    const auto found = the<Registrations>().find(reinterpret_cast<CUdeviceptr>(start));
    if (found == the<Registrations>().end()) {
      return misuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "unregistering what is not registered");
    }
    release_from_engine({static_cast<std::byte*>(start), found->second.size});
    counters().registered_bytes -= found->second.size;
    the<Registrations>().erase(found);
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
