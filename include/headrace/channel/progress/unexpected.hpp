#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <new>

#include "headrace/core/bytes.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/size.hpp"

namespace headrace::detail {

/// These tag the two lists that hold an unexpected message: those with its tag, and all of its channel.
struct OfTag;
struct OfChannel;

/// Holds a message that came before its receive: all of an eager one, or the announcement of a large one.
struct UnexpectedMessage : Hook<OfTag>, Hook<OfChannel> {
  std::uint64_t tag = 0;
  std::uint64_t size = 0;
  /// A channel's messages are numbered in the order that they arrive.
  std::uint64_t number = 0;
  /// This names the announced transfer. It is zero when the payload is stored behind this header.
  std::uint64_t transfer = 0;

  [[nodiscard]] Bytes payload() noexcept {
    return {reinterpret_cast<std::byte*>(this + 1), transfer == 0 ? size : 0};
  }
};

/// Gives the credit that an eager message costs, which is the memory that holding it takes. There are four
/// sizes to each power of two.
constexpr std::size_t credit_cost(std::size_t payload) noexcept {
  const std::size_t bytes = payload + 64;
  const std::size_t step = bytes < 512 ? 64 : std::bit_floor(bytes) / 4;
  return (bytes + step - 1) & ~(step - 1);
}

/// Reuses the memory of unexpected messages, so that they stop allocating once the node is warm.
class UnexpectedPool {
 public:
  /// No transport's eager limit is above this.
  static constexpr std::size_t max_payload = 64 * kib;

  UnexpectedPool() = default;
  UnexpectedPool(const UnexpectedPool&) = delete;
  UnexpectedPool& operator=(const UnexpectedPool&) = delete;

  ~UnexpectedPool() {
    for (auto& spare : spare_) {
      while (UnexpectedMessage* const message = spare.pop_front()) destroy(*message);
    }
  }

  UnexpectedMessage& acquire(std::size_t payload) {
    const std::size_t bytes = credit_cost(payload);
    if (UnexpectedMessage* const spare = spare_[index(bytes)].pop_front()) {
      spare_bytes_ -= bytes;
      return *spare;
    }
    return *new (::operator new(bytes)) UnexpectedMessage;
  }

  /// The message must be in no list.
  void release(UnexpectedMessage& message) noexcept {
    const std::size_t bytes = credit_cost(message.payload().size());
    if (spare_bytes_ + bytes > max_spare_bytes) return destroy(message);
    spare_bytes_ += bytes;
    spare_[index(bytes)].push_front(message);
  }

 private:
  static_assert(sizeof(UnexpectedMessage) <= credit_cost(0));
  static constexpr std::size_t max_spare_bytes = 16 * mib;

  static constexpr std::size_t index(std::size_t bytes) noexcept {
    const auto power = static_cast<std::size_t>(63 - std::countl_zero(bytes));
    return 4 * (power - 6) + (bytes >> (power - 2)) % 4;
  }

  static void destroy(UnexpectedMessage& message) noexcept {
    message.~UnexpectedMessage();
    ::operator delete(&message);
  }

  std::array<List<UnexpectedMessage, OfChannel>, 44> spare_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace headrace::detail
