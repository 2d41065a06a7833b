// Transfers that an engine cuts into parts, one for each thread.
#include <atomic>
#include <headrace/engine/impl/engine_impl.hpp>
#include <numeric>

#include "support/child.hpp"
#include "threads/harness/engines.hpp"

namespace test {
namespace {

// A write that the relay stops once some of it has landed.
struct StalledWrite {
  explicit StalledWrite(std::chrono::nanoseconds grace)
      : pair{{.options = {.cancel_grace = grace}, .relay = &relay}} {
    relay.hold_after(mib);
    request = pair.tx.write(window.token(), 0, source, hr::Notice{tag});
    pair.poll_until([&] { return relay.holding(); });
  }

  static constexpr std::size_t size = 4 * mib;
  Relay relay;
  EnginePair pair;
  hr::Buffer source = filled(pair.tx_engine, size, 1);
  hr::Buffer memory = pair.rx_engine.allocate(size);
  hr::EngineWindow window = pair.rx.expose(memory);
  hr::EngineRequest request;
};

}  // namespace

TEST_CASE("a large message, write and read each use the threads that both engines have") {
  const auto [dialling, listening] = GENERATE(table<unsigned, unsigned>({{3, 3}, {2, 3}, {3, 2}, {1, 2}}));
  const bool shm = GENERATE(false, true);
  const bool keyed = dialling == listening;
  EnginePair pair{{dialling, listening, shm, {.key = keyed ? some_key() : hr::Key{}}}};
  const unsigned shared = std::min(dialling, listening);
  CHECK(pair.carries());
  CHECK(threads_that_sent(pair.tx) == shared);
  CHECK(pair.tx.stats().bytes_sent == three_parts);
  CHECK(pair.tx.stats().messages_sent == 1);
  CHECK(why_fewer_threads(pair.tx).empty() == (shared == dialling));

  hr::Buffer memory = pair.tx_engine.allocate(three_parts + 5);
  const hr::EngineWindow window = pair.tx.expose({memory.slice(0, mib), memory.slice(mib)});
  const hr::Buffer source = filled(pair.rx_engine, three_parts, 2);
  CHECK(pair.finish(pair.rx.write(window.token(), 5, {source.slice(0, 9), source.slice(9)})).size ==
        three_parts);
  CHECK(matches(memory.slice(5), 2));
  CHECK(threads_that_sent(pair.rx) == shared);
  Bytes copy(three_parts);
  CHECK(pair.finish(pair.rx.read(window.token(), 5, copy)).size == three_parts);
  CHECK(matches(copy, 2));
  CHECK(pair.listener.stats().accepted == 1);
}

TEST_CASE("the notice of a list in parts follows every byte") {
  EnginePair pair{{.shm = GENERATE(false, true)}};
  constexpr std::size_t block = 5000;
  std::vector<std::size_t> blocks(400);
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  hr::Buffer memory = pair.rx_engine.allocate(block * blocks.size());
  hr::Buffer source = pair.tx_engine.allocate(memory.size());
  const hr::EngineWindow window = pair.rx_engine.expose(memory);
  const auto list = hr::PieceList::blocks(source, blocks, blocks, block);
  // The last notice is long enough to have parts of its own.
  for (const std::size_t notice_size : {std::size_t{0}, small, three_parts}) {
    fill(source, notice_size);
    const Bytes notice = pattern(notice_size, 7);
    hr::EngineRequest written = pair.tx.write(window.token(), list, {tag, notice});
    Bytes heard(notice_size);
    CHECK(pair.finish(pair.rx.recv(tag, heard)).error == success);
    CHECK(matches(memory, notice_size));
    CHECK(heard == notice);
    CHECK(pair.finish(written).size == source.size());
  }
  CHECK(threads_that_sent(pair.tx) == 3);
  zero(source);
  CHECK(pair.finish(pair.tx.read(window.token(), list)).error == success);
  CHECK(matches(source, three_parts));
}

TEST_CASE("a large transfer that the window refuses moves no byte, and sends no notice") {
  EnginePair pair{{}};
  hr::Buffer memory = pair.rx_engine.allocate(2 * mib);
  const hr::Buffer source = filled(pair.tx_engine, 2 * mib, 1);
  hr::EngineWindow window = pair.rx.expose(memory);
  const hr::PieceList bad{
      {source.slice(0, mib), 0}, {source.slice(mib, 1), mib}, {source.slice(mib), mib + 1}};
  const hr::Result refused = pair.finish(pair.tx.write(window.token(), bad, {tag}));
  CHECK(refused.error == hr::Errc::out_of_range);
  CHECK(refused.piece() == 2);
  CHECK(pair.finish(pair.tx.write(window.token(), 1, source)).error == hr::Errc::out_of_range);

  hr::EngineChannel other = pair.tx_engine.connect(pair.listener.address());
  CHECK(pair.finish(other.ready()).error == success);
  CHECK(pair.finish(other.write(window.token(), 0, source)).error == hr::Errc::stale_window);
  window.revoke();
  const hr::Result stale = pair.finish(pair.tx.write(window.token(), 0, source, {tag}));
  CHECK(stale.error == hr::Errc::stale_window);
  CHECK(stale.piece() == 0);
  CHECK(pair.carries());
  CHECK(all_zero(memory));
  CHECK(pair.rx.stats().messages_received == 1);
}

TEST_CASE("a receive that is too short for a message in parts leaves it queued") {
  EnginePair pair{{}};
  const Bytes message = pattern(three_parts, 1);
  Bytes bytes(three_parts + 1);
  hr::EngineRequest sent = pair.tx.send(tag, message);
  const hr::Result result = pair.finish(pair.rx.recv(tag, std::span{bytes}.first(mib)));
  CHECK(result.error == hr::Errc::short_buffer);
  CHECK(result.size == three_parts);
  CHECK(pair.finish(pair.rx.recv(hr::any_tag, bytes)).size == three_parts);
  CHECK(matches(std::span{bytes}.first(three_parts), 1));
}

TEST_CASE("a flush and a close follow every part and notice") {
  const bool closes = GENERATE(false, true);
  EnginePair pair{{.shm = GENERATE(false, true)}};
  const hr::Buffer source = filled(pair.tx_engine, three_parts, 1);
  hr::Buffer memory = pair.rx_engine.allocate(three_parts);
  hr::Buffer destination = pair.rx_engine.allocate(three_parts);
  const hr::EngineWindow window = pair.rx.expose(memory);
  hr::EngineRequest received = pair.rx.recv(other_tag, destination);
  const hr::EngineRequest written = pair.tx.write(window.token(), 0, source, {tag});
  const hr::EngineRequest sent = pair.tx.send(other_tag, source);
  hr::EngineRequest last = closes ? pair.tx.close() : pair.tx.flush();
  // The flush does not wait for this, which is never matched.
  hr::EngineRequest later = pair.tx.send({3}, source);
  CHECK(pair.finish(last).error == success);
  CHECK(written.done());
  CHECK(sent.done());
  destroy(pair.tx);
  CHECK(later.done());
  CHECK(later.wait().error == (closes ? hr::Errc::closed : hr::Errc::aborted));
  CHECK(pair.finish(pair.rx.recv(tag, hr::Slice{})).error == success);
  CHECK(matches(memory, 1));
  CHECK(pair.finish(received).error == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("both ends may close at once, also before the further threads have connected") {
  EnginePair pair{{}};
  hr::EngineRequest closed = pair.tx.close();
  CHECK(pair.finish(pair.rx.close()).error == success);
  CHECK(pair.finish(closed).error == success);

  Bytes bytes = pattern(small, 1);
  hr::EngineChannel brief = pair.tx_engine.connect(pair.listener.address());
  const hr::EngineRequest sent = brief.send(tag, bytes);
  CHECK(pair.finish(brief.close()).error == success);
  zero(bytes);
  CHECK(pair.finish(pair.listener.accept().recv(tag, bytes)).error == success);
  CHECK(matches(bytes, 1));
}

TEST_CASE("a flush or a close that waits for a notice does not keep the peer at max_announcements") {
  struct End {
    End(hr::AnyEngine& engine, hr::EngineChannel& own)
        : channel{own}, memory{engine.allocate(three_parts)}, window{own.expose(memory)} {}

    hr::EngineChannel& channel;
    hr::Buffer memory;
    hr::EngineWindow window;
    Bytes inbox = Bytes(three_parts);
    std::vector<hr::EngineRequest> requests;
  };

  const bool closes = GENERATE(false, true);
  EnginePair pair{{.options = {.max_announcements = 1, .wait_at_max_announcements = true}}};
  const Bytes source = pattern(three_parts, 1);
  std::array ends{End{pair.tx_engine, pair.tx}, End{pair.rx_engine, pair.rx}};
  for (End& end : ends) {
    const End& peer = &end == &ends.front() ? ends.back() : ends.front();
    // The main channel's part of the write waits until the peer has received this message.
    end.requests.push_back(end.channel.send(other_tag, source));
    end.requests.push_back(end.channel.write(peer.window.token(), 0, source, {tag}));
    end.requests.push_back(closes ? end.channel.close() : end.channel.flush());
    end.requests.push_back(end.channel.recv(other_tag, end.inbox));
  }
  for (End& end : ends) {
    for (hr::EngineRequest& request : end.requests) {
      const std::error_code error = pair.finish(request).error;
      REQUIRE((!error || (closes && error == hr::Errc::closed)));
    }
  }
  for (const End& end : ends) CHECK((closes || (end.inbox == source && matches(end.memory, 1))));
}

TEST_CASE("a part of a message waits where a further connection is at max_announcements") {
  EnginePair pair{{2, 2, false, {.max_announcements = 1}}};
  const Bytes message = pattern(mib, 1);
  std::array inboxes{Bytes(mib), Bytes(mib)};
  std::vector<hr::EngineRequest> requests;
  {
    // The thread of the further channel stands still until this is destroyed.
    std::promise<void> resumed;
    hr::detail::Internals::of(pair.tx_engine)->thread(1).post_call([until = resumed.get_future()] {
      until.wait();
    });
    std::uint64_t sent = 0;
    for (Bytes& inbox : inboxes) {
      requests.push_back(pair.tx.recv(tag, inbox));
      requests.push_back(pair.rx.send(tag, message));
      ++sent;
      pair.poll_until([&] { return pair.rx.stats().messages_sent == sent || requests.back().done(); });
    }
  }
  for (hr::EngineRequest& request : requests) CHECK(pair.finish(request).error == success);
  for (const Bytes& inbox : inboxes) CHECK(matches(inbox, 1));
}

TEST_CASE("a receive whose message in parts is withdrawn takes the next") {
  Relay relay;
  EnginePair pair{{.relay = &relay}};
  const Bytes first = pattern(three_parts, 1);
  const Bytes second = pattern(three_parts, 2);
  Bytes bytes(three_parts);
  // The sender never sees the grant until it has cancelled.
  relay.hold_after(0);
  hr::EngineRequest received = pair.tx.recv(tag, bytes);
  hr::EngineRequest sent = pair.rx.send(tag, first);
  pair.poll_until([&] { return received.state() == hr::RequestState::moving; });
  CHECK(sent.cancel().error == hr::Errc::cancelled);
  pair.poll_until([&] { return received.state() == hr::RequestState::waiting; });
  relay.release();
  sent = pair.rx.send(tag, second);
  CHECK(pair.finish(received).size == three_parts);
  CHECK(matches(bytes, 2));
}

TEST_CASE("a cancel that outlasts its grace ends every part, and the channel") {
  StalledWrite stalled{10ms};
  EnginePair& pair = stalled.pair;
  CHECK(stalled.request.state() == hr::RequestState::moving);
  hr::EngineRequest flushed = pair.tx.flush();
  CHECK(stalled.request.cancel().error == hr::Errc::cancelled);
  CHECK(contains(pair.tx.stats().reason, "cancelled after its transfer had begun"));
  CHECK(pair.finish(flushed).error == hr::Errc::aborted);
  stalled.relay.release();
  CHECK(pair.finish(pair.rx.recv(tag, hr::Slice{})).error != success);
}

TEST_CASE("an engine serves other callers while a cancel or a revoke has its grace") {
  StalledWrite stalled{patience()};
  EnginePair& pair = stalled.pair;
  const bool revokes = GENERATE(false, true);
  auto ending = std::async(std::launch::async, [&] {
    if (revokes) return stalled.window.revoke();
    EXPECT_OK(stalled.request.cancel());
  });
  CHECK(ending.wait_for(a_moment()) == std::future_status::timeout);
  // This direction is not held.
  const Bytes message = pattern(small, 2);
  Bytes bytes(small);
  const hr::EngineRequest sent = pair.rx.send(other_tag, message);
  CHECK(pair.finish(pair.tx.recv(other_tag, bytes)).error == success);
  stalled.relay.release();
  pair.poll_until([&] { return ending.wait_for(0s) == std::future_status::ready; });
  ending.get();
  const std::error_code error = pair.finish(stalled.request).error;
  // A part that had not begun finds the window revoked.
  CHECK((error ? revokes && error == hr::Errc::stale_window : matches(stalled.memory, 1)));
  CHECK(pair.carries());
}

TEST_CASE("no thread touches a window once it is revoked") {
  const bool shm = GENERATE(false, true);
  const auto grace = GENERATE(as<Millis>{}, 0ms, patience());
  EnginePair pair{{.shm = shm, .options = {.cancel_grace = grace}}};
  Bytes memory(4 * mib);
  const hr::Buffer source = filled(pair.tx_engine, memory.size(), 1);
  hr::EngineWindow window = pair.rx_engine.expose(memory);
  std::atomic<int> written{0};
  on_threads(3, [&](unsigned index) {
    if (index != 0) {
      repeat_until([&] { return written > 0; });
      return window.revoke();
    }
    std::error_code error;
    while (!(error = pair.tx.write(window.token(), 0, source).wait(patience()).error)) ++written;
    EXPECT(error == hr::Errc::stale_window || (grace == 0ms && error != hr::Errc::timed_out));
  });
  zero(memory);
  destroy(pair.rx_engine);
  CHECK(all_zero(memory));
}

TEST_CASE("a cancel may race with the parts of a message") {
  EnginePair pair{{.shm = GENERATE(false, true), .options = {.cancel_grace = patience()}}};
  hr::Buffer source = pair.tx_engine.allocate(three_parts);
  hr::Buffer destination = pair.rx_engine.allocate(three_parts);
  hr::EngineRequest received = pair.rx.recv(tag, destination);
  for (std::uint64_t round = 0; round < 30; ++round) {
    fill(source, round);
    hr::EngineRequest sent = pair.tx.send(tag, source);
    static_cast<void>(sent.wait(round * round * 1us));
    const std::error_code error = sent.cancel().error;
    if (error == hr::Errc::cancelled) continue;
    REQUIRE(error == success);
    REQUIRE(pair.finish(received).error == success);
    REQUIRE(matches(destination, round));
    received = pair.rx.recv(tag, destination);
  }
  CHECK(pair.carries());
}

TEST_CASE("a transfer in parts fails when its peer is killed") {
  const bool shm = GENERATE(false, true);
  Child peer{[&](const Line& parent) {
    hr::AnyEngine engine = make_engine(2, {}, shm);
    hr::Buffer memory = engine.allocate(three_parts);
    const hr::EngineWindow window = engine.expose(memory);
    hr::EngineListener listener = engine.listen("127.0.0.1:0");
    parent.say(listener.address());
    hr::EngineChannel channel = listener.accept();
    const hr::WindowToken::Bytes token = window.token().to_bytes();
    EXPECT_OK(channel.send(tag, token).wait());
    parent.hear();
  }};
  hr::AnyEngine engine = make_engine(2, {}, shm);
  hr::EngineChannel channel = engine.connect(peer.line().hear());
  hr::WindowToken::Bytes token;
  REQUIRE(channel.ready().wait(patience()).error == success);
  REQUIRE(channel.recv(tag, token).wait(patience()).error == success);
  peer.freeze();
  Bytes bytes(three_parts);
  hr::EngineRequest read = channel.read(hr::WindowToken::from_bytes(token), 0, bytes);
  CHECK(read.state() == hr::RequestState::moving);
  peer.kill();
  CHECK(read.wait(patience()).error == hr::Errc::peer_lost);
  CHECK(channel.stats().error == hr::Errc::peer_lost);
}

TEST_CASE("a channel whose further connections reach another engine works on one thread") {
  hr::AnyEngine engine = make_engine(2);
  hr::AnyEngine other = make_engine(2);
  hr::EngineListener listener = engine.listen("127.0.0.1:0");
  hr::EngineListener others_listener = other.listen("127.0.0.1:0");
  Relay relay;
  relay.record();
  hr::AnyEngine dialler = make_engine(2, {.tcp = {.connections = 1}});
  hr::EngineChannel tx = dialler.connect(relay.lead_to(listener.address()));
  const auto poll_until = [&](auto done) {
    repeat_until([&] {
      relay.poll();
      return done();
    });
  };
  // The main channel has a set-up socket and a rail.
  poll_until([&] { return relay.recordings().size() == 2; });
  relay.redirect(others_listener.address());
  hr::EngineRequest ready = tx.ready();
  poll_until([&] { return ready.done() && readable(listener.fd(), 1ms); });
  CHECK(ready.wait().error == success);
  CHECK(contains(why_fewer_threads(tx), "load balancer"));
  CHECK_FALSE(others_listener.try_accept());

  hr::EngineChannel rx = listener.accept();
  const Bytes message = pattern(three_parts, 1);
  Bytes bytes(three_parts);
  const hr::EngineRequest sent = tx.send(tag, message);
  hr::EngineRequest received = rx.recv(tag, bytes);
  poll_until([&] { return received.done(); });
  CHECK(received.wait().error == success);
  CHECK(matches(bytes, 1));
  CHECK(contains(why_fewer_threads(rx), "has not connected"));
}

TEST_CASE("a channel is ready on one thread if the peer never ties its further connections to it") {
  TcpNode node;
  hr::detail::offer_features(node, hr::detail::format_feature(hr::detail::threads_feature, {2, {1, 2}}));
  const hr::Listener listener = node.listen("127.0.0.1:0");
  hr::AnyEngine engine = make_engine(2, {.handshake_timeout = 300ms});
  hr::EngineChannel channel = engine.connect(listener.address());
  hr::EngineRequest ready = channel.ready();
  repeat_until([&] {
    node.poll(1ms);
    return ready.done();
  });
  // On a busy machine, the main channel's own handshake may run out of time.
  if (!ready.wait().error) CHECK(contains(why_fewer_threads(channel), "a further thread could not connect"));
}

TEST_CASE("the threads of a channel share its flow") {
  EnginePair pair{{}};
  CHECK(thrown_by([&] { pair.tx.set_flow({.weight = 0}); }).code == hr::Errc::bad_option);
  pair.tx.set_flow({.max_send_rate = 30 * mib});
  const Stopwatch watch;
  CHECK(pair.carries(12 * mib));
  // With the whole limit for each thread, it would take a third of 400 ms.
  CHECK(watch.elapsed() > 200ms);
}

}  // namespace test
