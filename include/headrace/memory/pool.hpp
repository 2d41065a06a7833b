#pragma once

#include <cstddef>
#include <optional>

// Programs get these two from the library in both of its forms, and may rely on that.
#include <cassert>
#include <thread>

#include "headrace/memory/buffer.hpp"

namespace headrace {

/// Cuts one buffer into leases of any size. A lease is a `Buffer` that returns itself when destroyed, on
/// any thread, even after the pool. Leases are taken on one thread at a time: the node's, while a
/// receive into the pool is pending.
class Pool {
 public:
  /// The buffer's size is the hard cap. Its memory is freed with the pool and its last lease.
  explicit Pool(Buffer buffer) : impl_{make_arena(buffer)} {}

  /// Returns a lease of exactly `size` bytes on a 64-byte boundary, or nothing when there is no room.
  [[nodiscard]] std::optional<Buffer> try_acquire(std::size_t size);

  /// Does the same, but waits for the leases that `release_after` holds. Throws `Errc::pool_exhausted`, or
  /// `Errc::short_buffer` for more than the capacity.
  [[nodiscard]] Buffer acquire(std::size_t size);

  /// Returns zero when the pool is moved from.
  [[nodiscard]] std::size_t capacity() const noexcept { return impl_ ? impl_.get()->bytes.size() : 0; }
  /// Counts the bytes that are not leased, which need not be contiguous. Call it on the thread that takes
  /// leases.
  [[nodiscard]] std::size_t available() const noexcept;

 private:
  friend detail::Internals;

  /// Takes the buffer's memory.
  static detail::BlockRef make_arena(Buffer& buffer);

  /// The block is an `Arena`.
  detail::BlockRef impl_;
};

}  // namespace headrace
