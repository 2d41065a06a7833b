// A lease that a stream still uses is not given out again.
#include <atomic>
#include <thread>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

const void* address_in(const hr::Buffer& buffer) {
  return buffer.device_data() != nullptr ? buffer.device_data() : buffer.bytes().data();
}

hr::Memory each_stream_memory() {
  const bool on_device = GENERATE(false, true);
  UNSCOPED_INFO((on_device ? "device memory" : "pinned memory"));
  return on_device ? gpu : hr::Memory::pinned;
}

TEST_CASE("batches pass through a two-slot pool and a consumer's stream intact") {
  const Backend chosen = each_backend();
  const hr::Memory memory = each_stream_memory();
  check_with_driver([&] {
    constexpr std::size_t count = 12;
    constexpr std::size_t size = 256 * kib;
    Link link{chosen};
    const Stream stream;
    hr::Buffer kept = link.rx_node.allocate(count * size, gpu);
    hr::Pool pool{link.rx_node.allocate(2 * size, memory)};
    for (std::size_t seed = 0; seed < count; ++seed) {
      hr::Request send = link.tx.send(tag, filled(link.tx_node, size, seed));
      hr::Result got = link.finish(link.rx.recv(tag, pool));
      EXPECT_OK(got);
      stream.copy(kept.slice(seed * size).device_data(), address_in(got.buffer), size);
      got.buffer.release_after(stream.get());
      EXPECT(got.buffer.size() == 0);
      EXPECT_OK(link.finish(send));
    }
    stream.finish();
    for (std::size_t seed = 0; seed < count; ++seed) EXPECT(matches(kept.slice(seed * size, size), seed));
  });
}

TEST_CASE("a receive waits for a slot behind a slow kernel, and blocks nothing else", "[stand-in]") {
  const Backend chosen = each_backend();
  const hr::Memory memory = each_stream_memory();
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  CAPTURE(size);
  check_with_driver([&] {
    Link link{chosen};
    const Stream stream;
    hr::Buffer kept = link.rx_node.allocate(size, gpu);
    hr::Pool pool{link.rx_node.allocate(size, memory)};
    hr::Buffer batch = pool.acquire(size);
    fill(batch, 1);
    stream.stall();
    stream.copy(kept.device_data(), address_in(batch), size);
    batch.release_after(stream.get());

    hr::Request send = link.tx.send(tag, filled(link.tx_node, size, 2));
    hr::Request receive = link.rx.recv(tag, pool);
    link.settle();
    EXPECT(!receive.test() && !pool.try_acquire(size));
    EXPECT(link.carries(large));
    EXPECT(counters().stalls_waited_out == 0);

    stream.resume();
    const hr::Result got = link.finish(receive);
    EXPECT_OK(got);
    EXPECT(matches(got.buffer, 2) && matches(kept, 1));
  });
}

TEST_CASE("a receive that waits for a stream keeps its place, and outlasts the peer's close", "[stand-in]") {
  const Backend chosen = each_backend();
  const bool cancelled = GENERATE(false, true);
  CAPTURE(cancelled);
  check_with_driver([&] {
    Link link{chosen};
    const Stream stream;
    hr::Pool pool{link.rx_node.allocate(small, gpu)};
    stream.stall();
    pool.acquire(small).release_after(stream.get());
    Bytes later(small);
    hr::Request first = link.rx.recv(tag, pool);
    hr::Request second = link.rx.recv(hr::any_tag, std::span{later});
    for (std::uint64_t seed = 1; seed <= 2; ++seed) {
      EXPECT_OK(link.finish(link.tx.send(tag, filled(link.tx_node, small, seed))));
    }
    EXPECT_OK(link.finish(link.tx.close()));
    link.settle();
    EXPECT(!first.test() && !second.test());

    if (cancelled) {
      EXPECT_CODE(first.cancel().error, hr::Errc::cancelled);
    } else {
      stream.resume();
      const hr::Result got = link.finish(first);
      EXPECT(got.buffer.size() == small && matches(got.buffer, 1));
    }
    EXPECT_OK(link.finish(second));
    EXPECT(matches(later, cancelled ? 1 : 2));
  });
}

TEST_CASE("acquire waits for the stream's present work, and not for later work", "[stand-in]") {
  const hr::Memory memory = each_stream_memory();
  check_with_driver([&] {
    hr::AnyNode node = tcp_backend().node();
    const Stream stream;
    hr::Pool pool{node.allocate(large, memory)};
    stream.stall();
    pool.acquire(large).release_after(stream.get());
    stream.stall();
    EXPECT(!pool.try_acquire(large));
    std::atomic<bool> resumed{false};
    const std::jthread kernel_ends{[&] {
      std::this_thread::sleep_for(a_moment());
      resumed = true;
      stream.resume();
    }};
    const hr::Buffer again = pool.acquire(large);
    EXPECT(resumed);
    EXPECT_CODE(thrown_by([&] { return pool.acquire(1); }).code, hr::Errc::pool_exhausted);
  });
}

TEST_CASE("memory that a stream still reads outlives its buffer and its pool", "[stand-in]") {
  const hr::Memory memory = each_stream_memory();
  const bool pooled = GENERATE(false, true);
  CAPTURE(pooled);
  check_with_driver([&] {
    hr::AnyNode node = tcp_backend().node();
    const Stream stream;
    hr::Buffer kept = node.allocate(large, gpu);
    hr::Buffer batch = filled(node, large, 1, memory);
    if (pooled) batch = hr::Pool{std::move(batch)}.acquire(large);
    stream.stall();
    stream.copy(kept.device_data(), address_in(batch), large);
    batch.release_after(stream.get());
    stream.finish();
    EXPECT(matches(kept, 1));

    EXPECT(counters().allocations == 1 && counters().registered_bytes == 0);
  });
}

}  // namespace
}  // namespace test
