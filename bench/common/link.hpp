// A channel between a tool's two ends, with the tool's own control messages.
#pragma once

#include <chrono>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <variant>

#include "host.hpp"

namespace bench {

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

template <class Channel>
using RequestOf = decltype(std::declval<Channel&>().flush());

class Link {
 public:
  Link(Host& host, AnyChannel channel) : host_{&host}, channel_{std::move(channel)} {}

  Host& host() { return *host_; }

  /// For code that knows the kind of channel. The loops that are measured call it directly.
  template <class Channel = hr::Channel>
  Channel& channel() {
    return std::get<Channel>(channel_);
  }

  /// Calls `use` with the channel, whichever kind it is.
  template <class Use>
  auto visit(const Use& use) {
    return std::visit(use, channel_);
  }

  void check(const hr::Result& result) {
    if (result.error) [[unlikely]]
      fail(result.error);
  }

  hr::ChannelStats stats();
  /// These wait for the channel's call of the same name.
  hr::Result ready();
  hr::Result send(hr::Tag tag, std::span<const std::byte> bytes = {});
  hr::Result recv(hr::Tag tag, std::span<std::byte> bytes = {});
  hr::Result close();

  /// Signals are empty, so they add nothing to the byte counts of a measured phase.
  void signal() { check(send(signal_tag)); }
  void await_signal() { check(recv(signal_tag)); }

  template <class Value>
    requires std::is_trivially_copyable_v<Value>
  void send_value(const Value& value) {
    check(send(value_tag, std::as_bytes(std::span<const Value>{&value, 1})));
  }

  /// An earlier version may send only the first `shorter_size` bytes, and the rest keep their defaults.
  template <class Value>
    requires std::is_trivially_copyable_v<Value>
  Value receive_value(std::size_t shorter_size = sizeof(Value)) {
    Value value{};
    const hr::Result got = recv(value_tag, std::as_writable_bytes(std::span<Value>{&value, 1}));
    if (got.error != hr::Errc::short_buffer) check(got);
    if (got.size != sizeof value && got.size != shorter_size)
      throw std::runtime_error("the other end is another program or version");
    return value;
  }

 private:
  [[noreturn, gnu::cold]] void fail(std::error_code error);

  Host* host_;
  AnyChannel channel_;
};

}  // namespace bench
