#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/core/fifo.hpp"

namespace headrace::detail::tcp {

/// Tracks the memory that zero-copy sends have lent to the kernel, which gives it back late and in any
/// order. A written chunk is free once every loan made up to its end is back.
class Loans {
 public:
  /// Keeps the 16-bit serial numbers unambiguous.
  [[nodiscard]] bool full() const noexcept { return open_.size() >= 4096; }
  [[nodiscard]] bool any() const noexcept { return !open_.empty(); }
  [[nodiscard]] std::uint16_t next_serial() const noexcept { return static_cast<std::uint16_t>(made()); }

  void lend(std::size_t bytes) { open_.push({bytes, false}); }
  void chunk_written() { chunks_.push(made()); }

  /// Gives the size of the loan.
  std::size_t give_back(std::uint16_t serial) noexcept {
    const std::size_t index = static_cast<std::uint16_t>(serial - closed_);
    if (index >= open_.size()) return 0;
    open_[index].back = true;
    const std::size_t bytes = open_[index].bytes;
    for (; any() && open_.front().back; ++closed_) open_.pop();
    return bytes;
  }

  /// Takes the oldest written chunk, if it is free.
  bool take_free_chunk() noexcept {
    if (chunks_.empty() || chunks_.front() > closed_) return false;
    chunks_.pop();
    return true;
  }

 private:
  struct Loan {
    std::size_t bytes = 0;
    bool back = false;
  };

  [[nodiscard]] std::uint64_t made() const noexcept { return closed_ + open_.size(); }

  Fifo<Loan> open_;
  std::uint64_t closed_ = 0;
  Fifo<std::uint64_t> chunks_;
};

}  // namespace headrace::detail::tcp
