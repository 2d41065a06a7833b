// Shared keys: who is admitted, what crosses the wire, and how keys are read.
#include <sys/mman.h>

#include <headrace/auth.hpp>
#include <headrace/auth/key_text.hpp>
#include <headrace/channel/connect/authentication.hpp>
#include <headrace/channel/wire/control.hpp>
#include <random>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

using hr::detail::Hello;

constexpr std::string_view key_text = "4a1f0c77d2b9e8356a1f0c77d2b9e835";

Backend keyed(const hr::Key& key = hr::make_key(key_text)) {
  Backend chosen = Backend::of<TcpNode>();
  chosen.options.key = key;
  return chosen;
}

struct Attempt {
  std::error_code error;
  std::string dialler_says;
  std::string listener_says;
};

Attempt attempt_with(const hr::Key& diallers, const hr::Key& listeners) {
  Hub hub{keyed(listeners)};
  hr::AnyNode node = keyed(diallers).node();
  hr::Channel channel = node.connect(hub.listener.address());
  hr::Request ready = channel.ready();
  repeat_until([&] {
    hub.node.poll();
    return ready.test();
  });
  return {ready.wait().error, channel.stats().reason, hub.listener.stats().last_refusal};
}

// What a dialler with the key sent on each connection, the set-up socket first, and what came back.
std::vector<Relay::Recording> record_channel(Hub& hub, hr::AnyNode& node, hr::Channel& channel,
                                             Relay& relay) {
  relay.record();
  channel = node.connect(relay.lead_to(hub.listener.address()));
  hr::Request ready = channel.ready();
  repeat_until([&] {
    hub.node.poll();
    relay.poll();
    return ready.test();
  });
  EXPECT_OK(ready.wait());
  return relay.recordings();
}

// Says `words` to the hub, and gives all that it answers before it hangs up.
std::string answer_to(Hub& hub, std::string_view words) {
  const Socket caller = Socket::connected(hub.listener.address());
  caller.write(words);
  std::string answer;
  repeat_until([&] {
    hub.node.poll();
    const std::optional<std::string> more = caller.read();
    answer += more.value_or("");
    return !more;
  });
  return answer;
}

Hello hello_in(std::string_view bytes, std::size_t index = 0) {
  EXPECT(bytes.size() >= (index + 1) * sizeof(Hello));
  return hr::detail::load<Hello>(&std::as_bytes(std::span{bytes})[index * sizeof(Hello)]);
}

std::string words_of(const Hello& hello) { return {reinterpret_cast<const char*>(&hello), sizeof hello}; }

hr::Key key_in_file(std::string_view content) {
  const Descriptor file{checked(::memfd_create("key", 0), "memfd_create")};
  EXPECT(::write(file.get(), content.data(), content.size()) == static_cast<ssize_t>(content.size()));
  return hr::read_key("/proc/self/fd/" + std::to_string(file.get()));
}

TEST_CASE("a wrong or missing key is named at both ends") {
  const hr::Key right = hr::make_key(key_text);
  CHECK(attempt_with(right, right).error == success);

  const Attempt wrong = attempt_with(hr::make_key(std::string{key_text} + "!"), right);
  CHECK(wrong.error == hr::Errc::wrong_key);
  CHECK(contains(wrong.dialler_says, "its key is not this end's"));
  CHECK(contains(wrong.listener_says, "its key is not this end's"));

  for (const bool dialler_has_it : {false, true}) {
    const Attempt half = dialler_has_it ? attempt_with(right, {}) : attempt_with({}, right);
    CHECK(half.error == hr::Errc::wrong_key);
    CHECK(contains(dialler_has_it ? half.dialler_says : half.listener_says, "it has no key"));
    CHECK(contains(dialler_has_it ? half.listener_says : half.dialler_says, "this end has none"));
  }
}

TEST_CASE("a key allows listening beyond loopback") {
  check_in_child([] {
    enter_empty_network();
    EXPECT(keyed().node().listen("0.0.0.0:0").address().starts_with("0.0.0.0:"));
  });
}

TEST_CASE("the key never crosses the wire, and nothing recorded can be used again") {
  Hub hub{keyed()};
  hr::AnyNode node = keyed().node();
  hr::Channel channel;
  Relay relay;
  const std::vector<Relay::Recording> recorded = record_channel(hub, node, channel, relay);
  REQUIRE(recorded.size() == 2);
  for (const auto& [sent, answered] : recorded) CHECK_FALSE(contains(sent + answered, key_text.substr(0, 8)));

  SECTION("the dialler's side gets a challenge and a refusal, and nothing else") {
    const std::string answer = answer_to(hub, recorded[0].sent);
    CHECK(answer.size() == 2 * sizeof(Hello));
    CHECK(hello_in(answer).proof == hr::detail::Secret{});
    CHECK(hello_in(answer, 1).kind == Hello::Kind::refusal);
    CHECK(contains(hub.listener.stats().last_refusal, "key"));
  }
  SECTION("nor can it join the channel that was recorded") {
    Hello again = hello_in(recorded[0].sent);
    again.kind = Hello::Kind::rejoin;
    const std::string answer = answer_to(hub, words_of(again) + words_of(hello_in(recorded[0].sent, 1)));
    CHECK(hello_in(answer, 1).kind == Hello::Kind::refusal);
  }
  SECTION("the rail's hello gets nothing") { CHECK(answer_to(hub, recorded[1].sent).empty()); }
  SECTION("the listener's side, with or without its challenge, does not pass for the listener") {
    const std::size_t skipped = GENERATE(as<std::size_t>{}, 0, sizeof(Hello));
    const Socket server = Socket::listening("127.0.0.1");
    hr::Channel fooled = node.connect(server.address());
    node.poll();
    REQUIRE(readable(server.fd(), patience()));
    const Socket client = server.try_accept().value();
    client.write(recorded[0].answered.substr(skipped));
    CHECK(fooled.ready().wait(patience()).error == hr::Errc::wrong_key);
    CHECK(client.read().value_or("").size() <= 2 * sizeof(Hello));
  }
  relay.poll();
  CHECK(channel.stats().state == hr::ChannelState::open);
}

TEST_CASE("one who has overheard the set-up socket cannot be the rail that it awaits") {
  Hub hub{keyed()};
  hr::AnyNode node = keyed().node();
  Relay relay;
  relay.record();
  hr::Channel channel = node.connect(relay.lead_to(hub.listener.address()));
  const auto poll_until = [&](const auto& done) {
    repeat_until([&] {
      node.poll();
      relay.poll();
      hub.node.poll();
      relay.poll();
      return done();
    });
  };
  // The dialler is not polled again, so its own rail has yet to call.
  using hr::detail::ControlMessage;
  std::optional<ControlMessage> offer;
  poll_until([&] {
    hr::detail::ByteQueue notes;
    const std::string heard = relay.recordings().empty() ? "" : relay.recordings()[0].answered;
    notes.append(std::as_bytes(std::span{heard}).subspan(std::min(heard.size(), 2 * sizeof(Hello))));
    while (const auto taken = hr::detail::take_control_message(notes)) {
      if (taken->message.type == ControlMessage::Type::offer) offer = taken->message;
    }
    return offer.has_value();
  });
  const hr::detail::Secret name = hello_in(relay.recordings()[0].sent).secret;
  // This is the right proof where there is no key.
  const Hello guess{.kind = Hello::Kind::rail,
                    .serial = offer->serial,
                    .secret = name,
                    .proof = hr::detail::rail_secret({}, name, offer->serial, offer->words)};
  CHECK(answer_to(hub, words_of(guess)).empty());
  CHECK(hub.listener.stats().refused == 1);

  poll_until([&] { return channel.stats().state != hr::ChannelState::connecting; });
  CHECK(channel.stats().state == hr::ChannelState::open);
}

TEST_CASE("strangers at a keyed listener get a socket each, and next to no memory") {
  check_in_child([] {
    constexpr std::size_t count = 400;
    Backend chosen = Backend::of<ShmTcpNode>();
    chosen.options.key = hr::make_key(key_text);
    Link link{chosen};
    const std::size_t memory = status_bytes("VmRSS");
    const std::size_t descriptors = open_descriptors().size();
    std::vector<Socket> strangers;
    for (std::uint64_t index = 0; index < count; ++index) {
      strangers.push_back(Socket::connected(link.listener.address()));
      strangers.back().write(words_of({.secret = {index, 1}, .proof = {1, 1}}));
      link.poll_until([&] { return readable(strangers.back().fd()); });
      EXPECT(strangers.back().read().value().size() == sizeof(Hello));
    }
    EXPECT(open_descriptors().size() == descriptors + 2 * count);
#ifdef HEADRACE_SANITIZED
    static_cast<void>(memory);
#else
    EXPECT(status_bytes("VmRSS") < memory + count * 2 * kib);
#endif
    EXPECT(link.carries(large));
  });
}

// This is the key that signs, whatever form it came in.
std::string key_taken_from(std::string_view saved) {
  hr::detail::KeyText key;
  key.assign(saved, "the key");
  return std::string{key.view()};
}

std::string widened(std::u32string_view text, std::size_t width, bool big_endian) {
  std::string bytes;
  for (const char32_t code : text) {
    for (std::size_t part = 0; part < width; ++part)
      bytes += static_cast<char>(code >> 8 * (big_endian ? width - 1 - part : part));
  }
  return bytes;
}

TEST_CASE("a key is the same however it was saved") {
  const std::string key{key_text};
  for (const char* const before :
       {"", " ", "\n", "\r\n\t", "\xEF\xBB\xBF", "\xEF\xBB\xBF\xEF\xBB\xBF ", "\xC2\xA0"}) {
    for (const char* const after : {"", "\n", "\r\n", "\n\n", " \r\n", "\xE2\x80\x8B\n", "\r\n\x1A"})
      EXPECT(key_taken_from(std::string{before}.append(key).append(after)) == key);
  }
  for (const char* const lines : {"a first line\r\nand a second\r\n", "a first line \rand a second\r"})
    CHECK(key_taken_from(lines) == "a first line\nand a second");
  for (const std::size_t width : {2U, 4U}) {
    for (const bool big_endian : {false, true}) {
      CHECK(key_taken_from(widened(U"0123456789abcdef", width, big_endian)) == "0123456789abcdef");
      CHECK(key_taken_from(widened(U"\uFEFFa caf\u00E9 for 5 \u20AC a day \r\n", width, big_endian)) ==
            "a caf\xC3\xA9 for 5 \xE2\x82\xAC a day");
      CHECK(key_taken_from(widened(U"\uFEFF" + std::u32string(4096, U'k') + U"\r\n", width, big_endian))
                .size() == 4096);
    }
  }
  CHECK(attempt_with(key_in_file("\xEF\xBB\xBF" + key + " \r\n"), hr::make_key(key)).error == success);
}

TEST_CASE("a binary key keeps the bytes that look like blanks or a byte-order mark") {
  std::mt19937 random{1};
  for (int round = 0; round < 200; ++round) {
    for (std::string key : {" ", "\n", "\xEF\xBB\xBF", "\xFF\xFE", "\xFE\xFF"}) {
      while (key.size() < 17) key += static_cast<char>(random());
      key += "\r\n ";
      EXPECT(key_taken_from(key) == key);
      EXPECT(key_taken_from(key + "\r\n") == key);
    }
  }
  CHECK(key_taken_from(std::string(32, '\0')) == std::string(32, '\0'));
}

TEST_CASE("a blank key is refused") {
  for (const std::string& blank : {std::string(20, ' ') + "\n", "\xEF\xBB\xBF" + std::string(20, '\t'),
                                   widened(U"\uFEFF          \r\n", 2, false)})
    CHECK(contains(thrown_by([&] { return key_in_file(blank); }).text, "is blank"));
}

TEST_CASE("every other byte of a key counts") {
  const std::string longest(4096, 'k');
  const std::string with_zero = std::string{key_text} + '\0';
  CHECK(attempt_with(key_in_file(longest + "\r\n"), hr::make_key(longest)).error == success);
  CHECK(attempt_with(key_in_file(longest.substr(1) + "l"), hr::make_key(longest)).error ==
        hr::Errc::wrong_key);
  CHECK(attempt_with(key_in_file(with_zero + "a"), hr::make_key(with_zero + "b")).error ==
        hr::Errc::wrong_key);
}

TEST_CASE("a key that cannot be used is refused with the cause, and is not quoted") {
  for (const std::string& content : {std::string{}, std::string{"\r\n"}, std::string{"fifteen letters\n"},
                                     std::string(4097, 'k'), std::string(4096, 'k') + "\n\n\nmore"}) {
    const Thrown error = thrown_by([&] { return key_in_file(content); });
    CHECK(error.code == hr::Errc::bad_option);
    CHECK(contains(error.text, "16 to 4096"));
    CHECK_FALSE(contains(error.text, "fifteen"));
  }
  CHECK(thrown_by([] { return hr::read_key("/dev/zero"); }).code == hr::Errc::bad_option);
  CHECK(thrown_by([] { return hr::read_key("/"); }).code == std::errc::is_a_directory);
  const Thrown missing = thrown_by([] { return hr::read_key("/no/such/key"); });
  CHECK(missing.code == std::errc::no_such_file_or_directory);
  CHECK(contains(missing.text, "/no/such/key"));
}

}  // namespace
}  // namespace test
