// The hot inner parts, each alone on one core.
#include <benchmark/benchmark.h>

#include <cstdint>
#include <deque>
#include <vector>

#include "headrace/channel/protocol/matcher.hpp"
#include "headrace/headrace.hpp"
#include "headrace/transport/shm.hpp"
#include "headrace/transport/shm/ring.hpp"

namespace {

namespace hr = headrace;
using namespace hr::detail;

void ring_write_and_read(benchmark::State& state) {
  std::vector<std::byte> ring(shm::ring_size);
  std::vector<std::byte> consumed(8);
  shm::RingWriter writer{ring.data(), consumed.data()};
  shm::RingReader reader{ring.data(), consumed.data()};
  std::vector<std::byte> message(static_cast<std::size_t>(state.range(0)));
  for ([[maybe_unused]] auto pass : state) {
    if (writer.fits(message.size())) writer.write(shm::RecordKind::frame, FrameHeader{}, message);
    for (auto record = reader.peek(); record.kind != shm::RecordKind::none; record = reader.peek()) {
      if (record.kind == shm::RecordKind::frame)
        copy_bytes(message.data(), record.body.data(), record.body.size());
      reader.pop(record);
    }
    if (reader.should_publish()) reader.publish();
    benchmark::ClobberMemory();
  }
}
BENCHMARK(ring_write_and_read)->Arg(8)->Arg(64)->Arg(4096);

/// One match and one new receive, with this many distinct tags waiting.
void match_among_tags(benchmark::State& state) {
  const auto tags = static_cast<std::uint64_t>(state.range(0));
  Matcher matcher;
  std::deque<Op> receives(tags);
  for (std::uint64_t tag = 0; tag < tags; ++tag) {
    receives[tag].filter = hr::Tag{tag};
    matcher.add(receives[tag]);
  }
  std::uint64_t tag = 0;
  for ([[maybe_unused]] auto pass : state) {
    Op& receive = *matcher.receive_for(tag);
    matcher.remove(receive);
    matcher.add(receive);
    if (++tag == tags) tag = 0;
  }
}
BENCHMARK(match_among_tags)->Arg(1)->Arg(100)->Arg(10000);

/// One lease and one return, with this many leases held.
void pool_lease_and_return(benchmark::State& state) {
  hr::Node<hr::Shm> node;
  hr::Pool pool{node.allocate(256 * mib)};
  std::vector<hr::Buffer> held(static_cast<std::size_t>(state.range(0)));
  std::size_t turn = 0;
  for ([[maybe_unused]] auto pass : state) {
    held[turn % held.size()] = pool.acquire(1 + turn * 7919 % (16 * kib));
    ++turn;
  }
}
BENCHMARK(pool_lease_and_return)->Arg(1)->Arg(1000);

/// A whole message through the public API, with no second core and so no cache miss between the ends.
void shm_message(benchmark::State& state) {
  hr::Node<hr::Shm> node;
  hr::Listener listener = node.listen("127.0.0.1:0");
  hr::Channel out = node.connect(listener.address());
  hr::Channel in = listener.accept();
  const hr::Buffer source = node.allocate(static_cast<std::size_t>(state.range(0)));
  hr::Buffer target = node.allocate(source.size());
  for ([[maybe_unused]] auto pass : state) {
    hr::Request receive = in.recv(hr::Tag{1}, target);
    if (out.send(hr::Tag{1}, source).wait().error || receive.wait().error)
      state.SkipWithError("a message failed");
  }
}
BENCHMARK(shm_message)->Arg(8)->Arg(64)->Arg(1 << 20);

}  // namespace

BENCHMARK_MAIN();
