#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/arena.hpp"
#include "headrace/memory/buffer.hpp"

namespace headrace {

/// Cuts one buffer into leases of any size. A lease is a `Buffer` that returns itself when destroyed, on
/// any thread, even after the pool. Leases are taken on one thread at a time: the node's, while a
/// receive into the pool is pending.
class Pool {
 public:
  /// The buffer's size is the hard cap. Its memory is freed with the pool and its last lease.
  explicit Pool(Buffer buffer) {
    if (auto& backing = detail::Internals::of(buffer)) impl_ = detail::Arena::create(std::move(backing));
  }

  /// A lease of exactly `size` bytes on a 64-byte boundary, or nothing when there is no room.
  [[nodiscard]] std::optional<Buffer> try_acquire(std::size_t size) {
    detail::BlockRef lease = impl_ ? arena().lease(size) : detail::BlockRef{};
    if (!lease) return std::nullopt;
    return detail::Internals::make<Buffer>(std::move(lease));
  }

  /// The same, but it waits for the leases that `release_after` holds. Throws `Errc::pool_exhausted`, or
  /// `Errc::short_buffer` for more than the capacity.
  [[nodiscard]] Buffer acquire(std::size_t size) {
    for (;; std::this_thread::sleep_for(std::chrono::microseconds{20})) {
      if (std::optional<Buffer> lease = try_acquire(size)) return std::move(*lease);
      if (!impl_ || !arena().may_find_room(size)) break;
    }
    if (!impl_ || arena().forked()) throw Error{impl_ ? Errc::forked : Errc::invalid_handle};
    const std::string text =
        "cannot lease " + detail::format_size(size) + " from a pool of " + detail::format_size(capacity());
    if (size > capacity()) throw Error{Errc::short_buffer, text + "; make the pool larger"};
    throw Error{Errc::pool_exhausted, text + ": leases of " + detail::format_size(capacity() - available()) +
                                          " are still held; drop some, or make the pool larger"};
  }

  /// Zero when moved from.
  [[nodiscard]] std::size_t capacity() const noexcept { return impl_ ? arena().capacity() : 0; }
  /// The bytes not leased. They need not be in one run. For the thread that takes leases.
  [[nodiscard]] std::size_t available() const noexcept { return impl_ ? arena().available() : 0; }

 private:
  friend detail::Internals;

  [[nodiscard]] detail::Arena& arena() const noexcept { return static_cast<detail::Arena&>(*impl_.get()); }

  detail::BlockRef impl_;
};

}  // namespace headrace
