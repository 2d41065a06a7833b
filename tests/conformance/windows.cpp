// One-sided reads and writes, and contract 12: a peer reaches only what was exposed to it.
#include <limits>

#include "support/catch.hpp"
#include "support/hub.hpp"

namespace test {
namespace {

TEST_CASE("write and read reach exactly the range they name", "[brief]") {
  const std::size_t size = GENERATE(as<std::size_t>{}, 0U, 1U, small, 20 * kib, 3 * large + 1);
  const bool raw = GENERATE(false, true);
  CAPTURE(size, raw);
  Link link{backend()};
  hr::Buffer memory = allocate(link.rx_node, size + 200);
  const hr::Slice exposed = memory.slice(50, size + 100);
  hr::Window window = link.expose(raw ? Foreign{link.rx_node, exposed}.slice() : exposed);
  const hr::WindowToken token = hr::WindowToken::from_bytes(window.token().to_bytes());
  CHECK(token.size() == size + 100);

  hr::Buffer local = filled(link.tx_node, size + 1, 1);
  const hr::Result written = link.finish(link.tx.write(token, 33, local.slice(0, size)));
  CHECK(written.error == success);
  CHECK(written.size == size);
  CHECK(all_zero(memory.slice(0, 83)));
  CHECK(matches(memory.slice(83, size), 1));
  CHECK(all_zero(memory.slice(83 + size)));

  fill(memory.slice(83, size), 2);
  const hr::Result read = link.finish(link.tx.read(token, 33, local.slice(0, size)));
  CHECK(read.error == success);
  CHECK(read.size == size);
  CHECK(matches(local.slice(0, size), 2));
}

TEST_CASE("write and read take lists") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::Buffer memory = allocate(link.rx_node, size);
  hr::Window window = link.expose(memory);
  const hr::Buffer source = filled(link.tx_node, size, 1);
  CHECK(link.finish(link.tx.write(window.token(), 0, {source.slice(0, 7), source.slice(7)})).error ==
        success);
  CHECK(matches(memory, 1));
  Bytes copy(size);
  const std::vector pieces{std::span{copy}.first(size / 3), std::span{copy}.subspan(size / 3)};
  CHECK(link.finish(link.tx.read(window.token(), 0, pieces)).error == success);
  CHECK(matches(copy, 1));
}

TEST_CASE("a range past the end is refused whole, and the channel lives on") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::Buffer memory = allocate(link.rx_node, 3 * size);
  hr::Window window = link.expose(memory.slice(size, size));
  hr::Buffer local = filled(link.tx_node, size, 1);
  // The last two wrap around to a range that would fit.
  for (const std::uint64_t offset :
       {std::size_t{1}, size, 0 - size, std::numeric_limits<std::size_t>::max()}) {
    CAPTURE(size, offset);
    CHECK(link.finish(link.tx.write(window.token(), offset, local)).error == hr::Errc::out_of_range);
    CHECK(link.finish(link.tx.read(window.token(), offset, local)).error == hr::Errc::out_of_range);
  }
  CHECK(all_zero(memory));
  CHECK(matches(local, 1));
  CHECK(link.carries());
}

TEST_CASE("a damaged token reaches nothing outside its window") {
  Link link{backend()};
  hr::Buffer memory = allocate(link.rx_node, 3 * small);
  hr::Window window = link.expose(memory.slice(small, small));
  hr::Buffer local = filled(link.tx_node, small + 1, 1);
  for (std::size_t index = 0; index < hr::WindowToken::Bytes{}.size(); ++index) {
    hr::WindowToken::Bytes bytes = window.token().to_bytes();
    bytes.at(index) ^= std::byte{0x10};
    const hr::WindowToken token = hr::WindowToken::from_bytes(bytes);
    EXPECT(link.finish(link.tx.write(token, 0, local)).error);
    EXPECT(link.finish(link.tx.read(token, 0, local)).error);
  }
  CHECK(all_zero(memory));
  CHECK(link.carries());
}

TEST_CASE("a token of the wrong length is refused") {
  const Bytes bytes(hr::WindowToken::Bytes{}.size() + 1);
  CHECK(thrown_by([&] { return hr::WindowToken::from_bytes(bytes); }).code != success);
  CHECK(thrown_by([&] { return hr::WindowToken::from_bytes(std::span{bytes}.subspan(2)); }).code != success);
}

TEST_CASE("a window allows only the access it was given") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::Buffer memory = filled(link.rx_node, size, 1);
  hr::Buffer local = filled(link.tx_node, size, 2);
  SECTION("read") {
    const bool by_constness = GENERATE(false, true);
    hr::Window window = by_constness ? link.expose(hr::ConstSlice{Foreign{link.rx_node, memory}.slice()})
                                     : link.expose(memory, hr::Access::read);
    CHECK(link.finish(link.tx.write(window.token(), 0, local)).error == hr::Errc::access_denied);
    CHECK(link.finish(link.tx.read(window.token(), 0, local)).error == success);
    CHECK(matches(local, 1));
  }
  SECTION("write") {
    hr::Window window = link.expose(memory, hr::Access::write);
    CHECK(link.finish(link.tx.read(window.token(), 0, local)).error == hr::Errc::access_denied);
    CHECK(link.finish(link.tx.write(window.token(), 0, local)).error == success);
    CHECK(matches(memory, 2));
  }
}

TEST_CASE("a token is stale once revoked, and on any other channel") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::Buffer memory = allocate(link.rx_node, size);
  hr::Buffer local = filled(link.tx_node, size, 1);
  hr::Window window = link.expose(memory);
  const hr::WindowToken token = window.token();
  SECTION("revoked") { window.revoke(); }
  SECTION("destroyed") { destroy(window); }
  SECTION("another channel") {
    link.tx = link.tx_node.connect(link.listener.address());
    link.rx = link.accept();
  }
  // A newer window on the same memory, perhaps in the same slot, does not revive the token.
  const hr::Window newer = link.expose(memory);
  CHECK(link.finish(link.tx.write(token, 0, local)).error == hr::Errc::stale_window);
  CHECK(link.finish(link.tx.read(token, 0, local)).error == hr::Errc::stale_window);
  CHECK(all_zero(memory));
  CHECK(matches(local, 1));
  CHECK(link.carries());
}

TEST_CASE("a window keeps its buffer alive") {
  Link link{backend()};
  hr::Window window = link.expose(filled(link.rx_node, large, 1).slice(0));
  Bytes copy(large);
  CHECK(link.finish(link.tx.read(window.token(), 0, std::span{copy})).error == success);
  CHECK(matches(copy, 1));
}

TEST_CASE("after revoke a begun transfer neither writes nor reveals the memory", "[brief]") {
  const bool writing = GENERATE(true, false);
  Backend chosen = backend();
  chosen.options.cancel_grace = scaled(50ms);
  Link link{chosen};
  hr::Buffer memory = allocate(link.rx_node, bulk);
  Bytes local(bulk);
  fill(writing ? hr::Slice{local} : memory.slice(0), 1);
  hr::Window window = link.expose(memory);
  hr::Request request = writing ? link.tx.write(window.token(), 0, std::span{local})
                                : link.tx.read(window.token(), 0, std::span{local});
  link.poll_until([&] { return touched(writing ? memory.slice(0) : hr::Slice{local}); });

  const Stopwatch watch;
  window.revoke();
  CHECK(watch.elapsed() < scaled(3s));
  const bool complete = matches(memory, 1);
  fill(memory, 2);
  const std::error_code error = link.finish(request).error;
  link.settle();
  CHECK(matches(memory, 2));
  CHECK((error || (complete && matches(local, 1))));
}

TEST_CASE("a write to a frozen peer does not end before its bytes are there") {
  constexpr std::size_t size = 4 * kib;
  Hub hub{backend()};
  Peer peer = hub.spawn([](Remote& remote) {
    hr::Buffer memory = allocate(remote.node, size);
    hr::Window window = remote.channel.expose(memory);
    remote.share(window);
    remote.node.poll();
    remote.parent.say("exposed");
    // Looks without polling first, since only a NIC could have placed the bytes meanwhile.
    remote.parent.hear();
    remote.parent.say(matches(memory, 1) ? "there" : "not there");
    remote.serve();
    EXPECT(matches(memory, 1));
  });
  peer.process.line().hear(hub.node);
  const hr::WindowToken token = peer.token();
  peer.process.freeze();

  const hr::Buffer source = filled(hub.node, size, 1);
  hr::Request write = peer.channel.write(token, 0, source);
  const std::error_code while_frozen = write.wait(scaled(100ms)).error;
  peer.process.thaw();
  peer.process.line().say();
  const bool there = peer.process.line().hear() == "there";
  CHECK((there || while_frozen == hr::Errc::timed_out));

  CHECK(write.wait(patience()).error == success);
  CHECK(peer.channel.write(token, 1, source).wait(patience()).error == hr::Errc::out_of_range);
  peer.process.line().say();
  peer.process.join(hub.node);
}

}  // namespace
}  // namespace test
