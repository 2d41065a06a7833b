// Initialisation, devices, and each thread's stack of contexts.
#include <pthread.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "cuda/driver/entry.hpp"

namespace stand_in {
namespace {

struct Machine {
  int devices = 0;
  bool forked = false;
  std::array<CUctx_st, most_devices> primaries{};
};

struct ContextStack {
  std::array<CUcontext, 16> entries{};
  std::size_t depth = 0;
};

thread_local ContextStack stack;

std::size_t bit_of(CUdevice device) { return std::size_t{1} << static_cast<unsigned>(device); }

template <class Body>
CUresult on_device(CUdevice device, Body body) {
  return when_initialised([&] {
    if (device < 0 || device >= the<Machine>().devices) return CUDA_ERROR_INVALID_DEVICE;
    body();
    return CUDA_SUCCESS;
  });
}

int attribute_value(CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    // No host has this domain, so only a topology file can place these GPUs.
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: return 0xfffe;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return 0x10 + device;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: return abilities().dma_buf ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED: return abilities().host_registration ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      return CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return abilities().needs_flush ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE
                                     : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES;
    default: return 0;
  }
}

}  // namespace

bool forked() { return the<Machine>().forked; }
bool initialised() { return the<Machine>().devices > 0; }
CUcontext current_context() { return stack.depth > 0 ? stack.entries.at(stack.depth - 1) : nullptr; }

CUresult init(unsigned flags) {
  if (forked()) return CUDA_ERROR_NOT_INITIALIZED;
  const std::lock_guard lock{the<std::mutex>()};
  ++counters().initialisations;
  if (flags != 0) return misuse(CUDA_ERROR_INVALID_VALUE, "flags for cuInit");
  if (initialised()) return CUDA_SUCCESS;
  const char* const visible = secure_getenv("CUDA_VISIBLE_DEVICES");
  if (abilities().devices == 0 || (visible != nullptr && *visible == '\0')) return CUDA_ERROR_NO_DEVICE;
  the<Machine>().devices = abilities().devices;
  ::pthread_atfork(nullptr, nullptr, [] { the<Machine>().forked = true; });
  return CUDA_SUCCESS;
}

CUresult driver_get_version(int* version) {
  *version = abilities().version;
  return CUDA_SUCCESS;
}

CUresult device_get_count(int* count) {
  return on_device(0, [&] { *count = the<Machine>().devices; });
}

CUresult device_get(CUdevice* device, int ordinal) {
  return on_device(ordinal, [&] { *device = ordinal; });
}

CUresult device_get_name(char* name, int room, CUdevice device) {
  return on_device(device,
                   [&] { std::snprintf(name, static_cast<std::size_t>(room), "stand-in %d", device); });
}

CUresult device_get_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return on_device(device, [&] { *value = attribute_value(attribute, device); });
}

CUresult primary_retain(CUcontext* context, CUdevice device) {
  return on_device(device, [&] {
    *context = &the<Machine>().primaries.at(static_cast<std::size_t>(device));
    (*context)->device = device;
    counters().contexts |= bit_of(device);
  });
}

// The context stays, as it does while anything else in the process holds it.
CUresult primary_release(CUdevice device) {
  return on_device(device, [] {});
}

CUresult primary_get_state(CUdevice device, unsigned* flags, int* active) {
  return on_device(device, [&] {
    *flags = 0;
    *active = (counters().contexts & bit_of(device)) != 0 ? 1 : 0;
  });
}

CUresult ctx_get_current(CUcontext* context) {
  return on_device(0, [&] { *context = current_context(); });
}

CUresult ctx_set_current(CUcontext context) {
  return on_device(0, [&] {
    if (stack.depth > 0) --stack.depth;
    if (context != nullptr) stack.entries.at(stack.depth++) = context;
  });
}

CUresult ctx_get_device(CUdevice* device) {
  return when_initialised([&] {
    if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_context()->device;
    return CUDA_SUCCESS;
  });
}

CUresult ctx_push(CUcontext context) {
  return when_initialised([&] {
    if (context == nullptr) return misuse(CUDA_ERROR_INVALID_CONTEXT, "a null context pushed");
    if (stack.depth == stack.entries.size()) return misuse(CUDA_ERROR_OUT_OF_MEMORY, "contexts never popped");
    stack.entries.at(stack.depth++) = context;
    return CUDA_SUCCESS;
  });
}

CUresult ctx_pop(CUcontext* context) {
  return when_initialised([&] {
    if (stack.depth == 0) return misuse(CUDA_ERROR_INVALID_CONTEXT, "no context to pop");
    if (context != nullptr) *context = current_context();
    --stack.depth;
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
