// Completion queues, and a request's state.
#include <memory>
#include <vector>

#include "conformance/harness/allocations.hpp"
#include "support/catch.hpp"
#include "support/hub.hpp"

namespace test {
namespace {

using hr::RequestState;

// Polls both ends until the queue gives a completion.
template <class Value>
hr::Completion<Value> next_completion(Link& link, hr::CompletionQueue<Value>& queue) {
  std::optional<hr::Completion<Value>> completion;
  link.poll_until([&] {
    completion = queue.try_pop();
    return completion.has_value();
  });
  return std::move(*completion);
}

TEST_CASE("done and state follow a request, and do not poll") {
  CHECK(hr::Request{}.state() == RequestState::empty);
  CHECK(hr::Request{}.done());

  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Buffer destination = allocate(link.rx_node, large);
  hr::Request send = link.tx.send(tag, source);
  link.settle();
  CHECK(send.state() == RequestState::waiting);
  hr::Request receive = link.rx.recv(tag, destination);
  CHECK(receive.state() == RequestState::moving);
  for (int look = 0; look < 100; ++look) {
    link.tx_node.poll();
    EXPECT(!receive.done() && receive.state() == RequestState::moving);
  }
  link.poll_until([&] { return send.done() && receive.done(); });
  CHECK(receive.state() == RequestState::ended);
  EXPECT_OK(receive.wait());
  CHECK(receive.state() == RequestState::ended);
}

TEST_CASE("a queue gives requests in the order in which they end, with their values") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::CompletionQueue<std::unique_ptr<std::uint64_t>> queue{link.rx_node};
  hr::Pool pool{allocate(link.rx_node, size)};
  hr::Buffer rows = allocate(link.rx_node, 3 * size);
  for (std::uint64_t row = 0; row < 3; ++row)
    queue.add(link.rx.recv(hr::Tag{row}, rows.slice(row * size, size)), std::make_unique<std::uint64_t>(row));
  queue.add(link.rx.recv(hr::Tag{3}, pool), std::make_unique<std::uint64_t>(3));
  CHECK_FALSE(queue.try_pop().has_value());
  CHECK_FALSE(queue.pop(5ms).has_value());

  const std::array<std::uint64_t, 4> order{2, 3, 0, 1};
  for (const std::uint64_t row : order) {
    const hr::Buffer source = filled(link.tx_node, size, row);
    EXPECT_OK(link.finish(link.tx.send(hr::Tag{row}, source)));
    EXPECT_OK(link.finish(link.tx.flush()));
    link.settle();
  }
  CHECK(queue.size() == 4);
  for (const std::uint64_t row : order) {
    const auto [value, result] = next_completion(link, queue);
    REQUIRE(*value == row);
    EXPECT_OK(result);
    CHECK(result.tag == hr::Tag{row});
    CHECK(result.size == size);
    CHECK(matches(row == 3 ? result.buffer.slice(0) : hr::ConstSlice{rows.slice(row * size, size)}, row));
  }
  CHECK(queue.size() == 0);
  CHECK_FALSE(queue.pop().has_value());  // none is left, so it does not block
}

TEST_CASE("a queue gives what had ended when it was added, and puts that on its way") {
  Link link{backend()};
  link.settle();
  hr::CompletionQueue queue{link.tx_node};
  const Bytes source = pattern(64, 1);
  const hr::Ticket empty = queue.add(hr::Request{}, 1);
  queue.add(link.tx.send(tag, std::span{source}), 2);
  CHECK(queue.state(empty) == RequestState::ended);
  CHECK_FALSE(queue.arm());
  CHECK(queue.pop().value().result.error == hr::Errc::invalid_handle);
  CHECK(queue.pop(patience()).value().result.size == source.size());

  Bytes destination(64);
  EXPECT_OK(link.rx.recv(tag, std::span{destination}).wait(patience()));
  CHECK(destination == source);
}

TEST_CASE("a queue refuses another node's request, and leaves it running") {
  Link link{backend()};
  hr::CompletionQueue queue{link.tx_node};
  Bytes bytes(small);
  std::array requests{link.rx.recv(tag, std::span{bytes})};
  const Thrown thrown = thrown_by([&] { return queue.add(std::move(requests[0]), 1); });
  CHECK(thrown.code == hr::Errc::invalid_handle);
  CHECK(contains(thrown.text, "different nodes"));
  CHECK(requests[0].state() == RequestState::waiting);
  CHECK(queue.size() == 0);

  hr::AnyNode none;
  CHECK(thrown_by([&] { return hr::CompletionQueue{none}; }).code == hr::Errc::invalid_handle);
  destroy(queue);
  CHECK(thrown_by([&] { return queue.add({}, 1); }).code == hr::Errc::invalid_handle);
  CHECK_FALSE(queue.pop().has_value());
}

TEST_CASE("a ticket cancels its own request, and no other") {
  Link link{backend()};
  hr::CompletionQueue queue{link.rx_node};
  hr::Pool pool{allocate(link.rx_node, large)};
  const hr::Ticket popped = queue.add(link.rx.recv(tag, pool), 1);
  CHECK(queue.state(popped) == RequestState::waiting);
  queue.cancel(popped);
  queue.cancel(popped);
  CHECK(queue.state(popped) == RequestState::ended);
  CHECK(queue.pop().value().result.error == hr::Errc::cancelled);

  const hr::Ticket current = queue.add(link.rx.recv(tag, pool), 2);
  const hr::Ticket foreign = hr::CompletionQueue{link.rx_node}.add({}, 3);
  for (const hr::Ticket stale : {popped, foreign, hr::Ticket{}}) {
    queue.cancel(stale);
    CHECK(queue.state(stale) == RequestState::empty);
  }
  CHECK(queue.state(current) == RequestState::waiting);

  // A cancel that comes too late leaves the result whole.
  const hr::Buffer source = filled(link.tx_node, small, 1);
  const hr::Request send = link.tx.send(tag, source);
  link.poll_until([&] { return queue.state(current) == RequestState::ended; });
  queue.cancel(current);
  CHECK(matches(queue.pop().value().result.buffer, 1));
}

TEST_CASE("a queue cancels all its requests before it destroys any value") {
  Link link{backend()};
  hr::Pool pool{allocate(link.rx_node, large)};
  const hr::Buffer source = filled(link.tx_node, small, 1);
  bool message_was_left = false;
  {
    // If a receive were still waiting, it would take this message.
    const auto exchange = [&](void*) {
      hr::Request send = link.tx.send(tag, source);
      message_was_left = matches(link.finish(link.rx.recv(tag, pool)).buffer, 1);
    };
    hr::CompletionQueue<std::shared_ptr<void>> queue{link.rx_node};
    queue.add(link.rx.recv(tag, pool), nullptr);
    queue.add(link.rx.recv(tag, pool), std::shared_ptr<void>{nullptr, exchange});
    queue.add(link.rx.recv(tag, pool), nullptr);
  }
  CHECK(message_was_left);
}

TEST_CASE("a queue outlives its channel and its node") {
  Link link{backend()};
  hr::CompletionQueue first_home{link.rx_node};
  Bytes bytes(small);
  for (std::uint64_t value = 0; value < 3; ++value)
    first_home.add(link.rx.recv(tag, std::span{bytes}), value);
  hr::CompletionQueue queue{std::move(first_home)};
  SECTION("the channel") { destroy(link.rx); }
  SECTION("the node") {
    destroy(link.rx_node);
    CHECK(queue.fd() == -1);
  }
  CHECK_FALSE(queue.arm());
  for (int left = 3; left > 0; --left) CHECK(queue.pop().value().result.error == hr::Errc::aborted);
  CHECK_FALSE(queue.pop().has_value());
}

TEST_CASE("in a forked child a queue gives each request once, as forked") {
  Link link{backend()};
  hr::CompletionQueue queue{link.rx_node};
  Bytes bytes(small);
  const hr::Ticket running = queue.add(link.rx.recv(tag, std::span{bytes}), 1);
  queue.cancel(queue.add(link.rx.recv(tag, std::span{bytes}), 2));
  Child{[&](const Line&) {
    queue.cancel(running);
    for (const std::uint64_t value : {2U, 1U}) {
      const hr::Completion completion = queue.pop().value();
      EXPECT(completion.value == value);
      EXPECT_CODE(completion.result.error, hr::Errc::forked);
    }
    EXPECT(!queue.pop() && !queue.arm());
    destroy(queue);
  }}.join();
  CHECK(queue.state(running) == RequestState::waiting);
}

TEST_CASE("wake ends a pop, and only that one") {
  Link link{backend()};
  hr::CompletionQueue queue{link.rx_node};
  Bytes bytes(small);
  queue.add(link.rx.recv(tag, std::span{bytes}), 1);
  link.rx_node.wake();
  CHECK_FALSE(queue.pop().has_value());
  destroy(link.tx);
  CHECK(queue.pop(patience()).value().result.error == hr::Errc::closed);
}

TEST_CASE("an event loop on a queue loses no wake-up, and leaves nothing unsent") {
  constexpr std::size_t rounds = 100;
  const auto size_for = [](std::size_t round) { return round % 25 == 0 ? large : round; };
  // It sleeps whenever it may, so that a fault leaves it asleep until it fails.
  const auto run_until_empty = [](hr::CompletionQueue<>& queue) {
    while (queue.size() != 0) {
      if (queue.arm()) EXPECT(readable(queue.fd(), patience()));
      if (const auto completion = queue.try_pop()) EXPECT_OK(completion->result);
    }
  };
  Hub hub{backend()};
  Peer peer = hub.spawn([&](Remote& remote) {
    hr::CompletionQueue queue{remote.node};
    Bytes bytes(large);
    for (std::size_t round = 0; round < rounds; ++round) {
      queue.add(remote.channel.recv(tag, std::span{bytes}), round);
      run_until_empty(queue);
      queue.add(remote.channel.send(tag, std::span{bytes}.first(size_for(round))), round);
      run_until_empty(queue);
    }
    queue.add(remote.channel.flush(), rounds);
    run_until_empty(queue);
  });
  hr::CompletionQueue queue{hub.node};
  hr::Buffer source = allocate(hub.node, large);
  hr::Buffer echo = allocate(hub.node, large);
  for (std::size_t round = 0; round < rounds; ++round) {
    fill(source.slice(0, size_for(round)), round);
    // This send is in no queue, so only `arm` can put it on its way.
    hr::Request send = peer.channel.send(tag, source.slice(0, size_for(round)));
    queue.add(peer.channel.recv(tag, echo), round);
    run_until_empty(queue);
    EXPECT_OK(send.wait(patience()));
    EXPECT(matches(echo.slice(0, size_for(round)), round));
  }
  CHECK_NOTHROW(peer.process.join(hub.node));
}

TEST_CASE("a queue that has held as many requests before allocates nothing") {
  Link link{backend()};
  link.settle();
  hr::CompletionQueue queue{link.rx_node};
  Bytes bytes(small);
  std::vector<hr::Ticket> tickets(1000);
  const auto run = [&] {
    const std::size_t before = allocations();
    for (hr::Ticket& ticket : tickets) ticket = queue.add(link.rx.recv(tag, std::span{bytes}), 0);
    for (const hr::Ticket& ticket : tickets) queue.cancel(ticket);
    while (hr::detail::Internals::of(queue)->take()) {
    }
    return allocations() - before;
  };
  CHECK(run() > 0);
  CHECK(run() == 0);
}

}  // namespace
}  // namespace test
