// Pins a channel's bytes to docs/wire-format.md. It uses no definition of the library's, so that it fails
// when one of those changes.
#include "support/catch.hpp"
#include "support/nodes.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

std::string little_endian(std::uint64_t value, std::size_t size) {
  std::string bytes;
  for (std::size_t index = 0; index < size; ++index) bytes += static_cast<char>(value >> 8 * index);
  return bytes;
}

std::string wire_word(std::uint64_t value) { return little_endian(value, 8); }

std::string wire_hello(int kind, int serial, const std::string& secret, const std::string& proof) {
  return "headrace" + little_endian(1, 2) + little_endian(static_cast<std::uint64_t>(kind), 2) +
         little_endian(static_cast<std::uint64_t>(serial), 4) + secret + proof;
}

std::string wire_control(std::uint64_t type, std::uint64_t code, std::uint64_t serial,
                         const std::string& words = std::string(16, '\0'), const std::string& text = "") {
  return little_endian(type, 1) + little_endian(code, 1) + little_endian(text.size(), 2) +
         little_endian(serial, 4) + words + text;
}

std::string wire_frame(std::uint64_t type, std::uint64_t word, const std::string& body = "",
                       std::uint64_t code = 0) {
  return little_endian(body.size(), 4) + wire_word(type | code << 8) + wire_word(word) + body;
}

std::string wire_chunk(std::uint64_t transfer, const std::string& payload) {
  return little_endian(payload.size() | 1U << 31, 4) + wire_word(transfer) + wire_word(0) +
         std::string(44, '\0') + payload;
}

TEST_CASE("a channel's bytes are those of wire version 1") {
  Backend chosen = Backend::of<TcpNode>();
  // The long message then has no credit, and must be announced.
  chosen.options.max_unread_bytes = 512;
  Relay relay;
  relay.record();
  Link link{chosen, &relay};

  std::string short_text = "short";
  std::string long_text(600, 'l');
  const auto bytes = [](std::string& text) { return std::as_writable_bytes(std::span{text}); };
  Bytes memory(600);
  const hr::Window window = link.rx.expose(std::span{memory});
  const hr::WindowToken::Bytes token = window.token().to_bytes();
  const std::string key{reinterpret_cast<const char*>(token.data()), 8};
  for (std::string* const text : {&short_text, &long_text}) {
    std::array requests{link.rx.recv(hr::Tag{7}, std::span{memory}), link.tx.send(hr::Tag{7}, bytes(*text))};
    REQUIRE(link.finish_all(requests) == success);
  }
  REQUIRE(link.finish(link.tx.write(window.token(), 2, bytes(short_text))).error == success);
  REQUIRE(link.finish(link.tx.read(window.token(), 2, bytes(short_text))).error == success);
  REQUIRE(link.finish(link.tx.read(window.token(), 599, bytes(short_text))).error == hr::Errc::out_of_range);
  hr::Request withdrawn = link.tx.send(hr::Tag{8}, bytes(long_text));
  link.settle();
  REQUIRE(withdrawn.cancel().error == hr::Errc::cancelled);
  REQUIRE(link.finish(link.tx.flush()).error == success);
  REQUIRE(link.finish(link.tx.close()).error == success);
  link.poll_until([&] { return link.rx.stats().state == hr::ChannelState::closed; });

  const std::vector<Relay::Recording> recorded = relay.recordings();
  REQUIRE(recorded.size() == 2);
  const Relay::Recording& setup = recorded[0];
  const Relay::Recording& rail = recorded[1];
  const std::string zero(16, '\0');
  const std::string limits = wire_word(512) + wire_word(65536);
  const std::string terms = wire_control(1, 0, 250'000, limits, "tcp, +resume, +lists, +connections=0");
  const std::string answer = wire_control(
      1, 0, 250'000, limits, "tcp, +resume, +lists, +connections=0, +address=" + link.listener.address());
  const std::string name = setup.sent.substr(16, 16);
  const std::string identity = setup.answered.substr(16, 16);
  const std::string challenge = setup.answered.substr(48 + answer.size() + 8, 16);
  std::string rail_secret = name;
  for (std::size_t index = 0; index < 16; ++index)
    rail_secret[index] = static_cast<char>(name[index] ^ challenge[index]);

  CHECK(setup.sent == wire_hello(1, 0, name, zero) + terms + wire_control(2, 0, 1, zero, "tcp") +
                          wire_control(6, 0, 1) + wire_control(7, 0, 0) +
                          wire_control(8, 5, 0, zero, "the channel was closed"));
  CHECK(setup.answered.starts_with(wire_hello(3, 0, identity, zero) + answer +
                                   wire_control(3, 0, 1, challenge) + wire_control(4, 0, 1)));
  const auto range = [&](std::uint64_t offset) { return key + wire_word(offset) + wire_word(5); };
  CHECK(rail.sent == wire_hello(2, 1, name, rail_secret) + wire_frame(1, 7, "short") +
                         wire_frame(2, 1, wire_word(7) + wire_word(600)) + wire_chunk(1, long_text) +
                         wire_frame(7, 3, range(2) + "short") + wire_frame(8, 5, range(2)) +
                         wire_frame(8, 7, range(599)) + wire_frame(2, 9, wire_word(8) + wire_word(600)) +
                         wire_frame(5, 9) + wire_frame(11, 11) + wire_frame(12, 0));
  CHECK(rail.answered == wire_frame(10, 128) + wire_frame(3, 1) + wire_frame(9, 3) +
                             wire_frame(4, 5, "short") + wire_frame(9, 7, "", 18) + wire_frame(9, 11) +
                             wire_frame(13, 0));
}

}  // namespace
}  // namespace test
