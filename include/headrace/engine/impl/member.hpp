#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "headrace/engine/impl/op.hpp"

namespace headrace::detail {

/// Holds what every thread needs to open the same window.
struct WindowPlan {
  std::vector<Slice> slices;
  Access access = Access::read;
  Exposure exposure = Exposure::served;
  WindowToken token;
};

/// Holds an engine's window as one thread has opened it.
struct WindowShare : Hook<> {
  void open_on(Channel& channel) {
    window = expose_as(channel, plan->slices, plan->access, plan->exposure, plan->token);
  }

  const WindowPlan* plan = nullptr;
  Window window;
};

/// Holds one thread's `Channel` of an engine's channel. It belongs to that thread.
class Member {
 public:
  explicit Member(ProgressThread& owner) noexcept : thread{owner} {}

  ProgressThread& thread;
  /// It is empty, and fails its requests, until the member is connected.
  Channel channel;

  [[nodiscard]] bool is_vacant() const noexcept { return state_ == State::vacant; }
  [[nodiscard]] bool has_channel() const noexcept { return Internals::of(channel).get() != nullptr; }
  [[nodiscard]] bool is_running() const noexcept { return has_channel() && !error_of(channel); }

  /// Says why the channel has ended, if it has.
  [[nodiscard]] Failure failure() const {
    if (is_running()) return {};
    ChannelStats stats = channel.stats();
    return {stats.error, std::move(stats.reason)};
  }

  /// The peer may use the group's windows as soon as it hears of this channel.
  void connect(Channel connected) {
    HEADRACE_ASSERT(is_vacant(), "a member has one channel");
    state_ = State::connected;
    channel = std::move(connected);
    windows_.for_each([&](WindowShare& share) { share.open_on(channel); });
  }

  void expose(WindowShare& share) {
    if (has_channel()) share.open_on(channel);
    windows_.push_back(share);
  }

  /// Passes an op to the channel. Whatever happens, its `on_request_ended` follows.
  void start(EngineOp& op) {
    try {
      if (op.parent != nullptr && op.post.list)
        op.post.list = part_of(*op.post.list, op.range.first_byte, op.range.length);
      op.ticket = thread.requests().add(op.post.start(channel), &op);
    } catch (...) {
      thread.fail();
      op.on_request_ended({current_error(), 0, {}, {}});
    }
  }

  /// Ends the channel, and keeps it for its stats and its unread messages.
  void abort(const Failure& why) noexcept {
    state_ = State::ended;
    if (has_channel()) abort_channel(channel, why);
  }

  /// The owners of the channel's requests have heard of their ends when this returns.
  void destroy() {
    state_ = State::ended;
    // A send that has ended may still wait for the doorbell.
    if (has_channel()) thread.node().poll();
    channel = {};
    thread.collect();
  }

 private:
  enum class State : std::uint8_t { vacant, connected, ended };

  State state_ = State::vacant;
  /// This holds the group's windows, also while the member is vacant.
  List<WindowShare> windows_;
};

}  // namespace headrace::detail
