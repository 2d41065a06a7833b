// Contract 11: stats account for every byte, every copy and every slow path.
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

constexpr std::size_t load = 16 * large;

// A read-ahead buffer may catch the start of a payload, so copies are counted to the nearest whole.
std::size_t times_load(std::uint64_t bytes) { return (bytes + load / 2) / load; }

std::uint64_t sent_on(const hr::ChannelStats& stats, std::string_view transport) {
  std::uint64_t bytes = 0;
  for (const auto& rail : stats.rails) bytes += rail.transport == transport ? rail.bytes_sent : 0;
  return bytes;
}

// A NIC needs no staging, where its GPU allows that.
void check_gpu_routes(const hr::ChannelStats& stats, std::uint64_t on_device, std::uint64_t offloaded) {
  std::uint64_t total = 0;
  std::uint64_t staged = 0;
  for (const auto& route : stats.gpu_routes) {
    total += route.bytes_sent + route.bytes_received;
    staged += route.route == hr::GpuRoute::staged ? route.bytes_sent + route.bytes_received : 0;
    CHECK_FALSE(route.reason.empty());
  }
  CHECK(total == on_device);
  if (on_device != 0 && !fallback_about(stats, "gpu direct")) CHECK(staged == on_device - offloaded);
}

TEST_CASE("stats name the rails") {
  const Backend chosen = backend();
  Link link{chosen};
  for (const hr::ChannelStats& stats : {link.tx.stats(), link.rx.stats()}) {
    std::vector<std::string> transports;
    for (const auto& rail : stats.rails) {
      transports.push_back(rail.transport);
      CHECK_FALSE(rail.address.empty());
    }
    REQUIRE(transports == chosen.rails);
    CHECK(contains(stats.rails.front().detail, chosen.detail));
    CHECK(stats.error == success);
    CHECK_FALSE(stats.peer.empty());
    for (const auto& fallback : stats.fallbacks) CHECK_FALSE(fallback.reason.empty());
  }
}

TEST_CASE("stats count messages and payload, and the rails add up") {
  Link link{backend()};
  for (const std::size_t size : {std::size_t{0}, small, large}) REQUIRE(link.carries(size));
  hr::Buffer memory = allocate(link.rx_node, large);
  hr::Window window = link.expose(memory);
  hr::Buffer local = allocate(link.tx_node, large);
  EXPECT_OK(link.finish(link.tx.write(window.token(), 0, local.slice(0, 100))));
  EXPECT_OK(link.finish(link.tx.write(window.token(), 0, local)));
  EXPECT_OK(link.finish(link.tx.read(window.token(), 0, local.slice(0, 10))));
  EXPECT_OK(link.finish(link.tx.read(window.token(), 0, local)));
  EXPECT_OK(link.finish(link.tx.close()));  // the figures outlast the connection
  link.settle();

  const hr::ChannelStats tx = link.tx.stats();
  const hr::ChannelStats rx = link.rx.stats();
  CHECK(tx.messages_sent == 3);
  CHECK(tx.messages_received == 0);
  CHECK(rx.messages_sent == 0);
  CHECK(rx.messages_received == 3);
  CHECK(tx.bytes_sent == small + 2 * large + 100);
  CHECK(rx.bytes_received == small + 2 * large + 100);
  CHECK(tx.bytes_received == large + 10);
  CHECK(rx.bytes_sent == large + 10);
  for (const hr::ChannelStats& stats : {tx, rx}) {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    for (const auto& rail : stats.rails) {
      sent += rail.bytes_sent;
      received += rail.bytes_received;
    }
    CHECK(sent == stats.bytes_sent);
    CHECK(received == stats.bytes_received);
  }
}

TEST_CASE("a large payload between buffers keeps to the copy budget") {
  const Backend chosen = backend();
  Link link{chosen};
  const hr::Buffer source = filled(link.tx_node, load, 1);
  hr::Buffer destination = allocate(link.rx_node, load);
  hr::Pool pool{allocate(link.rx_node, load)};
  hr::Window window = link.expose(destination);
  hr::Window source_window = link.tx.expose(source);
  std::vector<hr::Request> requests;
  SECTION("a receive") {
    requests.push_back(link.tx.send(tag, source));
    requests.push_back(link.rx.recv(tag, destination));
  }
  SECTION("a receive into a pool") {
    requests.push_back(link.tx.send(tag, source));
    requests.push_back(link.rx.recv(tag, pool));
  }
  SECTION("a write") { requests.push_back(link.tx.write(window.token(), 0, source)); }
  SECTION("a read") { requests.push_back(link.rx.read(source_window.token(), 0, destination)); }
  REQUIRE(link.finish_all(requests) == success);
  link.settle();

  const hr::ChannelStats tx = link.tx.stats();
  const hr::ChannelStats rx = link.rx.stats();
  CHECK(tx.bytes_staged < load / 16);
  CHECK(rx.bytes_staged < load / 16);
  const std::uint64_t offloaded = sent_on(tx, chosen.offloading);
  CHECK(times_load(tx.bytes_copied + offloaded * chosen.copies.at_sender) == chosen.copies.at_sender);
  // Beside a virtual DPDK driver, Tcp makes one copy fewer.
  const std::uint64_t spared =
      offloaded * chosen.copies.at_receiver + (chosen.rails.front() == "dpdk" ? sent_on(tx, "tcp") : 0);
  CHECK(times_load(rx.bytes_copied + spared) == chosen.copies.at_receiver);
  for (const hr::ChannelStats& stats : {tx, rx})
    check_gpu_routes(stats, chosen.on_device() ? load : 0, offloaded);
  if (chosen.copies.at_sender == 0) {
    CHECK(tx.bytes_copied == 0);
    CHECK(rx.bytes_copied == chosen.copies.at_receiver * load);
  }
}

TEST_CASE("staging a raw span is counted, and given a reason") {
  const Backend chosen = backend();
  Link link{chosen};
  const std::size_t fallbacks_before = link.tx.stats().fallbacks.size();
  REQUIRE(link.carries(load));
  const hr::ChannelStats stats = link.tx.stats();
  const std::uint64_t on_other_transports =
      chosen.stages_raw_spans ? load - sent_on(stats, chosen.rails.front()) : 0;
  CHECK(times_load(stats.bytes_staged + on_other_transports) == (chosen.stages_raw_spans ? 1U : 0U));
  CHECK(stats.bytes_copied >= stats.bytes_staged);
  if (chosen.stages_raw_spans) CHECK(stats.fallbacks.size() > fallbacks_before);
}

TEST_CASE("a list that waits for room on a rail counts as gathered once") {
  if (backend().on_device()) return;
  const auto staged_by = [](bool as_list) {
    Backend chosen = backend();
    constexpr std::size_t count = 8192;
    chosen.options.max_unread_bytes = 4 * count * small;
    Link link{chosen};
    const Bytes bytes = pattern(2 * small, 1);
    const std::array<hr::ConstSlice, 2> halves{std::span{bytes}.last(small), std::span{bytes}.first(small)};
    std::vector<hr::Request> sends(count);
    for (hr::Request& send : sends)
      send = as_list ? link.tx.send(tag, halves) : link.tx.send(tag, std::span{bytes});
    EXPECT(link.finish_all(sends) == success);
    EXPECT_OK(link.finish(link.tx.flush()));
    return link.tx.stats().bytes_staged;
  };
  CHECK(staged_by(true) - staged_by(false) == 8192 * 2 * small);
}

TEST_CASE("a small message that waits for its receive counts as staged") {
  Link link{backend()};
  Bytes bytes = pattern(small, 1);
  EXPECT_OK(link.finish(link.tx.send(tag, std::span{bytes})));
  link.settle();
  EXPECT_OK(link.finish(link.rx.recv(tag, std::span{bytes})));
  CHECK(link.rx.stats().bytes_staged >= small);
  CHECK(link.rx.stats().bytes_copied >= link.rx.stats().bytes_staged);
}

}  // namespace
}  // namespace test
