// A plain channel on the test's own thread that plays a worker or a trainer, well or badly.
#pragma once

#include <headrace/feed/format/header.hpp>
#include <headrace/feed/protocol/messages.hpp>

#include "feed/fixture.hpp"
#include "support/hub.hpp"

namespace test {

struct Actor {
  explicit Actor(const Setting& setting)
      : node{setting.node()}, listener{node.listen(setting.backend.listen)} {}

  // The other end may hang up at any point, so the result tells nothing.
  void send(std::span<const std::byte> bytes, hr::Tag with = wire::control_tag) {
    static_cast<void>(channel.send(with, bytes).wait(patience()));
    static_cast<void>(channel.flush().wait(patience()));
  }

  void say(const wire::Message& message, std::span<const std::byte> tail = {}) {
    Bytes bytes(sizeof message);
    hr::detail::store(bytes.data(), message);
    bytes.insert(bytes.end(), tail.begin(), tail.end());
    send(bytes);
  }

  // The next message of this kind. Nothing once the other end has hung up.
  std::optional<wire::Message> hear(wire::Say kind) {
    Bytes bytes(16 * kib);
    std::optional<wire::Message> heard;
    repeat_until([&] {
      const std::error_code error = channel.recv(wire::control_tag, bytes).wait(patience()).error;
      EXPECT(error != hr::Errc::timed_out && error != hr::Errc::cancelled);
      heard = error ? std::nullopt : std::optional{hr::detail::load<wire::Message>(bytes.data())};
      return !heard || heard->kind == kind;
    });
    return heard;
  }

  bool is_dropped() { return !hear(wire::Say{}); }

  // Takes a loader's call as a worker of these batches, and gives the first request.
  std::uint64_t await_request(std::uint64_t batches) {
    channel = accept_from(listener);
    say({wire::Say::status, wire::protocol, 1, batches, 1}, wire::text_bytes("numbers"));
    return hear(wire::Say::ask).value().request;
  }

  // Offers a batch of one tensor, which claims to be in the region given.
  void offer(std::uint64_t request, std::int64_t size, std::uint64_t region = 0) {
    Bytes header;
    wire::append_entry(header, "data", feed::DType::uint8, std::array{size});
    say({wire::Say::ready, request, static_cast<std::uint64_t>(size), 0, region}, header);
  }

  hr::AnyNode node;
  hr::Listener listener;
  hr::Channel channel;
};

}  // namespace test
