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
  void send_bytes(std::span<const std::byte> bytes, hr::Tag with = wire::control_tag) {
    static_cast<void>(channel.send(with, bytes).wait(patience()));
    static_cast<void>(channel.flush().wait(patience()));
  }

  template <class Message>
  void send(const Message& message) {
    send_bytes(wire::encode(message));
  }

  // Gives the next message of this type, or nothing once the other end has hung up.
  template <class Message>
  std::optional<Message> receive() {
    std::optional<wire::Message> next;
    repeat_until([&] {
      next = receive_any();
      return !next || std::holds_alternative<Message>(*next);
    });
    return next ? std::optional{std::get<Message>(*next)} : std::nullopt;
  }

  bool is_dropped() {
    const Stopwatch watch;
    while (receive_any()) {
      if (watch.elapsed() > patience()) return false;
    }
    return true;
  }

  // Takes a loader's call as a worker of these batches, and gives the first request.
  std::uint64_t await_request(std::uint64_t batches) {
    channel = accept_from(listener);
    send(wire::Status{.identity = 1, .batches = batches, .threads = 1, .dataset = "numbers"});
    return receive<wire::Ask>().value().request;
  }

  // Offers a batch of one tensor, which claims to be in the region given.
  void offer(std::uint64_t request, std::int64_t size, std::uint64_t region = 0) {
    Bytes header;
    wire::append_entry(header, "data", feed::DType::uint8, std::array{size});
    send(wire::Ready{
        .request = request, .size = static_cast<std::uint64_t>(size), .region = region, .header = header});
  }

  // Gives nothing once the other end has hung up.
  std::optional<wire::Message> receive_any() {
    const hr::Result result = channel.recv(wire::control_tag, buffer_).wait(patience());
    EXPECT(result.error != hr::Errc::timed_out && result.error != hr::Errc::cancelled);
    if (result.error) return std::nullopt;
    const std::optional<wire::Message> message = wire::decode(std::span{buffer_}.first(result.size));
    EXPECT(message);
    return message;
  }

  hr::AnyNode node;
  hr::Listener listener;
  hr::Channel channel;

 private:
  Bytes buffer_ = Bytes(16 * kib);
};

}  // namespace test
