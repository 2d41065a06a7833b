// What the driver tells about an address.
#include <algorithm>

#include "cuda/driver/memory.hpp"

namespace stand_in {
namespace {

struct Range {
  CUdeviceptr start = 0;
  std::size_t size = 0;
};

// The defaults are those of memory that the driver does not know.
struct Facts {
  unsigned type = 0;
  CUcontext context = nullptr;
  int ordinal = CU_DEVICE_INVALID;
  Range reserved;
  Range mapped;
  unsigned long long id = 0;
  bool legacy_ipc = false;
  bool sync_memops = false;
};

Facts facts_about(CUdeviceptr address) {
  Facts facts;
  if (const Allocation* const found = allocation_around(address);
      found != nullptr && found->holds(address, 1)) {
    facts = {.type = CU_MEMORYTYPE_DEVICE,
             .context = found->growable ? nullptr : found->context,
             .ordinal = found->context->device,
             .reserved = {found->base(), found->size},
             .mapped = {found->base(), found->size},
             .id = static_cast<unsigned long long>(found->id) << 16U,
             .legacy_ipc = !found->growable,
             .sync_memops = found->sync_memops};
    if (found->growable) {
      const std::size_t index = (address - found->base()) / segment_size;
      const std::size_t offset = index * segment_size;
      facts.mapped = {found->base() + offset, std::min(segment_size, found->size - offset)};
      facts.id += index;
    }
  } else if (const VirtualMapping* const mapping = mapping_around(address)) {
    facts.type = CU_MEMORYTYPE_DEVICE;
    facts.ordinal = mapping->device;
    facts.reserved = facts.mapped = {mapping->start, mapping->size};
    facts.id = mapping->handle;
  } else if (const Registration* const host = registration_touching(address, 1)) {
    facts.type = CU_MEMORYTYPE_HOST;
    facts.context = host->context;
    facts.ordinal = host->context->device;
    facts.reserved = facts.mapped = {host->start, host->size};
  }
  return facts;
}

template <class Value>
bool put(void* where, Value value) {
  *static_cast<Value*>(where) = value;
  return true;
}

bool tell(const Facts& facts, CUdeviceptr address, CUpointer_attribute attribute, void* where) {
  const bool on_device = facts.type == CU_MEMORYTYPE_DEVICE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return put(where, facts.type);
    case CU_POINTER_ATTRIBUTE_CONTEXT: return put(where, facts.context);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return put(where, facts.ordinal);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return put(where, facts.type != 0 ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER: return put(where, on_device ? 0 : address);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return put(where, facts.reserved.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return put(where, facts.reserved.size);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: return put(where, facts.mapped.start);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: return put(where, facts.mapped.size);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return put(where, facts.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return put(where, false);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: return put(where, on_device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: return put(where, facts.legacy_ipc);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: return put(where, facts.sync_memops);
    default: return false;
  }
}

}  // namespace

CUresult pointer_get_attributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  return when_initialised([&] {
    const Facts facts = facts_about(address);
    for (unsigned index = 0; index < count; ++index) {
      if (!tell(facts, address, attributes[index], values[index])) {
        return misuse(CUDA_ERROR_INVALID_VALUE, "a pointer attribute that the stand-in lacks");
      }
    }
    return CUDA_SUCCESS;
  });
}

CUresult pointer_set_attribute(const void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return in_context([&] {
    Allocation* const allocation = allocation_around(address);
    if (allocation == nullptr || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
      return CUDA_ERROR_INVALID_VALUE;
    if (allocation->growable) return CUDA_ERROR_NOT_SUPPORTED;
    allocation->sync_memops = *static_cast<const unsigned*>(value) != 0;
    return CUDA_SUCCESS;
  });
}

CUresult mem_get_address_range(CUdeviceptr* start, std::size_t* size, CUdeviceptr address) {
  return in_context([&] {
    const Facts facts = facts_about(address);
    if (facts.type == 0) return CUDA_ERROR_NOT_FOUND;
    if (start != nullptr) *start = facts.mapped.start;
    if (size != nullptr) *size = facts.mapped.size;
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
