#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/kind.hpp"

namespace headrace {

class Buffer;

namespace detail {

[[noreturn]] inline void throw_not_host_memory() {
  throw Error{Errc::wrong_memory, "bytes() is for host memory; use device_data() on CUDA memory"};
}

/// Implements `Slice` and `ConstSlice`.
template <class Byte>
class BasicSlice {
  static constexpr bool read_only = std::is_const_v<Byte>;

 public:
  BasicSlice() = default;

  /// Views raw memory: a span, vector or array of bytes.
  template <std::convertible_to<std::span<Byte>> Range>
  BasicSlice(Range&& range) noexcept {
    const std::span<Byte> bytes = std::forward<Range>(range);
    impl_ = {const_cast<std::byte*>(bytes.data()), bytes.size(), nullptr};
  }

  /// Views all of a buffer.
  BasicSlice(std::conditional_t<read_only, const Buffer&, Buffer&> buffer) noexcept;

  // The fields are copied one by one. A wide load of a slice that was just made would wait for its stores.
  template <class Other>
    requires(read_only && !std::is_const_v<Other>)
  BasicSlice(const BasicSlice<Other>& writable) noexcept
      : impl_{Internals::of(writable).data, Internals::of(writable).size, Internals::of(writable).block} {}

  [[nodiscard]] std::size_t size() const noexcept { return impl_.size; }
  [[nodiscard]] Memory memory() const noexcept {
    return impl_.block != nullptr ? impl_.region()->memory() : Memory::host;
  }

  /// Throws `Errc::wrong_memory` for device memory.
  [[nodiscard]] std::span<Byte> bytes() const {
    if (impl_.device() != nullptr) throw_not_host_memory();
    return {impl_.data, impl_.size};
  }

  /// Returns the address on the GPU, or null for host memory.
  [[nodiscard]] std::conditional_t<read_only, const void*, void*> device_data() const noexcept {
    return impl_.device() != nullptr ? impl_.data : nullptr;
  }

 private:
  friend Internals;
  explicit BasicSlice(Piece piece) noexcept : impl_{piece} {}

  Piece impl_;
};

}  // namespace detail

/// A slice views a buffer or raw memory. Like a span it owns nothing, but a request made from it keeps
/// its buffer alive. It is valid while that memory is, on any thread.
using Slice = detail::BasicSlice<std::byte>;
using ConstSlice = detail::BasicSlice<const std::byte>;

/// Owns memory from `allocate`, `adopt` or a pool. It may be moved to, and destroyed on, any thread, and may
/// outlive its node. Its spans, slices and addresses are valid until it is destroyed or released. When
/// default-constructed, moved from or released, it is empty.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&&) noexcept = default;
  Buffer& operator=(Buffer&&) noexcept = default;
  [[gnu::always_inline]] ~Buffer() = default;

  [[nodiscard]] std::size_t size() const noexcept { return piece().size; }
  [[nodiscard]] Memory memory() const noexcept { return ConstSlice{*this}.memory(); }

  /// Throws `Errc::wrong_memory` for device memory.
  [[nodiscard]] std::span<std::byte> bytes() { return Slice{*this}.bytes(); }
  [[nodiscard]] std::span<const std::byte> bytes() const { return ConstSlice{*this}.bytes(); }

  /// Returns the address on the GPU, or null for host memory.
  [[nodiscard]] void* device_data() noexcept { return Slice{*this}.device_data(); }
  [[nodiscard]] const void* device_data() const noexcept { return ConstSlice{*this}.device_data(); }

  /// Gives the buffer up, but keeps its memory from reuse until the work now in the CUDA stream has ended.
  /// For a lease it returns at once; freeing any other buffer waits. Throws `Errc::no_gpu` or
  /// `Errc::gpu_failure`, and the buffer is then kept.
  void release_after(CUstream_st* stream) {
    if (detail::Block* const block = impl_.get())
      detail::require_device_runtime().record(block->fence, stream, block->device);
    impl_ = {};
  }

  /// Throws `Errc::out_of_range` unless the range lies within the buffer.
  [[nodiscard]] Slice slice(std::size_t offset, std::size_t length) {
    return detail::Internals::make<Slice>(checked_piece(offset, length));
  }
  [[nodiscard]] ConstSlice slice(std::size_t offset, std::size_t length) const {
    return detail::Internals::make<ConstSlice>(checked_piece(offset, length));
  }
  /// These run from `offset` to the end.
  [[nodiscard]] Slice slice(std::size_t offset) { return slice(offset, size_from(offset)); }
  [[nodiscard]] ConstSlice slice(std::size_t offset) const { return slice(offset, size_from(offset)); }

 private:
  friend detail::Internals;
  template <class>
  friend class detail::BasicSlice;

  explicit Buffer(detail::BlockRef block) noexcept : impl_{std::move(block)} {}

  [[nodiscard]] detail::Piece piece() const noexcept {
    detail::Block* const block = impl_.get();
    return block != nullptr ? detail::Piece{block->bytes.data(), block->bytes.size(), block}
                            : detail::Piece{};
  }

  [[nodiscard]] std::size_t size_from(std::size_t offset) const noexcept {
    return offset < size() ? size() - offset : 0;
  }

  [[nodiscard]] detail::Piece checked_piece(std::size_t offset, std::size_t length) const {
    const detail::Piece all = piece();
    if (offset > all.size || length > all.size - offset) throw_out_of_range(offset, length);
    return {all.data + offset, length, all.block};
  }

  [[noreturn]] void throw_out_of_range(std::size_t offset, std::size_t length) const {
    throw Error{Errc::out_of_range, "a slice of " + std::to_string(length) + " bytes at offset " +
                                        std::to_string(offset) + " passes the end of a buffer of " +
                                        std::to_string(size()) + " bytes"};
  }

  detail::BlockRef impl_;
};

template <class Byte>
detail::BasicSlice<Byte>::BasicSlice(std::conditional_t<read_only, const Buffer&, Buffer&> buffer) noexcept
    : impl_{buffer.piece()} {}

}  // namespace headrace
