#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/address.hpp"
#include "headrace/core/time.hpp"

namespace headrace::detail::feed {

/// Decides when to dial an address again, to find the other workers that may be behind it. It does no I/O and
/// reads no clock.
class BalancerSearch {
 public:
  [[nodiscard]] bool is_due(Instant now) const noexcept {
    return kind_ == AddressKind::balanced || now >= resume_at_;
  }

  /// Takes what one connection has shown about the address.
  void on_connected(AddressKind kind) noexcept { kind_ = std::max(kind_, kind); }

  void on_new_worker() noexcept { kind_ = AddressKind::balanced; }

  /// The dial reached a worker that is known already, or that is of no use.
  void on_repeat(Instant now) noexcept {
    repeats_ = std::min(repeats_ + 1, max_repeats);
    if (repeats_ < max_repeats) return;
    resume_at_ = now + pause_;
    pause_ = std::min(2 * pause_, longest_pause);
  }

 private:
  /// An address that leads to the same worker this often, and never to another, may be only a forwarded port.
  /// It is still dialled now and then, since a balancer may have just one worker so far.
  static constexpr int max_repeats = 4;
  static constexpr Duration longest_pause = std::chrono::seconds{30};

  AddressKind kind_ = AddressKind::translated;
  int repeats_ = 0;
  /// Until the address proves to be balanced, it is not dialled before this, and the pause grows.
  Instant resume_at_;
  Duration pause_ = std::chrono::seconds{1};
};

}  // namespace headrace::detail::feed
