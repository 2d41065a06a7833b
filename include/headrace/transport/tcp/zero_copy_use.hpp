#pragma once

#include <cerrno>
#include <cstddef>
#include <string>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/tcp/zero_copy_policy.hpp"

namespace headrace::detail::tcp {

/// Knows whether one rail sends with SEND_ZC, and can say why it does not.
class ZeroCopyUse {
 public:
  /// Below this size, pinning and the notification cost more than a copy.
  static constexpr std::size_t min_size = 32 * kib;

  ZeroCopyPolicy policy;

  /// Call this if SEND_ZC is wanted. `obstacle` is empty if the kernel has it.
  void start(std::string obstacle) noexcept {
    obstacle_ = std::move(obstacle);
    enabled_ = obstacle_.empty();
  }

  /// Tells whether the next write may use it.
  [[nodiscard]] bool active() const noexcept {
    return enabled_ && policy.state() == ZeroCopyPolicy::State::active;
  }

  /// Tells whether a source that is posted now may come to be sent with it.
  [[nodiscard]] bool suits(const Piece& source) const noexcept {
    return offered() && source.size >= min_size;
  }

  void on_prepared(const Piece& source, bool has_fixed_buffer) noexcept {
    used_fixed_buffer_ |= has_fixed_buffer;
    const Region* const region = source.region();
    missed_fixed_buffer_ |= !has_fixed_buffer && region != nullptr && region->memory().is_pinned();
  }

  /// The same bytes go in the next write, by a copy.
  void on_refused(int error) {
    if (error == ENOMEM || error == ENOBUFS) {
      met_memlock_limit_ = true;
      return policy.on_out_of_memory();
    }
    enabled_ = false;
    obstacle_ = "the kernel refused it: " + system_code(error).message();
  }

  void add_to(RailReport& report) const {
    if (offered()) report.detail += used_fixed_buffer_ ? ", SEND_ZC from registered buffers" : ", SEND_ZC";
    if (const std::string why = why_copied(); !why.empty()) report.fallbacks.push_back({"tcp SEND_ZC", why});
    if (missed_fixed_buffer_) {
      report.fallbacks.push_back({"tcp registered buffers",
                                  "the kernel did not register a pinned source: it takes 256 of up to 1 GiB "
                                  "each, within `ulimit -l`"});
    }
  }

 private:
  /// This holds during a pause for memory too, which may be over by the time that a chunk is written.
  [[nodiscard]] bool offered() const noexcept {
    return enabled_ && policy.state() != ZeroCopyPolicy::State::device_copies;
  }

  /// Says why large payloads are or were copied, if that is a fallback.
  [[nodiscard]] std::string why_copied() const {
    if (!obstacle_.empty()) return obstacle_;
    if (policy.device_copied()) return "the kernel copied the payload anyway, as it does on a virtual device";
    return met_memlock_limit_ ? "at times the pages in flight pass the memlock limit; raise `ulimit -l`" : "";
  }

  /// SEND_ZC is wanted, and the kernel has it.
  bool enabled_ = false;
  bool met_memlock_limit_ = false;
  bool used_fixed_buffer_ = false;
  bool missed_fixed_buffer_ = false;
  std::string obstacle_;
};

}  // namespace headrace::detail::tcp
