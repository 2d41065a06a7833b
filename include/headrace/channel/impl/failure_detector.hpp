#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <system_error>

#include "headrace/channel/connect/control_plane.hpp"
#include "headrace/channel/protocol/sender.hpp"
#include "headrace/channel/protocol/shutdown.hpp"

namespace headrace::detail {

/// Decides when a channel has ended other than by its own close, and which error it reports. The set-up
/// sockets and the rails end in any order, and each may have more to deliver, so it lets them drain first.
class FailureDetector {
 public:
  /// This gets the error, and whether the peer said that it has every message. It may destroy the detector.
  using OnEnd = Callback<Failure, bool>;

  FailureDetector(NodeImpl& node, ChannelTasks& tasks, const RailSet& rails,
                  const ControlPlane& control_plane, const Transfers& transfers, const Sender& sender,
                  const Shutdown& shutdown, OnEnd on_end) noexcept
      : node_{node},
        tasks_{tasks},
        rails_{rails},
        control_plane_{control_plane},
        transfers_{transfers},
        sender_{sender},
        shutdown_{shutdown},
        on_end_{on_end} {}

  /// Gives the first way in which the peer broke the protocol, if it has.
  [[nodiscard]] const Failure& violation() const noexcept { return violation_; }

  /// The control pass ends the channel, since a rail cannot be destroyed inside its own callback.
  [[gnu::noinline, gnu::cold]] void on_violation(const char* what) {
    if (!violation_) violation_ = protocol_error(what);
    tasks_.request_control("the peer broke the protocol");
  }

  /// Counts a frame that is not a message, as a sign that the rails are still draining.
  void on_protocol_frame() noexcept { ++protocol_frames_; }

  /// Tells whether the peer is there, and every rail that the channel needs works.
  [[nodiscard]] bool healthy() const noexcept {
    return !control_plane_.disconnect() && (!control_plane_.started() || broken_lane() == nullptr);
  }

  /// The control pass calls this last, since it may end the channel.
  void review() {
    if (healthy()) return drain_timer_.stop();
    const auto& disconnect = control_plane_.disconnect();
    const bool any_rail_open = std::ranges::any_of(rails_.lanes(), &Lane::healthy);
    const bool nothing_can_arrive = disconnect && (!any_rail_open || !control_plane_.started() ||
                                                   disconnect->failure.code == Errc::host_lost);
    if (nothing_can_arrive) return end_channel();
    if (drain_timer_.running()) return;
    // A peer that has finished closing shuts its rails, and only its `bye` tells that from a failure.
    const bool awaits_bye = !disconnect && shutdown_.peer() == Shutdown::Peer::drained_sent &&
                            broken_lane()->failure().code == Errc::peer_lost;
    quiet_since_round_ = node_.round_number();
    drain_timer_.set_in(awaits_bye ? node_.options.host_timeout : drain_time());
  }

 private:
  /// The rails have this long to deliver what the peer sent before it went. A NIC, unlike a kernel, sends
  /// nothing more for a process that has died.
  [[nodiscard]] Duration drain_time() const noexcept {
    const auto& disconnect = control_plane_.disconnect();
    const bool has_died = disconnect && !disconnect->messages_arrived;
    const bool only_nics = std::ranges::all_of(
        rails_.lanes(), [](const auto& lane) { return !lane->healthy() || lane->capabilities.offload; });
    return std::chrono::milliseconds{has_died && only_nics ? 10 : 250};
  }

  /// Such a rail would wait, as it closes, for a peer that it does not know to have gone.
  void abandon_unaware_rails() noexcept {
    for (const auto& lane : rails_.lanes()) {
      if (!lane->capabilities.detects_peer_loss) lane->abandon();
    }
  }

  /// Finds a lane that has failed, and whose work no other could take over. Any failure says more than
  /// `peer_lost`.
  [[nodiscard]] const Lane* broken_lane() const noexcept {
    const Lane* found = nullptr;
    for (const auto& lane : rails_.lanes()) {
      if (lane->state() != Lane::State::in_service || !lane->failure()) continue;
      if (lane->extra() && lane->failure().code != Errc::protocol_violation) continue;
      if (found == nullptr || found->failure().code == Errc::peer_lost) found = lane.get();
    }
    return found;
  }

  /// The sum changes whenever anything arrives.
  [[nodiscard]] std::uint64_t input_count() const noexcept {
    std::uint64_t count = transfers_.messages_received + protocol_frames_;
    for (const auto& lane : rails_.lanes())
      count += lane->counters().frame_bytes_received + lane->counters().chunk_bytes_received;
    return count;
  }

  void on_drain_timer() {
    const std::uint64_t count = input_count();
    // A caller who polls seldom, or has many busy rails, is still owed what has arrived.
    if (count != last_input_count_) {
      last_input_count_ = count;
      quiet_since_round_ = node_.round_number();
    } else if (node_.has_read_all_since(quiet_since_round_)) {
      return end_channel();
    }
    drain_timer_.set_in(drain_time());
  }

  /// The peer's own word says more than a rail that ended with it, or that it could do without.
  [[nodiscard]] bool says_more_than_disconnect(std::error_code rails_code) const noexcept {
    const auto& disconnect = control_plane_.disconnect();
    if (!disconnect) return true;
    if (rails_.striped() && disconnect->messages_arrived) return rails_code == Errc::protocol_violation;
    return rails_code != Errc::peer_lost && rails_code != Errc::host_lost;
  }

  void end_channel() {
    if (control_plane_.disconnect()) abandon_unaware_rails();
    // The close had all that it needs, and waited only for the peer's sake.
    if (shutdown_.local() >= Shutdown::Local::drained && transfers_.empty())
      return on_end_({Errc::closed, "the channel was closed"}, true);
    const Lane* const broken = broken_lane();
    if (broken != nullptr && says_more_than_disconnect(broken->failure().code)) {
      const std::string start =
          rails_.striped() && !rails_.has_healthy_lane() ? "no rail is left: the " : "the ";
      const std::string reason =
          start + std::string{broken->capabilities.name} + " rail failed: " + broken->failure().reason;
      return on_end_({broken->failure().code, reason}, false);
    }
    if (const auto& disconnect = control_plane_.disconnect())
      on_end_(disconnect->failure, disconnect->messages_arrived == sender_.messages_posted());
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  const RailSet& rails_;
  const ControlPlane& control_plane_;
  const Transfers& transfers_;
  const Sender& sender_;
  const Shutdown& shutdown_;
  OnEnd on_end_;
  Failure violation_;
  std::uint64_t protocol_frames_ = 0;
  std::uint64_t last_input_count_ = 0;
  std::uint64_t quiet_since_round_ = 0;
  Timer drain_timer_{node_.timers(), Callback<>::to<&FailureDetector::on_drain_timer>(this)};
};

}  // namespace headrace::detail
