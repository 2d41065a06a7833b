#pragma once

#include "fuzz/stage.hpp"
#include "support/link.hpp"

namespace test {

using hr::detail::FrameType;

// An open channel whose peer is played by the test.
template <class Stage>
struct HauntedOn {
  explicit HauntedOn(bool striped = false, std::string features = {}) : peer{striped, std::move(features)} {
    peer.dial(stage, listener);
    channel = listener.accept();
  }

  static fuzz::PuppetRail& rail(std::size_t number = 0) { return *fuzz::PuppetRail::all.at(number); }

  void say(FrameType type, std::uint64_t word, const std::string& body = {}) {
    say(frame_header(type, word), body);
  }

  void say(hr::detail::FrameHeader header, const std::string& body = {}) {
    rail().deliver(with_sequence(header, frames++), std::as_bytes(std::span{body}));
    stage.poll();
  }

  // Transfer 1 then has all of `destination` to fill.
  hr::Request grant() {
    hr::Request receive = channel.recv(tag, std::span{destination});
    say(FrameType::announce, 1, fuzz::wire_text(hr::detail::Announcement{tag.value, destination.size()}));
    return receive;
  }

  void fill(std::uint64_t offset, std::size_t length, std::size_t on_rail = 0) {
    rail(on_rail).claim({1, offset}, length);
    rail(on_rail).place();
    stage.poll();
  }

  hr::ChannelStats await_end() {
    repeat_until([&] {
      stage.wait(1);
      return channel.stats().error;
    });
    return channel.stats();
  }

  Bytes destination = Bytes(300);
  fuzz::Understudy peer;
  Stage stage;
  hr::Listener listener = stage.node.listen("127.0.0.1:0");
  hr::Channel channel;
  std::uint32_t frames = 0;
};

using Haunted = HauntedOn<fuzz::Understudy::PuppetStage>;

}  // namespace test
