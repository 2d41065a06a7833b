#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "headrace/channel/extension.hpp"
#include "headrace/core/size.hpp"
#include "headrace/feed/protocol/messages.hpp"

namespace headrace::detail::feed {

/// Carries the feed's control messages on one channel. Nothing here blocks.
class FeedConnection {
 public:
  FeedConnection(Channel channel, std::size_t max_tail)
      : max_size_{sizeof(MessageHeader) + max_tail}, channel_{std::move(channel)} {
    post_receive();
  }

  [[nodiscard]] Channel& channel() noexcept { return channel_; }
  [[nodiscard]] bool failed() const noexcept { return !fault_.empty(); }
  /// Says why the connection has failed.
  [[nodiscard]] const std::string& fault() const noexcept { return fault_; }
  /// The connection is congested while earlier messages are still waiting to leave.
  [[nodiscard]] bool congested() const noexcept { return !outgoing_.empty(); }
  [[nodiscard]] std::size_t unsent_bytes() const noexcept { return unsent_bytes_; }

  /// Counts the bytes that have come, less the messages that `receive_all` has read. It is too slow to call
  /// for every message.
  [[nodiscard]] std::uint64_t payload_received() const {
    return channel_.stats().bytes_received - control_received_;
  }

  template <class Outbound>
  void send(const Outbound& message) {
    if (!failed() && (outgoing_.size() >= max_unsent || unsent_bytes_ > max_unsent_bytes))
      fault_ = "it does not read what it is sent";
    if (failed()) return;
    Outgoing& item = outgoing_.emplace_back();
    item.bytes = encode(message);
    item.request = channel_.send(control_tag, item.bytes);
    unsent_bytes_ += item.bytes.size();
    reap_sends();
  }

  /// Passes each `Message` that has come to `handle`, which gives false for one that is invalid.
  template <class Handle>
  void receive_all(Handle handle) {
    reap_sends();
    while (!failed() && incoming_.done()) {
      const Result received = take_result(incoming_);
      if (received.error == Errc::short_buffer) {
        grow_buffer(received.size);
      } else if (received.error) {
        fail(received.error);
      } else {
        control_received_ += received.size;
        const std::optional<Message> message = decode(ConstBytes{buffer_}.first(received.size));
        if (!message || !handle(*message)) fault_ = "it does not speak this version of the feed's protocol";
      }
      if (!failed()) post_receive();
    }
  }

  void fail(std::error_code error) {
    if (failed()) return;
    const std::string reason = channel_.stats().reason;
    fault_ = reason.empty() ? error.message() : reason;
  }

 private:
  /// The peer's own terms are no bound, since it may name any.
  static constexpr std::size_t max_unsent = 65536;
  static constexpr std::size_t max_unsent_bytes = 256 * mib;

  struct Outgoing {
    std::vector<std::byte> bytes;
    Request request;
  };

  void post_receive() { incoming_ = channel_.recv(control_tag, buffer_); }

  /// A message that did not fit stays in the channel for the next receive.
  void grow_buffer(std::size_t size) {
    if (size <= max_size_) return buffer_.resize(size);
    fault_ = "it sent a message of " + format_size(size) + ", and the feed's protocol allows " +
             format_size(max_size_);
  }

  void reap_sends() {
    for (; !outgoing_.empty() && outgoing_.front().request.done(); outgoing_.pop_front()) {
      // When the channel has failed, the receive says so, after the messages that had arrived.
      const std::error_code error = take_result(outgoing_.front().request).error;
      if (error == Errc::too_many_announcements) fail(error);
      unsent_bytes_ -= outgoing_.front().bytes.size();
    }
  }

  std::size_t max_size_;
  std::size_t unsent_bytes_ = 0;
  std::uint64_t control_received_ = 0;
  std::string fault_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(4096);
  Request incoming_;
  std::deque<Outgoing> outgoing_;
  /// The channel comes last, so that it goes first and ends the requests, which would otherwise wait to be
  /// cancelled.
  Channel channel_;
};

}  // namespace headrace::detail::feed
