#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/dlpack.hpp"
#include "headrace/feed/tensor.hpp"

namespace headrace::feed {

/// The tensor in place. It keeps its batch's memory until its deleter is called. Throws as `writable` does,
/// since frameworks take every tensor to be writable.
template <detail::ManagedTensor Managed = DLManagedTensor>
[[nodiscard]] Managed* to_dlpack(const Tensor& tensor) {
  const detail::feed::DTypeFacts& facts = detail::feed::dtypes.at(static_cast<std::size_t>(tensor.dtype()));
  const DLDataType type{facts.dlpack_code, static_cast<std::uint8_t>(8 * facts.size), 1};
  return headrace::to_dlpack<Managed>(tensor.writable(), type, tensor.shape());
}

}  // namespace headrace::feed
