// How calls and errors are found by name.
#include <array>
#include <string_view>

#include "cuda/driver/engine.hpp"
#include "cuda/driver/memory.hpp"

namespace stand_in {
namespace {

struct Symbol {
  std::string_view name;
  int version;
  int next_version;
  void* address;
};

struct ErrorText {
  CUresult code;
  const char* name;
  const char* words;
};

#define STAND_IN_ERROR(code, words) \
  ErrorText { code, #code, words }
constexpr std::array error_texts{
    STAND_IN_ERROR(CUDA_SUCCESS, "no error"),
    STAND_IN_ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    STAND_IN_ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    STAND_IN_ERROR(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    STAND_IN_ERROR(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    STAND_IN_ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    STAND_IN_ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    STAND_IN_ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    STAND_IN_ERROR(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    STAND_IN_ERROR(CUDA_ERROR_NOT_READY, "device not ready"),
    STAND_IN_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    STAND_IN_ERROR(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the memory range is already mapped"),
    STAND_IN_ERROR(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "the memory range is not registered"),
    STAND_IN_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    STAND_IN_ERROR(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "operation failed due to an error during capture"),
    STAND_IN_ERROR(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
};
#undef STAND_IN_ERROR

CUresult describe(CUresult code, const char* ErrorText::* part, const char** text) {
  *text = nullptr;
  for (const ErrorText& known : error_texts) {
    if (known.code == code) *text = known.*part;
  }
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

// For a version with another prototype, a real driver gives a function that the caller would misuse.
// This one gives none.
CUresult get_proc_address(const char* name, void** address, int version, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* status) {
#define STAND_IN_SYMBOL(name, base, suffix, version, next) \
  Symbol{#base, version, next, reinterpret_cast<void*>(&(name))},
  static const std::array symbols{STAND_IN_CALLS(STAND_IN_SYMBOL)};
#undef STAND_IN_SYMBOL

  *address = nullptr;
  if (version > abilities().version) return CUDA_ERROR_INVALID_VALUE;
  CUdriverProcAddressQueryResult outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const Symbol& symbol : symbols) {
    if (symbol.name != name || *address != nullptr) continue;
    const bool fits =
        version >= symbol.version && (symbol.next_version == 0 || version < symbol.next_version);
    outcome = fits ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (fits) *address = symbol.address;
  }
  if (status != nullptr) *status = outcome;
  return CUDA_SUCCESS;
}

CUresult old_get_proc_address(const char* name, void** address, int version, cuuint64_t flags) {
  const CUresult result = get_proc_address(name, address, version, flags, nullptr);
  return result == CUDA_SUCCESS && *address == nullptr ? CUDA_ERROR_NOT_FOUND : result;
}

CUresult get_error_name(CUresult code, const char** text) { return describe(code, &ErrorText::name, text); }

CUresult get_error_string(CUresult code, const char** text) {
  return describe(code, &ErrorText::words, text);
}

extern "C" [[gnu::visibility("default")]] Control* cuda_stand_in_control() {
  control().stall = [](CUstream stream) {
    in_context([&] { return on_stream(stream, [](Stream& found) { return found.stall(); }); });
  };
  control().resume = [](CUstream stream) {
    in_context([&] { return on_stream(stream, [](Stream& found) { return found.resume(); }); });
  };
  control().alias = [](CUdeviceptr address, std::size_t size) -> std::byte* {
    const std::lock_guard lock{the<std::mutex>()};
    const Allocation* const allocation = allocation_around(address);
    return allocation != nullptr && allocation->pages_hold(address, size) ? allocation->alias(address)
                                                                          : nullptr;
  };
  return &control();
}

}  // namespace stand_in
