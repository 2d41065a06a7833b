#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/extension.hpp"
#include "headrace/channel/node.hpp"
#include "headrace/feed/protocol/messages.hpp"

namespace headrace::detail::feed {

/// The control messages of one channel. Nothing here blocks.
class FeedConnection {
 public:
  FeedConnection(Channel channel, std::size_t longest_tail)
      : longest_{sizeof(Message) + longest_tail}, channel_{std::move(channel)} {
    listen();
  }

  [[nodiscard]] Channel& channel() noexcept { return channel_; }
  /// Why the line is of no more use, or empty.
  [[nodiscard]] const std::string& fault() const noexcept { return fault_; }
  /// Whether earlier messages are still waiting to leave.
  [[nodiscard]] bool congested() const noexcept { return !outgoing_.empty(); }

  void say(const Message& message, ConstBytes tail = {}) {
    if (fault_.empty() && (outgoing_.size() >= max_unsent || unsent_bytes_ > max_unsent_bytes))
      fault_ = "it does not read what it is sent";
    if (!fault_.empty()) return;
    Outgoing& item = outgoing_.emplace_back();
    item.bytes.resize(sizeof message + tail.size());
    store(item.bytes.data(), message);
    copy_bytes(item.bytes.data() + sizeof message, tail.data(), tail.size());
    item.request = channel_.send(control_tag, item.bytes);
    unsent_bytes_ += item.bytes.size();
    tidy();
  }

  /// Passes each message that has come to `hear(message, tail)`, which gives false for an invalid one.
  template <class Hear>
  void hear_all(Hear hear) {
    tidy();
    while (fault_.empty() && is_done(incoming_)) {
      const Result got = incoming_.cancel();
      if (got.error == Errc::short_buffer && got.size <= longest_) {
        buffer_.resize(got.size);
      } else if (got.error == Errc::short_buffer) {
        fault_ = "it sent a message of " + format_size(got.size) + ", and the feed's protocol allows " +
                 format_size(longest_);
        return;
      } else if (got.error) {
        return fail(got.error);
      } else if (got.size < sizeof(Message) ||
                 !hear(load<Message>(buffer_.data()),
                       ConstBytes{buffer_}.first(got.size).subspan(sizeof(Message)))) {
        fault_ = "it does not speak this version of the feed's protocol";
        return;
      }
      listen();
    }
  }

  void fail(std::error_code error) {
    if (!fault_.empty()) return;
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

  void listen() { incoming_ = channel_.recv(control_tag, buffer_); }

  void tidy() {
    for (; !outgoing_.empty() && is_done(outgoing_.front().request); outgoing_.pop_front()) {
      // When the channel has failed, the receive says so, after what had arrived.
      const std::error_code error = outgoing_.front().request.cancel().error;
      if (error == Errc::too_many_announcements) fail(error);
      unsent_bytes_ -= outgoing_.front().bytes.size();
    }
  }

  std::size_t longest_;
  std::size_t unsent_bytes_ = 0;
  std::string fault_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(4096);
  Request incoming_;
  std::deque<Outgoing> outgoing_;
  /// Last, so that it goes first and ends the requests, which would otherwise wait to be cancelled.
  Channel channel_;
};

}  // namespace headrace::detail::feed
