// Admitted peers that break the protocol. Most cases began as a fuzzer's input.
#include <headrace/feed.hpp>
#include <headrace/feed/loader/puller.hpp>

#include "support/catch.hpp"
#include "support/haunted.hpp"
#include "support/nodes.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

using NoteType = hr::detail::ControlMessage::Type;

TEST_CASE("a peer that breaks the protocol loses its channel, and another carries on") {
  Relay relay;
  Link link{Backend::of<TcpNode>(), &relay};
  hr::AnyNode other_node = TcpNode{};
  hr::Channel other = other_node.connect(link.listener.address());
  hr::Request ready = other.ready();
  link.poll_until([&] { return ready.test(); });
  hr::Channel accepted = link.accept();
  const Bytes source = pattern(large, 1);
  Bytes destination(large);
  hr::Request receive = accepted.recv(tag, std::span{destination});

  relay.garble();
  const hr::Request spoilt = link.tx.send(tag, std::span{source}.first(small));
  link.poll_until([&] { return link.rx.stats().state == hr::ChannelState::failed; });
  CHECK(link.rx.stats().error == hr::Errc::protocol_violation);
  CHECK(contains(link.rx.stats().reason, "the peer sent"));

  hr::Request send = other.send(tag, std::span{source});
  link.poll_until([&] { return send.test(); });
  CHECK(link.finish(receive).error == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("chunks may come in any order, but one that overlaps never completes a receive") {
  const std::uint64_t last = GENERATE(100U, 0U, 99U, 101U, 200U);
  Haunted haunted;
  hr::Request receive = haunted.grant();
  haunted.fill(200, 100);
  haunted.fill(0, 100);
  haunted.fill(last, 100);
  CHECK(receive.cancel().error == (last == 100 ? success : make_error_code(hr::Errc::protocol_violation)));
}

TEST_CASE("a chunk begun on a rail that never came into service does not count") {
  Haunted haunted{true};
  const auto note = [&](NoteType type, std::uint32_t serial, std::string_view text = {}) {
    haunted.say(FrameType::control, 0, fuzz::note_text({.type = type, .serial = serial}, text));
  };
  hr::Request receive = haunted.grant();
  note(NoteType::fence, 2);
  note(NoteType::dial, 3, "b");
  Haunted::rail(1).claim({1, 0}, 200);
  note(NoteType::rail_down, 3);
  note(NoteType::dial, 4, "b");
  haunted.fill(200, 100, 1);
  CHECK_FALSE(receive.test());
  haunted.fill(0, 200);
  CHECK(receive.cancel().error == success);
  CHECK(fuzz::is_filled(haunted.destination));
}

TEST_CASE("a new rail may not take the serial of one that is gone") {
  Haunted haunted{true};
  haunted.say(FrameType::control, 0, fuzz::note_text({.type = NoteType::fence, .serial = 2}));
  haunted.say(FrameType::control, 0, fuzz::note_text({.type = NoteType::dial, .serial = 2}, "b"));
  CHECK(haunted.await_end().error == hr::Errc::protocol_violation);
}

TEST_CASE("what answers a redial gets nothing into the channel until the peer has vouched for the rail") {
  using hr::detail::Lane;
  fuzz::Understudy peer{true};
  fuzz::Understudy::PuppetStage stage;
  hr::Channel channel = stage.node.connect(peer.address());
  peer.answer(stage, *hr::detail::Internals::of(channel).get());
  std::uint32_t frames = 0;
  const auto say = [&](std::size_t rail, FrameType type, std::uint64_t word, const std::string& body) {
    return Haunted::rail(rail).deliver(with_sequence(frame_header(type, word), frames),
                                       std::as_bytes(std::span{body}));
  };
  const auto from_peer = [&](FrameType type, std::uint64_t word, const std::string& body) {
    REQUIRE(say(0, type, word, body));
    ++frames;
    stage.poll();
  };
  Bytes destination(300);
  hr::Request receive = channel.recv(tag, std::span{destination});
  const bool as_chunk = GENERATE(false, true);
  if (as_chunk) from_peer(FrameType::announce, 2, fuzz::wire_text(hr::detail::Announcement{tag.value, 300}));
  const Lane& lane = Haunted::rail(1).sink.lane();
  from_peer(FrameType::control, 0, fuzz::note_text({.type = NoteType::fence, .serial = 2}));
  repeat_until([&] {
    stage.wait(10);
    return lane.state() == Lane::State::connecting;
  });
  from_peer(FrameType::control, 0, fuzz::note_text({.type = NoteType::offer, .serial = lane.setup.serial}));
  REQUIRE(lane.state() == Lane::State::up);

  if (as_chunk) {
    Haunted::rail(1).claim({2, 0}, 300);
    Haunted::rail(1).place();
  } else {
    CHECK_FALSE(say(1, FrameType::message, tag.value, "forged"));
  }
  stage.poll();
  CHECK_FALSE(receive.test());
  CHECK(all_zero(destination));
  CHECK(contains(lane.why_down(), "is not the peer"));
  CHECK(channel.stats().state == hr::ChannelState::open);
}

TEST_CASE("a frame of no known type, or of IPC with no offer, ends the channel") {
  Haunted haunted;
  haunted.say(GENERATE(FrameType{}, FrameType::ipc_offer, FrameType::ipc_forget, FrameType{200}), 1);
  CHECK(haunted.await_end().error == hr::Errc::protocol_violation);
}

TEST_CASE("a peer's parting words stay text, and have a limit") {
  Haunted haunted;
  const bool too_long = GENERATE(false, true);
  const std::string words =
      "\x1b[2J\n\x9b" + std::string(too_long ? hr::detail::ControlMessage::max_text : 0, '.');
  fuzz::send_text(haunted.peer.socket, fuzz::note_text({.type = NoteType::bye}, words));
  CHECK(haunted.await_end().reason.ends_with(too_long ? "an invalid set-up note" : "saying: ?[2J??"));
}

TEST_CASE("a rail's reason stays text") {
  Haunted haunted{true};
  haunted.say(FrameType::control, 0, fuzz::note_text({.type = NoteType::fence, .serial = 2}, "\x1b[2J\n"));
  CHECK(fallback_about(haunted.channel.stats(), "failed: ?[2J?").has_value());
}

TEST_CASE("the names of a dataset and of a tensor stay text in errors") {
  namespace wire = hr::detail::feed;
  const std::string name = "\x1b[2J\n";
  fuzz::Understudy peer{false};
  fuzz::Understudy::PuppetStage stage;
  hr::feed::LoaderOptions options{.dataset = "letters"};
  wire::Puller puller{stage.node, options};
  wire::WorkerTable& table = puller.table();
  table.resolver().add(peer.address());
  table.progress(stage.now);
  peer.answer(stage,
              *hr::detail::Internals::of(table.workers().begin()->second.connection().channel()).get());
  const Bytes status = wire::encode(wire::Status{.identity = 1, .batches = 5, .dataset = name});
  Haunted::rail().deliver(frame_header(FrameType::message, wire::control_tag.value), status);
  table.progress(stage.now);
  CHECK(contains(table.reasons(), R"(the dataset "?[2J?")"));

  Bytes header;
  wire::append_entry(header, name, wire::DType::uint8, {});
  wire::StepResult parcel;
  parcel.header = wire::Header::parse(header, wire::tensor_alignment).value();
  parcel.dispose = [](hr::detail::Block& /*block*/) noexcept {};
  const auto batch = hr::detail::Internals::make<hr::feed::Batch>(hr::detail::BlockRef{&parcel});
  CHECK(thrown_by([&] { return batch["image"]; }).text.ends_with(R"(it has "?[2J?")"));
}

TEST_CASE("a worker's error keeps its lines and letters, but cannot turn what follows around") {
  CHECK(hr::detail::printable_lines("caf\xc3\xa9\n\r") == "caf\xc3\xa9\n?");
  CHECK(hr::detail::printable_lines(std::string{'\xe2', '\x80', '\xae'}) == "???");
}

TEST_CASE("the feed's answers do not pile up for a peer that never reads them") {
  Haunted haunted;
  hr::detail::feed::FeedConnection line{std::move(haunted.channel), 0};
  const Bytes tail(mib);
  for (int count = 0; count <= 256; ++count) {
    REQUIRE(line.fault().empty());
    line.send(hr::detail::feed::Ready{.header = tail});
  }
  CHECK(contains(line.fault(), "does not read"));
}

}  // namespace
}  // namespace test
