// A channel between a tool's two ends, with the tool's own control messages.
#pragma once

#include <chrono>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include <headrace/headrace.hpp>

namespace bench {

namespace hr = headrace;

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline constexpr hr::Tag data_tag{1};
inline constexpr hr::Tag signal_tag{2};
inline constexpr hr::Tag value_tag{3};

/// The channel failed, so the cause may lie at the other end.
class LinkError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Link {
 public:
  Link(hr::AnyNode& node, hr::Channel channel) : node_{&node}, channel_{std::move(channel)} {}

  hr::AnyNode& node() { return *node_; }
  hr::Channel& channel() { return channel_; }

  void check(const hr::Result& result) {
    if (result.error) [[unlikely]]
      fail(result.error);
  }

  /// Signals are empty, so they add nothing to the byte counts of a measured phase.
  void signal() { check(channel_.send(signal_tag, std::span<const std::byte>{}).wait()); }
  void await_signal() { check(channel_.recv(signal_tag, std::span<std::byte>{}).wait()); }

  template <class Value>
    requires std::is_trivially_copyable_v<Value>
  void send(const Value& value) {
    check(channel_.send(value_tag, std::as_bytes(std::span<const Value>{&value, 1})).wait());
  }

  template <class Value>
    requires std::is_trivially_copyable_v<Value>
  Value receive() {
    Value value{};
    const hr::Result got =
        channel_.recv(value_tag, std::as_writable_bytes(std::span<Value>{&value, 1})).wait();
    if (got.error != hr::Errc::short_buffer) check(got);
    if (got.size != sizeof value) throw std::runtime_error("the other end is another program or version");
    return value;
  }

 private:
  [[noreturn, gnu::cold]] void fail(std::error_code error) {
    const hr::ChannelStats stats = channel_.stats();
    const std::string cause = stats.reason.empty() ? stats.peer + ": " + error.message() : stats.reason;
    if (error == hr::Errc::closed)
      throw LinkError("the other end stopped early, and prints why (" + cause + ")");
    throw LinkError(cause);
  }

  hr::AnyNode* node_;
  hr::Channel channel_;
};

}  // namespace bench
