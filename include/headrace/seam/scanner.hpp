#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "headrace/core/list.hpp"
#include "headrace/core/poller.hpp"

namespace headrace::detail {

struct InScan;

/// The base of a rail that is polled by looking at memory.
struct Scanned : Hook<InScan> {
  /// It has had work since the scanner last asked.
  bool busy = false;
};

/// Polls such rails. A few are all looked at in every round. When there are many, the idle ones are
/// armed and left out until their descriptor calls them back with `scan`.
template <class Rail>
class Scanner {
 public:
  explicit Scanner(Poller& poller) noexcept : poller_{poller} {}

  void enrol() noexcept { ++rails_; }
  void dismiss() noexcept { --rails_; }

  void scan(Scanned& rail) noexcept {
    if (!rail.linked()) scanned_.push_back(rail);
  }

  bool poll() {
    bool worked = false;
    std::size_t count = 0;
    for (Rail* rail = scanned_.front(); rail != nullptr; rail = scanned_.next(*rail), ++count) {
      if (rail->poll()) worked = rail->busy = true;
    }
    if (crowded()) [[unlikely]] {
      // By looks and not by polls, or the cost of a poll would grow with the number of rails.
      looks_ += std::max<std::size_t>(count, 8);
      if (looks_ >= 32768) rest_idle_rails();
      if (count < rails_ && !worked && ++polls_ % 64 == 0) poller_.check_soon();
    }
    return worked;
  }

  bool arm() {
    bool idle = true;
    scanned_.for_each([&](Rail& rail) { idle &= crowded() ? rest(rail) : rail.arm(); });
    return idle;
  }

 private:
  [[nodiscard]] bool crowded() const noexcept { return rails_ > 8; }

  static bool rest(Rail& rail) {
    if (!rail.arm()) return false;
    rail.Scanned::unlink();
    return true;
  }

  [[gnu::noinline]] void rest_idle_rails() {
    looks_ = 0;
    scanned_.for_each([&](Rail& rail) {
      if (!std::exchange(rail.busy, false)) rest(rail);
    });
  }

  Poller& poller_;
  List<Rail, InScan> scanned_;
  std::size_t rails_ = 0;
  std::size_t looks_ = 0;
  unsigned polls_ = 0;
};

}  // namespace headrace::detail
