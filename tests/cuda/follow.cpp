// Requests that follow a stream, on a node and on an engine.
#include <thread>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"
#include "threads/harness/engines.hpp"

namespace test {
namespace {

// A source that holds the pattern for 1 only once a stream's work has ended.
struct LateSource {
  template <class NodeOrEngine>
  LateSource(NodeOrEngine& owner, std::size_t size)
      : wanted{owner.allocate(size, gpu)},
        source{owner.allocate(size, gpu)},
        ballast{owner.allocate(64 * mib, gpu)} {
    fill(wanted, 1);
    if (on_stand_in()) stream.stall();
    // This keeps a real stream busy for some milliseconds.
    for (int round = 0; round < 200 && !on_stand_in(); ++round)
      stream.copy(ballast.device_data(), ballast.slice(32 * mib).device_data(), 32 * mib);
    stream.copy(source.device_data(), wanted.device_data(), size);
  }
  LateSource(const LateSource&) = delete;
  LateSource& operator=(const LateSource&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): the constructor has shown that the driver is there
  ~LateSource() {
    const InContext context{0};
    DRIVER(cuStreamSynchronize)(stream.get());
  }

  void resume() const {
    if (on_stand_in()) stream.resume();
  }

  hr::Buffer wanted;
  hr::Buffer source;
  hr::Buffer ballast;
  Stream stream;
};

enum class LateCall : std::uint8_t { send, write, list };

TEST_CASE("a send, a write and a list carry what the followed stream has written") {
  const Backend chosen = each_backend();
  const LateCall call = GENERATE(LateCall::send, LateCall::write, LateCall::list);
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  CAPTURE(call, size);
  check_with_driver([&] {
    Link link{chosen};
    Bytes got(size);
    const hr::Window window = link.rx.expose(std::span{got});
    hr::Request receive = link.rx.recv(tag, std::span{got});
    LateSource late{link.tx_node, size};
    const hr::PieceList halves{{late.source.slice(size / 2), size / 2}, {late.source.slice(0, size / 2), 0}};
    link.tx.follow(late.stream.get());
    hr::Request request = call == LateCall::send    ? link.tx.send(tag, late.source)
                          : call == LateCall::write ? link.tx.write(window.token(), 0, late.source)
                                                    : link.tx.write(window.token(), halves);
    if (on_stand_in()) {
      link.settle();
      EXPECT(!request.test() && link.tx.stats().bytes_sent == 0 && counters().stalls_waited_out == 0);
    }
    late.resume();
    EXPECT_OK(link.finish(request));
    if (call == LateCall::send) EXPECT_OK(link.finish(receive));
    EXPECT(matches(got, 1));
  });
}

TEST_CASE("later messages, a flush and a close keep their places behind a stream", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    Link link{chosen};
    const LateSource late{link.tx_node, small};
    const hr::Buffer earlier = filled(link.tx_node, small, 2, gpu);
    const Bytes later = pattern(small, 3);
    std::array<Bytes, 3> got{Bytes(small), Bytes(small), Bytes(small)};
    std::array receives{link.rx.recv(tag, std::span{got[0]}), link.rx.recv(tag, std::span{got[1]}),
                        link.rx.recv(tag, std::span{got[2]})};
    hr::Request first = link.tx.send(tag, earlier);
    link.tx.follow(late.stream.get());
    std::array held{link.tx.send(tag, late.source), link.tx.send(tag, std::span{later}), link.tx.flush(),
                    link.tx.close()};
    EXPECT_OK(link.finish(first));
    link.settle();
    EXPECT(std::ranges::none_of(held, &hr::Request::done) && link.rx.stats().messages_received == 1);

    late.resume();
    EXPECT_CODE(link.finish_all(held), success);
    EXPECT_CODE(link.finish_all(receives), success);
    EXPECT(matches(got[0], 2) && matches(got[1], 1) && matches(got[2], 3));
  });
}

TEST_CASE("a host message waits for a followed stream, and a sleeping node notices its end", "[stand-in]") {
  check_with_driver([] {
    Link link{tcp_backend()};
    const LateSource late{link.tx_node, small};
    const Bytes source = pattern(small, 1);
    link.tx.follow(late.stream.get());
    hr::Request send = link.tx.send(tag, std::span{source});
    EXPECT_CODE(send.wait(a_moment()).error, hr::Errc::timed_out);
    const std::jthread kernel_ends{[&] {
      std::this_thread::sleep_for(a_moment());
      late.resume();
    }};
    EXPECT_OK(send.wait(patience()));
    EXPECT(link.tx.send(tag, std::span{source}).done());
  });
}

TEST_CASE("a request behind a stream ends without waiting for it, however it is given up", "[stand-in]") {
  enum class Ending : std::uint8_t { cancel, channel, node, peer_closes, stream_fails };
  const Ending ending =
      GENERATE(Ending::cancel, Ending::channel, Ending::node, Ending::peer_closes, Ending::stream_fails);
  CAPTURE(ending);
  check_with_driver([&] {
    Link link{tcp_backend()};
    const LateSource late{link.tx_node, small};
    const Bytes source(small);
    link.tx.follow(late.stream.get());
    hr::Request send = link.tx.send(tag, std::span{source});
    link.settle();
    hr::Errc expected = hr::Errc::aborted;
    switch (ending) {
      case Ending::cancel:
        send.cancel();
        expected = hr::Errc::cancelled;
        break;
      case Ending::channel: destroy(link.tx); break;
      case Ending::node: destroy(link.tx_node); break;
      case Ending::peer_closes:
        EXPECT_OK(link.finish(link.rx.close()));
        expected = hr::Errc::closed;
        break;
      case Ending::stream_fails:
        control().sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
        expected = hr::Errc::gpu_failure;
        break;
    }
    EXPECT_CODE(send.wait(patience()).error, expected);
    EXPECT(counters().stalls_waited_out == 0 && link.rx.stats().messages_received == 0);
    if (ending == Ending::stream_fails) EXPECT_WORDS(link.tx.stats().reason, "ILLEGAL_ADDRESS");
    if (ending != Ending::cancel) return;
    late.resume();
    EXPECT(link.carries());
  });
}

TEST_CASE("every thread of an engine follows the stream") {
  const bool writing = GENERATE(false, true);
  CAPTURE(writing);
  check_with_driver([&] {
    EnginePair link{{}};
    Bytes got(4 * large);
    const hr::EngineWindow window = link.rx.expose(std::span{got});
    hr::EngineRequest receive = link.rx.recv(tag, std::span{got});
    const LateSource late{link.tx_engine, got.size()};
    link.tx.follow(late.stream.get());
    hr::EngineRequest request =
        writing ? link.tx.write(window.token(), 0, late.source) : link.tx.send(tag, late.source);
    hr::EngineRequest flush = link.tx.flush();
    if (on_stand_in()) {
      EXPECT_CODE(flush.wait(a_moment()).error, hr::Errc::timed_out);
      EXPECT(link.tx.stats().bytes_sent == 0);
    }
    late.resume();
    EXPECT_OK(request.wait(patience()));
    EXPECT_OK(flush.wait(patience()));
    if (!writing) EXPECT_OK(receive.wait(patience()));
    EXPECT(threads_that_sent(link.tx) == 3);
    EXPECT(link.rx.stats().bytes_received == got.size() && matches(got, 1));
  });
}

TEST_CASE("an engine's request behind a stream ends without waiting for it", "[stand-in]") {
  enum class Ending : std::uint8_t { cancel, channel, engine, peer };
  const Ending ending = GENERATE(Ending::cancel, Ending::channel, Ending::engine, Ending::peer);
  CAPTURE(ending);
  check_with_driver([&] {
    EnginePair link{{}};
    const LateSource late{link.tx_engine, small};
    link.tx.follow(late.stream.get());
    hr::EngineRequest send = link.tx.send(tag, late.source);
    EXPECT_CODE(send.wait(a_moment()).error, hr::Errc::timed_out);
    switch (ending) {
      case Ending::cancel: EXPECT_CODE(send.cancel().error, hr::Errc::cancelled); break;
      case Ending::channel: destroy(link.tx); break;
      case Ending::engine: destroy(link.tx_engine); break;
      case Ending::peer:
        destroy(link.rx);
        EXPECT_CODE(send.wait(patience()).error, hr::Errc::closed);
        break;
    }
    EXPECT(send.done() && send.wait().error && counters().stalls_waited_out == 0);
  });
}

}  // namespace
}  // namespace test
