#pragma once

#include <algorithm>
#include <cstddef>

#include "headrace/core/assert.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/seam/work_budget.hpp"

namespace headrace::detail {

struct InPollSet;

/// A rail derives from this if it is polled by reading memory, with no system call.
struct PollSetEntry : Hook<InPollSet> {
  /// The rail has had work since the last search for idle rails.
  bool had_work = false;
};

/// Polls the rails of one driver. While there are few, it polls them all in every round. When there are many,
/// it arms the idle ones and skips them until their descriptor fires and they call `activate`.
/// A poll that runs out of budget stops, and the next starts with the rails that it left.
template <class Rail>
class PollSet {
 public:
  explicit PollSet(Poller& poller) noexcept : poller_{poller} {}

  void on_rail_created() noexcept { ++rail_count_; }

  void on_rail_destroyed() noexcept {
    HEADRACE_ASSERT(rail_count_ != 0, "each rail is counted before it is destroyed");
    --rail_count_;
  }

  void activate(PollSetEntry& rail) noexcept {
    if (!rail.linked()) active_.push_back(rail);
  }

  /// A rail reports here what it has copied in its turn.
  void on_copied(std::size_t bytes) noexcept { budget_.spend(bytes); }
  [[nodiscard]] bool behind() const noexcept { return budget_.spent() && active_.front() != active_.back(); }

  bool poll() {
    budget_.renew();
    bool worked = false;
    std::size_t polled = 0;
    for (Rail* rail = active_.front(); rail != nullptr; rail = active_.next(*rail)) {
      ++polled;
      if (!rail->poll()) continue;
      rail->had_work = true;
      worked = true;
      budget_.spend(WorkBudget::turn_cost);
      if (budget_.spent()) [[unlikely]] {
        move_to_back(polled);
        break;
      }
    }
    if (has_many_rails()) [[unlikely]] {
      // This counts rails and not rounds. Otherwise the cost of a round would grow with the number of rails.
      rail_polls_ += std::max<std::size_t>(polled, 8);
      if (rail_polls_ >= 32768) deactivate_idle_rails();
      if (polled < rail_count_ && !worked) {
        ++idle_rounds_;
        if (idle_rounds_ % 64 == 0) poller_.request_dispatch();
      }
    }
    return worked;
  }

  /// Returns true if no rail has work.
  bool arm() {
    bool idle = true;
    active_.for_each([&](Rail& rail) { idle &= arm_rail(rail); });
    return idle;
  }

 private:
  [[nodiscard]] bool has_many_rails() const noexcept { return rail_count_ > 8; }

  [[gnu::noinline]] void move_to_back(std::size_t count) noexcept {
    for (; count != 0; --count) active_.push_back(*active_.pop_front());
  }

  bool arm_rail(Rail& rail) {
    if (!rail.arm()) return false;
    if (has_many_rails()) rail.PollSetEntry::unlink();
    return true;
  }

  [[gnu::noinline]] void deactivate_idle_rails() {
    rail_polls_ = 0;
    active_.for_each([&](Rail& rail) {
      if (!rail.had_work) arm_rail(rail);
      rail.had_work = false;
    });
  }

  Poller& poller_;
  List<Rail, InPollSet> active_;
  WorkBudget budget_;
  std::size_t rail_count_ = 0;
  std::size_t rail_polls_ = 0;
  unsigned idle_rounds_ = 0;
};

}  // namespace headrace::detail
