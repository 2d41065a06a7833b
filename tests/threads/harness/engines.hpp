// The fixture of the engine's tests: two engines, and a channel between them.
#pragma once

#include <algorithm>
#include <future>
#include <headrace/engine.hpp>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/key.hpp"
#include "support/nodes.hpp"
#include "support/relay.hpp"
#include "support/sanitized.hpp"

namespace test {

// Three threads move this in three parts, of which the last is no whole number of pages.
inline constexpr std::size_t three_parts = 1536 * kib + 77;

inline hr::AnyEngine make_engine(unsigned threads, const hr::Options& options = {}, bool shm = false) {
  return hr::AnyEngine{shm ? &make_node<ShmNode> : &make_node<TcpNode>, options, {.threads = threads}};
}

inline hr::Buffer filled(hr::AnyEngine& engine, std::size_t size, std::uint64_t seed) {
  hr::Buffer buffer = engine.allocate(size);
  fill(buffer, seed);
  return buffer;
}

inline std::size_t threads_that_sent(const hr::EngineChannel& channel) {
  const auto sent = [](const hr::ChannelStats& share) { return share.bytes_sent >= 256 * kib; };
  return static_cast<std::size_t>(std::ranges::count_if(channel.stats_by_thread(), sent));
}

inline std::string why_fewer_threads(const hr::EngineChannel& channel) {
  for (const hr::Fallback& fallback : channel.stats().fallbacks) {
    if (fallback.what == "threads") return fallback.reason;
  }
  return "";
}

// Runs `body` with each index on a thread of its own, and passes on what they throw.
template <class Body>
void on_threads(unsigned count, Body body) {
  std::vector<std::future<void>> running;
  running.reserve(count);
  for (unsigned index = 0; index < count; ++index)
    running.push_back(std::async(std::launch::async, body, index));
  for (std::future<void>& thread : running) thread.get();
}

// `tx` dialled and `rx` was accepted. The test's thread polls the relay, if there is one.
struct EnginePair {
  struct Setup {
    unsigned dialling_threads = 3;
    unsigned listening_threads = 3;
    bool shm = false;
    hr::Options options{};  // NOLINT(readability-redundant-member-init)
    Relay* relay = nullptr;
  };

  explicit EnginePair(const Setup& setup)
      : relay{setup.relay},
        tx_engine{make_engine(setup.dialling_threads, setup.options, setup.shm)},
        rx_engine{make_engine(setup.listening_threads, setup.options, setup.shm)},
        listener{rx_engine.listen("127.0.0.1:0")},
        tx{tx_engine.connect(relay != nullptr ? relay->lead_to(listener.address()) : listener.address())} {
    EXPECT_OK(finish(tx.ready()));
    poll_until([&] { return readable(listener.fd(), 1ms); });
    rx = listener.accept();
  }

  template <class Done>
  void poll_until(Done done) const {
    repeat_until([&] {
      if (relay != nullptr) relay->poll();
      return done();
    });
  }

  hr::Result finish(hr::EngineRequest& request) const {
    if (relay != nullptr) poll_until([&] { return request.done(); });
    hr::Result result = request.wait(patience());
#ifdef HEADRACE_SANITIZED
    // Each end maps a ring of Shm at its own address, so ThreadSanitizer does not see that the ring orders
    // this thread and those that serve a window. An answer from each thread shows it an order.
    static_cast<void>(tx.stats());
    static_cast<void>(rx.stats());
#endif
    return result;
  }

  hr::Result finish(hr::EngineRequest&& request) const { return finish(request); }

  // Whether a fresh message gets from `tx` to `rx` intact.
  bool carries(std::size_t size = three_parts) {
    const hr::Buffer source = filled(tx_engine, size, 99);
    hr::Buffer destination = rx_engine.allocate(size);
    hr::EngineRequest sent = tx.send({99}, source);
    return !finish(rx.recv(hr::Tag{99}, destination)).error && !finish(sent).error &&
           matches(destination, 99);
  }

  Relay* relay;
  hr::AnyEngine tx_engine;
  hr::AnyEngine rx_engine;
  hr::EngineListener listener;
  hr::EngineChannel tx;
  hr::EngineChannel rx;
};

}  // namespace test
