#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "headrace/core/list.hpp"
#include "headrace/core/timer.hpp"
#include "headrace/schedule/fair_share.hpp"

namespace headrace::detail {

/// Shares a node's capacity among its channels, by telling each how much to queue. It runs only while a
/// scheduled channel is busy, so plain channels pay for nothing but their byte counts.
class FlowBalancer {
 public:
  struct Member : Hook<> {
    /// The callback gets the boost for sending and for receiving, or zero where there is no rival.
    explicit Member(Callback<double, double> callback) noexcept : on_boost{callback} {}

    Callback<double, double> on_boost;
    FlowUse sent;
    FlowUse received;
    bool scheduled = false;
  };

  explicit FlowBalancer(Timers& timers) noexcept
      : timer_{timers, Callback<>::to<&FlowBalancer::balance>(this)} {}

  void add(Member& member) noexcept { members_.push_back(member); }

  /// Records that a scheduled member has moved bytes.
  void on_activity() {
    if (timer_.running() || members_.front() == members_.back()) return;
    members_.for_each(&start_interval);
    timer_.set_in(interval);
  }

 private:
  static constexpr Duration interval = std::chrono::milliseconds{20};

  static void start_interval(Member& member) noexcept {
    member.sent.bytes = 0;
    member.received.bytes = 0;
  }

  void balance() {
    bool active = false;
    members_.for_each([&](const Member& member) {
      active |= member.scheduled && member.sent.bytes + member.received.bytes != 0;
    });
    if (!active) return;
    for (const auto direction : {&Member::sent, &Member::received}) {
      const auto for_each = [&](auto visit) {
        members_.for_each([&](Member& member) { visit(member.*direction); });
      };
      set_boosts(for_each, std::chrono::duration<double>{interval}.count());
    }
    members_.for_each([&](Member& member) {
      member.on_boost(member.sent.boost, member.received.boost);
      start_interval(member);
    });
    timer_.set_in(interval);
  }

  List<Member> members_;
  Timer timer_;
};

}  // namespace headrace::detail
