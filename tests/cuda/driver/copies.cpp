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
  if (is_reserved(address)) {
    std::byte* const alias = virtual_alias(address, size);
    return alias != nullptr ? std::optional{End{End::Kind::device, alias}} : std::nullopt;
  }
  auto* const bytes = reinterpret_cast<std::byte*>(address);
  const Registration* const host = registration_touching(address, 1);
  if (host == nullptr) return End{End::Kind::pageable, bytes};
  if (address + size > host->start + host->size) return std::nullopt;
  return End{
      host->portable || host->context == current_context() ? End::Kind::registered : End::Kind::pageable,
      bytes};
}

CUresult queue_copy(Stream& stream, CUdeviceptr destination, CUdeviceptr source, std::size_t size,
                    bool synchronous) {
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
}

CUresult copy_and_wait(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return outside_capture([&] {
    return on_stream(nullptr, [&](Stream& stream) { return queue_copy(stream, to, from, size, true); });
  });
}

template <class Body>
CUresult on_copy_call(CUstream handle, Body body) {
  return in_context([&] {
    ++counters().copy_calls;
    return on_stream(handle, body);
  });
}

}  // namespace

CUresult memcpy_async(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream handle) {
  return on_copy_call(handle, [&](Stream& stream) { return queue_copy(stream, to, from, size, false); });
}

// Each side must lie in one allocation, with its gaps.
CUresult memcpy_2d_async(const CUDA_MEMCPY2D* copy, CUstream handle) {
  return on_copy_call(handle, [&](Stream& stream) {
    const std::size_t width = copy->WidthInBytes;
    const auto fits = [&](CUmemorytype type, CUdeviceptr start, std::size_t pitch) {
      return type == CU_MEMORYTYPE_UNIFIED && pitch >= width && pitch <= INT32_MAX &&
             end_at(start, (copy->Height - 1) * pitch + width);
    };
    if (!fits(copy->srcMemoryType, copy->srcDevice, copy->srcPitch) ||
        !fits(copy->dstMemoryType, copy->dstDevice, copy->dstPitch))
      return misuse(CUDA_ERROR_INVALID_VALUE, "a 2-D copy with a bad pitch, or across allocations");
    for (std::size_t row = 0; row < copy->Height; ++row)
      queue_copy(stream, copy->dstDevice + row * copy->dstPitch, copy->srcDevice + row * copy->srcPitch,
                 width, false);
    return CUDA_SUCCESS;
  });
}

// The copies of a batch have no order, so they run backwards.
// NOLINTBEGIN(readability-non-const-parameter): the prototype is the toolkit's
CUresult memcpy_batch_async(CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes, std::size_t count,
                            CUmemcpyAttributes_v1* attributes, std::size_t* first_copies,
                            std::size_t attribute_count, std::size_t* failed_index, CUstream handle) {
  return on_copy_call(handle, [&](Stream& stream) {
    constexpr int in_stream_order = 1;
    *failed_index = SIZE_MAX;
    if (!abilities().batch_copies) return CUDA_ERROR_NOT_SUPPORTED;
    if (stream.is_default || attribute_count == 0 || attribute_count > count || first_copies[0] != 0 ||
        attributes[0].srcAccessOrder != in_stream_order)
      return misuse(CUDA_ERROR_INVALID_VALUE, "a batch on the legacy stream, or with bad attributes");
    for (std::size_t index = count; index-- > 0;) {
      const CUresult result = queue_copy(stream, to[index], from[index], sizes[index], false);
      if (result == CUDA_SUCCESS) continue;
      *failed_index = index;
      return result;
    }
    return CUDA_SUCCESS;
  });
}
// NOLINTEND(readability-non-const-parameter)

CUresult memcpy_to_device(CUdeviceptr to, const void* from, std::size_t size) {
  return copy_and_wait(to, reinterpret_cast<CUdeviceptr>(from), size);
}

CUresult memcpy_to_host(void* to, CUdeviceptr from, std::size_t size) {
  return copy_and_wait(reinterpret_cast<CUdeviceptr>(to), from, size);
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
