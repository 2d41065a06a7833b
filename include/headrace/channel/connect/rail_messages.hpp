#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/connect/control_socket.hpp"
#include "headrace/channel/rails/rail_set.hpp"

namespace headrace::detail {

/// Carries a started channel's messages about rails, once each and in order. They go as frames. One that no
/// rail delivers is copied to the set-up sockets, with its number, so that a rail can be made when none
/// works. Each path starts at or before the first message that the peer lacks, so the peer sees repeats but
/// no gap.
///
/// A channel that is not striped has such messages only about extra connections. It sends them on the set-up
/// sockets, since its rail may hold megabytes, and as frames only while it has no socket.
class RailMessages {
 public:
  RailMessages(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, const ControlSockets& sockets,
               Role role) noexcept
      : node_{node}, tasks_{tasks}, rails_{rails}, sockets_{sockets}, role_{role} {}

  /// A call of `progress` must follow.
  void send(const ControlMessage& message, std::string_view text) {
    if (rails_.striped()) post(0, message, text);
    unacknowledged_.push_back({message, std::string{text}, rails_.frames_posted(), node_.timers().now()});
    ++sent_;
  }

  /// Forgets the messages that rails have delivered. With `copy`, those that are overdue go to the sockets.
  void progress(bool copy) {
    if (!rails_.striped()) return send_unstriped();
    while (!unacknowledged_.empty() && rails_.has_delivered(unacknowledged_.front().frames))
      unacknowledged_.pop_front();
    timer_.stop();
    if (!copy || unacknowledged_.empty()) return;
    // An acceptor holds back. A dialler that is killed with input unread resets its socket, and a reset is
    // taken for an outage.
    const bool at_once = peer_needed_sockets_ || (role_ == Role::dialler && !rails_.has_healthy_lane());
    const Instant due = unacknowledged_.front().sent_at + copy_delay;
    if (!at_once && node_.timers().now() < due) return timer_.set(due);
    for (const auto& socket : sockets_) {
      if (socket && socket->ready()) copy_to(*socket);
    }
  }

  /// Takes the count in a `copy`. It gives false if the peer cannot have that many messages, or lags so far
  /// that they would pile up.
  bool on_acknowledged(std::uint64_t count) {
    if (rails_.striped()) return true;
    if (count > sent_ || sent_ - count > max_unacknowledged) return false;
    while (unacknowledged_.size() > sent_ - count) unacknowledged_.pop_front();
    return true;
  }

  // The next two queue a message, since acting on it may destroy a rail that is in its own callback. They
  // give false for an invalid one.

  bool on_frame(std::uint64_t word, ConstBytes body) {
    if (body.size() < sizeof(ControlMessage)) return false;
    const auto message = load_once<ControlMessage>(body.data());
    if (message.length > ControlMessage::max_text || body.size() != sizeof message + message.length)
      return false;
    const std::uint64_t number = rails_.striped() ? frames_received_ : word;
    ++frames_received_;
    if (number != received_) return number < received_;
    if (unacknowledged_.size() > max_unacknowledged) return false;
    peer_needed_sockets_ = false;
    tasks_.request_control("a control frame came");
    return queue(body);
  }

  bool on_copy(std::uint64_t number, const ControlMessage& message, std::string_view text) {
    if (number != received_) return number < received_;
    peer_needed_sockets_ = true;
    ByteQueue body;
    append_control_message(body, message, text);
    return queue(body.content());
  }

  std::optional<ReceivedControlMessage> take() { return take_control_message(inbox_); }

 private:
  static constexpr Duration copy_delay = std::chrono::milliseconds{100};
  static constexpr std::size_t max_unacknowledged = 65536;

  struct Sent {
    ControlMessage message;
    std::string text;
    /// The peer has the message once it has this many frames.
    std::uint32_t frames = 0;
    Instant sent_at;
  };

  void on_timer() noexcept { tasks_.request_control("a message about a rail is overdue"); }

  bool queue(ConstBytes body) {
    if (inbox_.size() > mib) return false;
    inbox_.append(body);
    ++received_;
    return true;
  }

  void post(std::uint64_t word, const ControlMessage& message, std::string_view text) {
    ByteQueue body;
    append_control_message(body, message, text);
    rails_.post(frame_header(FrameType::control, word), body.content());
  }

  void send_unstriped() {
    for (const auto& socket : sockets_) {
      if (socket && socket->ready()) copy_to(*socket);
    }
    // A socket may have ended as it was written.
    if (any_socket(sockets_, [](const ControlSocket& socket) { return socket.ready(); })) return;
    const std::uint64_t first = sent_ - unacknowledged_.size();
    for (frames_sent_ = std::max(first, frames_sent_); frames_sent_ < sent_; ++frames_sent_) {
      const Sent& sent = unacknowledged_[frames_sent_ - first];
      post(frames_sent_, sent.message, sent.text);
    }
  }

  void copy_to(ControlSocket& socket) {
    const std::uint64_t first = sent_ - unacknowledged_.size();
    for (std::uint64_t number = std::max(first, socket.copies_sent()); number < sent_; ++number) {
      const Sent& sent = unacknowledged_[number - first];
      socket.send_copy(number, rails_.striped() ? 0 : received_, sent.message, sent.text);
    }
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  const ControlSockets& sockets_;
  const Role role_;
  std::deque<Sent> unacknowledged_;
  std::uint64_t sent_ = 0;
  /// Unless the channel is striped, no message before this number needs to go as a frame.
  std::uint64_t frames_sent_ = 0;
  /// These count the messages that have come by any path, and those that have come as frames.
  std::uint64_t received_ = 0;
  std::uint64_t frames_received_ = 0;
  /// The peer's latest message came first as a copy, so the answer had better go that way too.
  bool peer_needed_sockets_ = false;
  ByteQueue inbox_;
  Timer timer_{node_.timers(), Callback<>::to<&RailMessages::on_timer>(this)};
};

}  // namespace headrace::detail
