#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

namespace headrace::detail {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

/// Such a type can go on the wire as it is, because it has no padding to leak.
template <class T>
concept WireValue = std::has_unique_object_representations_v<T>;

template <WireValue T>
ConstBytes bytes_of(const T& value) noexcept {
  return std::as_bytes(std::span{&value, 1});
}

template <WireValue T>
T load(const std::byte* from) noexcept {
  T value;
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

/// Loads bytes that a peer can change. After a plain `load`, the compiler may read them again in place of the
/// copy that was checked.
template <WireValue T>
T load_once(const std::byte* from) noexcept {
  const T value = load<T>(from);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return value;
}

template <WireValue T>
void store(std::byte* to, const T& value) noexcept {
  std::memcpy(to, &value, sizeof value);
}

/// Copies from `unit` to twice as many bytes, as two runs that may overlap.
template <std::size_t unit>
void copy_ends(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  std::memcpy(to, from, unit);
  std::memcpy(to + size - unit, from + size - unit, unit);
}

/// Copies like `memcpy`, but accepts null with a size of zero, and makes no call for short messages.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  if (size >= 8 && size <= 64) {
    if (size <= 16) {
      copy_ends<8>(to, from, size);
    } else if (size <= 32) {
      copy_ends<16>(to, from, size);
    } else {
      copy_ends<32>(to, from, size);
    }
  } else if (size != 0) {
    std::memcpy(to, from, size);
  }
}

}  // namespace headrace::detail
