// Receiving into a pool, when the size is not known.
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

TEST_CASE("a message lands in a lease of its exact size", "[brief]") {
  const std::size_t size = GENERATE(as<std::size_t>{}, 0U, 1U, small + 1, large + 1);
  const bool pinned = GENERATE(false, true);
  CAPTURE(size, pinned);
  const hr::Memory memory = pinned ? hr::Memory::pinned : backend().memory;
  Link link{backend()};
  hr::Pool pool{link.rx_node.allocate(2 * large, memory)};
  const Bytes source = pattern(size, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  {
    const hr::Result got = link.finish(link.rx.recv(hr::any_tag, pool));
    REQUIRE(got.error == success);
    CHECK(got.size == size);
    CHECK(got.buffer.size() == size);
    CHECK(matches(got.buffer, 1));
    CHECK((size == 0 || got.buffer.memory() == memory));
    CHECK(pool.available() == pool.capacity() - (size + 63) / 64 * 64);
  }
  CHECK(pool.available() == pool.capacity());
}

TEST_CASE("the lease goes to the first call that collects the result") {
  Link link{backend()};
  hr::Pool pool{allocate(link.rx_node, large)};
  const Bytes source = pattern(small, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  hr::Request receive = link.rx.recv(tag, pool);
  const hr::Result first = link.finish(receive);
  const hr::Result second = receive.wait();
  CHECK(first.buffer.size() == small);
  CHECK(second.buffer.size() == 0);
  CHECK(second.size == small);
}

TEST_CASE("a lease that nobody collects goes back") {
  Link link{backend()};
  hr::Pool pool{allocate(link.rx_node, large)};
  const Bytes source = pattern(small, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  hr::Request receive = link.rx.recv(tag, pool);
  link.poll_until([&] { return receive.test(); });
  CHECK(pool.available() < pool.capacity());
  destroy(receive);
  CHECK(pool.available() == pool.capacity());
}

TEST_CASE("held leases give pool_exhausted, and the message stays queued") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::Pool pool{allocate(link.rx_node, 2 * size)};
  hr::Buffer held = pool.acquire(size + 1);
  const Bytes source = pattern(size, 1);
  hr::Request send = link.tx.send(tag, std::span{source});

  const hr::Result refused = link.finish(link.rx.recv(tag, pool));
  CHECK(refused.error == hr::Errc::pool_exhausted);
  CHECK(refused.size == size);
  destroy(held);
  const hr::Result got = link.finish(link.rx.recv(tag, pool));
  REQUIRE(got.buffer.size() == size);
  CHECK(matches(got.buffer, 1));
}

TEST_CASE("a message larger than the whole pool gives short_buffer") {
  Link link{backend()};
  hr::Pool pool{allocate(link.rx_node, large / 2)};
  const Bytes source = pattern(large, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  const hr::Result refused = link.finish(link.rx.recv(tag, pool));
  CHECK(refused.error == hr::Errc::short_buffer);
  CHECK(refused.size == large);
  Bytes destination(large);
  CHECK(link.finish(link.rx.recv(tag, std::span{destination})).error == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("a receive keeps its pool alive, and a lease can be sent on") {
  Link link{backend()};
  hr::Pool pool{allocate(link.rx_node, 2 * large)};
  hr::Request receive = link.rx.recv(tag, pool);
  destroy(pool);
  const Bytes source = pattern(large, 1);
  hr::Request send = link.tx.send(tag, std::span{source});

  hr::Request back = link.rx.send(tag, link.finish(receive).buffer);
  Bytes destination(large);
  CHECK(link.finish(link.tx.recv(tag, std::span{destination})).error == success);
  CHECK(matches(destination, 1));
}

}  // namespace
}  // namespace test
