// Copies, which block or not by the kinds of memory at their ends, as the driver's manual lays down.
#include <optional>

#include "cuda/driver/engine.hpp"
#include "cuda/driver/memory.hpp"

namespace stand_in {
namespace {

struct End {
  enum class Kind : std::uint8_t { device, registered, pageable };

  Kind kind;
  std::byte* bytes;
  bool sync_memops = false;
};

// Nothing for a range that lies partly in an allocation or a registration.
std::optional<End> end_at(CUdeviceptr address, std::size_t size) {
  if (const Allocation* const found = allocation_around(address)) {
    if (!found->holds(address, size)) return std::nullopt;
    return End{End::Kind::device, found->alias(address), found->sync_memops};
  }
  auto* const bytes = reinterpret_cast<std::byte*>(address);
  const Registration* const host = registration_touching(address, 1);
  if (host == nullptr) return End{End::Kind::pageable, bytes};
  if (address + size > host->start + host->size) return std::nullopt;
  return End{
      host->portable || host->context == current_context() ? End::Kind::registered : End::Kind::pageable,
      bytes};
}

CUresult copy(CUdeviceptr destination, CUdeviceptr source, std::size_t size, CUstream handle,
              bool synchronous) {
  return in_context([&] {
    return on_stream(handle, [&](Stream& stream) {
      if (size == 0) return CUDA_SUCCESS;
      const std::optional<End> to = end_at(destination, size);
      const std::optional<End> from = end_at(source, size);
      if (!to || !from) return misuse(CUDA_ERROR_INVALID_VALUE, "a copy that passes the end of its memory");

      const bool pageable = to->kind == End::Kind::pageable || from->kind == End::Kind::pageable;
      if (pageable) counters().pageable_bytes += size;
      if (pageable && to->kind == End::Kind::device) {
        stream.queue_upload(to->bytes, from->bytes, size);
        if (synchronous && to->sync_memops) stream.finish();
      } else {
        stream.queue({.kind = Work::Kind::copy, .to = to->bytes, .from = from->bytes, .size = size});
        const bool on_host = to->kind != End::Kind::device && from->kind != End::Kind::device;
        if (synchronous || pageable || on_host) stream.finish();
      }
      return CUDA_SUCCESS;
    });
  });
}

}  // namespace

CUresult memcpy_async(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return copy(to, from, size, stream, false);
}

CUresult memcpy_to_device(CUdeviceptr to, const void* from, std::size_t size) {
  return copy(to, reinterpret_cast<CUdeviceptr>(from), size, nullptr, true);
}

CUresult memcpy_to_host(void* to, CUdeviceptr from, std::size_t size) {
  return copy(reinterpret_cast<CUdeviceptr>(to), from, size, nullptr, true);
}

CUresult memset_async(CUdeviceptr address, unsigned char value, std::size_t size, CUstream handle) {
  return in_context([&] {
    return on_stream(handle, [&](Stream& stream) {
      const std::optional<End> to = end_at(address, size);
      if (!to || to->kind == End::Kind::pageable) return misuse(CUDA_ERROR_INVALID_VALUE, "a stray memset");
      stream.queue({.kind = Work::Kind::set, .to = to->bytes, .size = size, .value = std::byte{value}});
      return CUDA_SUCCESS;
    });
  });
}

}  // namespace stand_in
