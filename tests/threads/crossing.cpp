// All that may cross threads. These tests are meant for ThreadSanitizer.
#include <atomic>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/nodes.hpp"

namespace test {
namespace {

Backend either_backend() {
  const std::string name = GENERATE("tcp", "tcp on epoll", "shm");
  UNSCOPED_INFO(name);
  Backend chosen = name == "shm" ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  if (name == "tcp on epoll") chosen.options.tcp.io = hr::TcpIo::epoll;
  return chosen;
}

// Its future passes on what the thread throws, and joins it.
template <class Body>
auto on_thread(Body body) {
  return std::async(std::launch::async, std::move(body));
}

// Threads that check the buffers they are given, scribble on them, and drop them.
class Consumers {
 public:
  Consumers() {
    for (std::jthread& thread : threads_) {
      thread = std::jthread{[this](const std::stop_token& stop) {
        while (!stop.stop_requested()) consume();
      }};
    }
  }

  void give(hr::Buffer buffer, std::uint64_t seed) {
    const std::scoped_lock lock{mutex_};
    queue_.emplace_back(std::move(buffer), seed);
    ++given_;
  }

  // Waits until all are dropped, and gives how many held the wrong bytes.
  std::size_t damaged() {
    repeat_until([&] { return dropped_ == given_; });
    return damaged_;
  }

 private:
  void consume() {
    std::unique_lock lock{mutex_};
    if (queue_.empty()) {
      lock.unlock();
      return std::this_thread::yield();
    }
    auto [buffer, seed] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (!matches(buffer.bytes(), seed)) ++damaged_;
    std::ranges::fill(buffer.bytes(), std::byte{0});
    destroy(buffer);
    ++dropped_;
  }

  std::mutex mutex_;
  std::deque<std::pair<hr::Buffer, std::uint64_t>> queue_;
  std::size_t given_ = 0;
  std::atomic<std::size_t> dropped_ = 0;
  std::atomic<std::size_t> damaged_ = 0;
  std::array<std::jthread, 3> threads_;  // last, so that they stop first
};

TEST_CASE("leases return from other threads while more are taken") {
  hr::Pool pool{make_node<TcpNode>({}).allocate(256 * kib)};
  Consumers consumers;
  for (std::uint64_t seed = 0; seed < 10'000; ++seed) {
    std::optional<hr::Buffer> lease;
    repeat_until([&] {
      lease = pool.try_acquire(1 + seed * 37 % 2000);
      if (!lease) std::this_thread::yield();
      return lease.has_value();
    });
    fill(lease->bytes(), seed);
    consumers.give(std::move(*lease), seed);
  }
  CHECK(consumers.damaged() == 0);
  CHECK(pool.try_acquire(pool.capacity()).has_value());
}

TEST_CASE("a pool and its last leases may go at the same time") {
  hr::AnyNode node = make_node<TcpNode>({});
  Consumers consumers;
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    hr::Pool pool{node.allocate(4 * small, seed % 2 == 0 ? hr::Memory::host : hr::Memory::pinned)};
    for (int count = 0; count < 4; ++count) {
      hr::Buffer lease = pool.acquire(small);
      fill(lease.bytes(), seed);
      consumers.give(std::move(lease), seed);
    }
  }
  CHECK(consumers.damaged() == 0);
}

TEST_CASE("buffers that carried messages die on other threads while the node runs") {
  Link link{either_backend()};
  hr::Pool pool{link.rx_node.allocate(32 * large)};
  Consumers consumers;
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    hr::Buffer source = filled(link.tx_node, seed % 2 == 0 ? small : 128 * kib, seed);
    hr::Request send = link.tx.send(tag, source);
    hr::Result got = link.finish(link.rx.recv(tag, pool));
    EXPECT_OK(got);
    EXPECT_OK(link.finish(send));
    consumers.give(std::move(source), seed);
    consumers.give(std::move(got.buffer), seed);
  }
  destroy(link.tx_node);
  CHECK(consumers.damaged() == 0);
}

TEST_CASE("a buffer may die on another thread while a request uses it") {
  Link link{either_backend()};
  Bytes destination(128 * kib);
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    hr::Buffer source = filled(link.tx_node, destination.size(), seed);
    hr::Request send = link.tx.send(tag, source);
    const std::jthread dropper{[&] { destroy(source); }};
    EXPECT_OK(link.finish(link.rx.recv(tag, std::span{destination})));
    EXPECT_OK(link.finish(send));
    REQUIRE(matches(destination, seed));
  }
}

TEST_CASE("no wake is lost, whether the node spins, sleeps or is between the two") {
  const bool own_loop = GENERATE(false, true);
  Backend chosen = either_backend();
  chosen.options.max_spin = 50us;
  Link link{chosen};
  Bytes idle(small);
  hr::Request never = link.rx.recv(tag, std::span{idle});
  constexpr int rounds = 300;
  std::atomic<int> woken = 0;
  auto waker = on_thread([&] {
    for (int round = 0; round < rounds; ++round) {
      std::this_thread::sleep_for(1us * (round % 100));
      link.rx_node.wake();
      repeat_until([&] {
        std::this_thread::yield();
        return woken > round;
      });
    }
  });
  for (; woken < rounds; ++woken) {
    if (own_loop) {
      while (link.rx_node.arm()) {
        EXPECT(readable(link.rx_node.fd(), patience()));
        link.rx_node.poll();
      }
    } else {
      EXPECT_CODE(never.wait(patience()).error, hr::Errc::interrupted);
    }
  }
  CHECK_NOTHROW(waker.get());
}

TEST_CASE("a node on each of several threads") {
  Hub hub{either_backend()};
  const std::string address = hub.listener.address();
  constexpr int rounds = 10;
  std::array<std::future<void>, 3> clients;
  for (std::future<void>& client : clients) {
    client = on_thread([&] {
      hr::AnyNode node = hub.backend.node();
      hr::Channel channel = node.connect(address);
      for (int round = 0; round < rounds; ++round) ask_echo(node, channel);
      EXPECT_OK(channel.close().wait(patience()));
    });
  }
  Bytes idle(small);
  for (std::size_t count = 0; count < clients.size(); ++count) {
    hr::Channel channel = accept_from(hub.listener);
    for (int round = 0; round < rounds; ++round) give_echo(hub.node, channel);
    CHECK(channel.recv(tag, std::span{idle}).wait(patience()).error == hr::Errc::closed);
    CHECK(channel.close().wait(patience()).error == success);
  }
  for (std::future<void>& client : clients) CHECK_NOTHROW(client.get());
}

TEST_CASE("a node may pass from thread to thread, with requests pending") {
  const Backend chosen = either_backend();
  std::optional<Link> link;
  on_thread([&] { link.emplace(chosen); }).get();
  const Bytes source = pattern(8 * large, 1);
  for (int round = 0; round < 4; ++round) {
    Bytes destination(source.size());
    std::array<hr::Request, 2> requests;
    // Each thread has exited before the next one starts.
    on_thread([&] {
      requests = {link->tx.send(tag, std::span{source}), link->rx.recv(tag, std::span{destination})};
      for (int count = 0; count < 2 * round; ++count) link->poll();
    }).get();
    CHECK(link->finish_all(requests) == success);
    CHECK(matches(destination, 1));
  }
  on_thread([&] { link.reset(); }).get();
}

}  // namespace
}  // namespace test
