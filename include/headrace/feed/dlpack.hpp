#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/channel/window.hpp"
#include "headrace/dlpack.hpp"
#include "headrace/feed/tensor.hpp"

namespace headrace::feed {

/// Exports the tensor in place. The export keeps its batch's memory until its deleter is called, on any
/// thread. Frameworks take every tensor to be writable, so it throws as `writable` does, unless
/// `Access::read` promises that nothing will write to it. A versioned tensor then says so in its flags.
template <detail::ManagedTensor Managed = DLManagedTensor>
[[nodiscard]] Managed* to_dlpack(const Tensor& tensor, Access access = Access::read_write) {
  const detail::feed::DTypeInfo& facts = detail::feed::dtypes.at(static_cast<std::size_t>(tensor.dtype()));
  const DLDataType type{facts.dlpack_code, static_cast<std::uint8_t>(8 * facts.size), 1};
  const ConstSlice memory = tensor.slice();
  Managed* const made = headrace::to_dlpack<Managed>(
      access == Access::read ? detail::Internals::make<Slice>(detail::Internals::of(memory))
                             : tensor.writable(),
      type, tensor.shape());
  if constexpr (requires { made->flags; }) made->flags |= access == Access::read ? 1U : 0U;
  return made;
}

}  // namespace headrace::feed
