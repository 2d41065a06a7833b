#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/core/linkage.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/arena.hpp"
#include "headrace/memory/pool.hpp"

// These are the calls of the public memory types that need heavy headers. With HEADRACE_SEPARATE_COMPILATION
// only the library's own file reads them.
namespace headrace {

HEADRACE_CALL detail::BlockRef Pool::make_arena(Buffer& buffer) {
  detail::BlockRef& backing = detail::Internals::of(buffer);
  return backing ? detail::Arena::create(std::move(backing)) : detail::BlockRef{};
}

HEADRACE_CALL std::optional<Buffer> Pool::try_acquire(std::size_t size) {
  if (!impl_) return std::nullopt;
  detail::BlockRef lease = detail::Arena::of(impl_).lease(size);
  if (!lease) return std::nullopt;
  return detail::Internals::make<Buffer>(std::move(lease));
}

HEADRACE_CALL Buffer Pool::acquire(std::size_t size) {
  for (;;) {
    if (std::optional<Buffer> lease = try_acquire(size)) return std::move(*lease);
    if (!impl_) throw Error{Errc::invalid_handle};
    if (!detail::Arena::of(impl_).may_find_room(size)) break;
    std::this_thread::sleep_for(std::chrono::microseconds{20});
  }
  if (detail::Arena::of(impl_).forked()) throw Error{Errc::forked};
  const std::string text =
      "cannot lease " + detail::format_size(size) + " from a pool of " + detail::format_size(capacity());
  if (size > capacity()) throw Error{Errc::short_buffer, text + "; make the pool larger"};
  throw Error{Errc::pool_exhausted, text + ": leases of " + detail::format_size(capacity() - available()) +
                                        " are still held; drop some, or make the pool larger"};
}

HEADRACE_CALL std::size_t Pool::available() const noexcept {
  return impl_ ? detail::Arena::of(impl_).available() : 0;
}

}  // namespace headrace
