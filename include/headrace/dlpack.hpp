#pragma once

#include <dlpack/dlpack.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "headrace/memory/buffer.hpp"
#include "headrace/memory/shape.hpp"

namespace headrace {
namespace detail {

/// This matches `DLManagedTensor`, and from DLPack 1.0 on, `DLManagedTensorVersioned`.
template <class T>
concept ManagedTensor = requires(T tensor) {
  { tensor.dl_tensor } -> std::same_as<DLTensor&>;
  tensor.deleter(&tensor);
};

inline std::size_t element_size(DLDataType type) {
  const std::size_t bits = std::size_t{type.bits} * type.lanes;
  if (bits != 0 && bits % 8 == 0) return bits / 8;
  throw Error{Errc::bad_tensor,
              "a tensor's elements must be whole bytes, not " + std::to_string(bits) + " bits"};
}

inline Memory memory_of(DLDevice device) {
  if (device.device_type == kDLCUDA) return Memory::cuda(device.device_id);
  // Its owner has pinned it already.
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Memory::host;
  throw Error{Errc::bad_tensor, "a tensor must be in host or CUDA memory, not on DLPack device type " +
                                    std::to_string(static_cast<int>(device.device_type))};
}

/// Throws unless its elements lie one after another in row-major order.
inline Bytes dense_bytes(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr))
    throw Error{Errc::bad_tensor, "the tensor has no valid shape"};
  const std::span<const std::int64_t> shape{tensor.shape, static_cast<std::size_t>(tensor.ndim)};
  const std::size_t size = tensor_size(shape, element_size(tensor.dtype));
  if (size == 0) return {};
  std::int64_t dense = 1;
  for (std::size_t left = shape.size(); tensor.strides != nullptr && left > 0; --left) {
    const std::size_t axis = left - 1;
    const std::int64_t expected = dense;
    dense *= shape[axis];
    // No step is ever taken along an axis of one element.
    if (shape[axis] == 1 || tensor.strides[axis] == expected) continue;
    throw Error{Errc::bad_tensor, "the tensor is strided: shape " + format_shape(shape) + " has strides " +
                                      format_shape({tensor.strides, shape.size()}) +
                                      "; make it contiguous first"};
  }
  if (tensor.data == nullptr) throw Error{Errc::bad_tensor, "the tensor has elements and no data"};
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset, size};
}

template <class Managed>
struct ExportedTensor : Managed {
  BlockRef keep;
  /// This holds the shape, then the strides.
  std::vector<std::int64_t> extents;
};

}  // namespace detail

/// Wraps a tensor's memory as a buffer, with no copy. On success the buffer owns the tensor, and calls its
/// deleter on whichever thread lets go last, perhaps inside a poll, so it must not use the node. Throws
/// `Errc::bad_tensor` for a strided or read-only one, and the caller then still owns it. Any thread may call
/// it.
template <detail::ManagedTensor Managed>
[[nodiscard]] Buffer from_dlpack(Managed* tensor) {
  if (tensor == nullptr) throw Error{Errc::bad_tensor, "the tensor is null"};
  if constexpr (requires { tensor->version; }) {
    if (tensor->version.major != 1)
      throw Error{Errc::bad_tensor,
                  "the tensor is of DLPack version " + std::to_string(tensor->version.major) + ", not 1"};
    if ((tensor->flags & 1U) != 0)
      throw Error{Errc::bad_tensor, "the tensor is read-only, and a Buffer is not; copy it"};
  }
  auto region = detail::Region::adopt(detail::dense_bytes(tensor->dl_tensor),
                                      detail::memory_of(tensor->dl_tensor.device));
  // A tensor with no deleter cannot be kept alive, so no peer may keep it mapped.
  if (tensor->deleter != nullptr) region->keep({tensor, [](Managed* self) { self->deleter(self); }});
  return detail::Internals::make<Buffer>(detail::whole_block(std::move(region)));
}

/// Makes a row-major tensor over a buffer or a slice of one, with no copy. It keeps the buffer's memory until
/// its deleter is called, on any thread. Throws `Errc::bad_tensor` unless shape and type give the slice's
/// size, and `Errc::wrong_memory` for raw memory.
template <detail::ManagedTensor Managed = DLManagedTensor>
[[nodiscard]] Managed* to_dlpack(Slice slice, DLDataType type, std::span<const std::int64_t> shape) {
  const detail::Piece& piece = detail::Internals::of(slice);
  if (piece.block == nullptr && piece.size != 0)
    throw Error{Errc::wrong_memory,
                "only a Buffer can be exported, since nothing would keep raw memory alive"};
  const std::size_t size = detail::tensor_size(shape, detail::element_size(type));
  if (size != piece.size) {
    throw Error{Errc::bad_tensor, "a tensor of shape " + detail::format_shape(shape) + " takes " +
                                      std::to_string(size) + " bytes, not " + std::to_string(piece.size)};
  }

  auto made = std::make_unique<detail::ExportedTensor<Managed>>();
  made->keep = detail::BlockRef{piece.block};
  made->extents.assign(shape.begin(), shape.end());
  made->extents.resize(2 * shape.size(), 1);
  std::int64_t* const strides = made->extents.data() + shape.size();
  for (std::size_t left = shape.size(); size != 0 && left > 1; --left) {
    const std::size_t axis = left - 1;
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  // PyTorch refuses kDLCUDAHost, and has been seen to ignore byte_offset.
  const auto gpu = slice.memory().cuda_device();
  made->dl_tensor = {piece.data,
                     {gpu ? kDLCUDA : kDLCPU, gpu.value_or(0)},
                     static_cast<int>(shape.size()),
                     type,
                     made->extents.data(),
                     strides,
                     0};
  // The codes of the 8-bit floats came with DLPack 1.1, which changed no layout.
  if constexpr (requires { made->version; }) made->version = {1, 1};
  made->deleter = [](Managed* self) { delete static_cast<detail::ExportedTensor<Managed>*>(self); };
  return made.release();
}

}  // namespace headrace
