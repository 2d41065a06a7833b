// One-sided lists, their notices, and windows that are lists or are open to a whole node.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <random>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

std::vector<int> shuffled_blocks(std::size_t count, std::uint64_t seed) {
  std::vector<int> blocks(count);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937_64{seed});
  return blocks;
}

// Two buffers of blocks, and a list that pairs all but one of them in a shuffled order at each end.
struct BlockTables {
  BlockTables(Link& link, std::size_t count, std::size_t block_size)
      : size{block_size},
        local{filled(link.tx_node, (count + 1) * size, 1)},
        remote{filled(link.rx_node, (count + 1) * size, 2)},
        local_blocks{shuffled_blocks(count + 1, 1)},
        remote_blocks{shuffled_blocks(count + 1, 2)},
        window{link.expose(remote)} {
    local_blocks.pop_back();
    remote_blocks.pop_back();
    list = hr::PieceList::blocks(local, local_blocks, remote_blocks, size);
  }

  // What the destination must hold after the list is written, or read. Call it before.
  [[nodiscard]] Bytes expected(bool writing) const {
    const Bytes from = copy_of(writing ? local : remote);
    Bytes to = copy_of(writing ? remote : local);
    for (std::size_t index = 0; index < local_blocks.size(); ++index) {
      const auto source = static_cast<std::size_t>((writing ? local_blocks : remote_blocks).at(index));
      const auto target = static_cast<std::size_t>((writing ? remote_blocks : local_blocks).at(index));
      std::copy_n(&from.at(source * size), size, &to.at(target * size));
    }
    return to;
  }

  std::size_t size;
  hr::Buffer local;
  hr::Buffer remote;
  std::vector<int> local_blocks;
  std::vector<int> remote_blocks;
  hr::Window window;
  hr::PieceList list;
};

TEST_CASE("a list moves each piece to its place, as often as it is used", "[brief]") {
  using Shape = std::pair<std::size_t, std::size_t>;
  const auto [count, size] = GENERATE(Shape{0, 8}, Shape{1, 100}, Shape{3, 7}, Shape{2100, 33},
                                      Shape{70, 5 * kib + 1}, Shape{3, large + 1});
  CAPTURE(count, size);
  Link link{backend()};
  BlockTables tables{link, count, size};
  CHECK(tables.list.pieces() == count);
  CHECK(tables.list.bytes() == count * size);

  const Bytes written = tables.expected(true);
  const hr::Result write = link.finish(link.tx.write(tables.window.token(), tables.list));
  CHECK(write.error == success);
  CHECK(write.size == count * size);
  CHECK((copy_of(tables.remote) == written));

  fill(tables.remote, 3);
  const Bytes fetched = tables.expected(false);
  const hr::Result read = link.finish(link.tx.read(tables.window.token(), tables.list));
  CHECK(read.error == success);
  CHECK(read.size == count * size);
  CHECK((copy_of(tables.local) == fetched));
}

TEST_CASE("pieces may have any size, and lie in any memory") {
  Link link{backend()};
  hr::Buffer remote = allocate(link.rx_node, 2 * large);
  const hr::Window window = link.expose(remote);
  const hr::Buffer buffer = filled(link.tx_node, large, 1);
  Bytes raw(small);
  fill(raw, 2);
  const hr::PieceList list{{buffer, large}, {buffer.slice(0, 0), 2 * large}, {raw, 1}};
  CHECK(link.finish(link.tx.write(window.token(), list)).size == large + small);
  CHECK(all_zero(remote.slice(0, 1)));
  CHECK(matches(remote.slice(1, small), 2));
  CHECK(all_zero(remote.slice(1 + small, large - 1 - small)));
  CHECK(matches(remote.slice(large), 1));
}

TEST_CASE("a notice arrives only when every byte of its write has", "[brief]") {
  const std::size_t size = GENERATE(as<std::size_t>{}, 5U, 16 * kib);
  const std::size_t notice_size = GENERATE(as<std::size_t>{}, 0U, large);
  Link link{backend()};
  BlockTables tables{link, 100, size};
  const Bytes written = tables.expected(true);
  Bytes sent(notice_size);
  fill(sent, 4);
  Bytes received(notice_size);
  hr::Request notice = link.rx.recv(tag, received);
  hr::Request write = link.tx.write(tables.window.token(), tables.list, hr::Notice{tag, sent});
  fill(sent, 5);
  // Neither may pass the notice.
  hr::Request flush = link.tx.flush();
  hr::Request close = link.tx.close();

  CHECK(link.finish(notice).error == success);
  CHECK((copy_of(tables.remote) == written));
  CHECK(matches(received, 4));
  const hr::Result result = link.finish(write);
  CHECK(result.error == success);
  CHECK(result.size == 100 * size);
  CHECK(link.finish(flush).error == success);
  CHECK(link.finish(close).error == success);
}

TEST_CASE("a write of one range may carry a notice, and one that is refused sends none") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::Buffer remote = allocate(link.rx_node, size + 1);
  const hr::Buffer local = filled(link.tx_node, size, 1);
  const hr::Window window = link.expose(remote);
  const hr::Window closed = link.expose(remote, hr::Access::read);
  CHECK(link.finish(link.tx.write(closed.token(), 0, local, {other_tag})).error == hr::Errc::access_denied);
  CHECK(link.finish(link.tx.write(window.token(), 2, local, {other_tag})).error == hr::Errc::out_of_range);
  CHECK(link.finish(link.tx.write(window.token(), 1, local, {tag})).size == size);
  CHECK(link.finish(link.rx.recv(hr::any_tag, hr::Slice{})).tag == tag);
  CHECK(matches(remote.slice(1), 1));
}

TEST_CASE("a write whose notice waits for its receive can be cancelled without harm") {
  Link link{backend()};
  BlockTables tables{link, 10, small};
  const Bytes written = tables.expected(true);
  const Bytes long_notice(large);
  hr::Request write = link.tx.write(tables.window.token(), tables.list, {tag, long_notice});
  CHECK(link.finish(link.rx.recv(tag, hr::Slice{})).error == hr::Errc::short_buffer);
  CHECK(write.cancel().error == hr::Errc::cancelled);
  CHECK((copy_of(tables.remote) == written));
  CHECK(link.carries());
}

TEST_CASE("a bad list fails with the index of the piece, before any byte moves") {
  const bool writing = GENERATE(true, false);
  Link link{backend()};
  hr::Buffer remote = allocate(link.rx_node, 4 * small);
  hr::Buffer local = filled(link.tx_node, 4 * small, 1);
  hr::Window window = link.expose(remote);
  hr::WindowToken token = window.token();
  std::vector<std::int64_t> local_blocks{3, 0, 2, 1};
  std::vector<std::int64_t> remote_blocks{1, 3, 0, 2};
  hr::Errc code = hr::Errc::out_of_range;
  std::size_t piece = 2;
  SECTION("outside either memory") {
    const std::int64_t block = GENERATE(as<std::int64_t>{}, 4, -1, std::numeric_limits<std::int64_t>::max());
    const bool is_local = GENERATE(true, false);
    (is_local ? local_blocks : remote_blocks).at(piece) = block;
    remote_blocks.back() = 5;
  }
  SECTION("within a token that overstates its window") {
    remote_blocks.at(piece) = 4;
    hr::WindowToken::Bytes bytes = token.to_bytes();
    bytes.back() = std::byte{1};
    token = hr::WindowToken::from_bytes(bytes);
  }
  SECTION("in a revoked window") {
    window.revoke();
    code = hr::Errc::stale_window;
    piece = 0;
  }
  const hr::PieceList list = hr::PieceList::blocks(local, local_blocks, remote_blocks, small);
  const hr::Result result = link.finish(writing ? link.tx.write(token, list) : link.tx.read(token, list));
  CHECK(result.error == code);
  CHECK(result.piece() == piece);
  CHECK(all_zero(remote));
  CHECK(matches(local, 1));
  CHECK(link.carries());
  CHECK(link.finish(link.tx.close()).error == success);
}

TEST_CASE("a list refuses offsets that wrap, reads into read-only memory, and tables that do not pair") {
  Link link{backend()};
  hr::Buffer remote = allocate(link.rx_node, 2 * small);
  const hr::Window window = link.expose(remote);
  hr::Buffer local = filled(link.tx_node, small, 1);
  const hr::Result wrapped = link.finish(link.tx.write(window.token(), {{local, 0}, {local, 0 - small}}));
  CHECK(wrapped.error == hr::Errc::out_of_range);
  CHECK(wrapped.piece() == 1);
  const hr::Result read =
      link.finish(link.tx.read(window.token(), {{local, small}, {std::as_const(local), 0}}));
  CHECK(read.error == hr::Errc::wrong_memory);
  CHECK(read.piece() == 1);
  CHECK(all_zero(remote));
  CHECK(matches(local, 1));
  CHECK(thrown_by([&] { return hr::PieceList::blocks(local, {0, 1}, {0}, 1); }).code == hr::Errc::bad_size);
  CHECK(thrown_by([&] { return hr::PieceList::blocks(local, {0}, {0}, 0); }).code == hr::Errc::bad_size);
}

TEST_CASE("a list that is cancelled while its ranges go leaves the next one whole") {
  Link link{backend()};
  BlockTables tables{link, 20, small};
  Bytes bytes(2);
  const std::vector<int> zeros(200'000);
  // Only a list that is served has ranges that go ahead.
  const hr::Window served = link.rx.expose(tables.remote);
  hr::Request first = link.tx.write(served.token(), hr::PieceList::blocks(bytes, zeros, zeros, 1));
  link.tx_node.poll();
  CHECK(first.cancel().error == hr::Errc::cancelled);
  const Bytes written = tables.expected(true);
  CHECK(link.finish(link.tx.write(served.token(), tables.list)).error == success);
  CHECK((copy_of(tables.remote) == written));
}

TEST_CASE("a window may be a list of slices, which it addresses end to end") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  hr::Buffer first = allocate(link.rx_node, size);
  hr::Buffer second = allocate(link.rx_node, size);
  const hr::Window window = link.expose({second.slice(3), first.slice(0, 0), first, second.slice(0, 3)});
  CHECK(window.token().size() == 2 * size);
  const hr::Buffer source = filled(link.tx_node, 2 * size, 1);
  CHECK(link.finish(link.tx.write(window.token(), 0, source)).error == success);
  CHECK((copy_of(first) == copy_of(source.slice(size - 3, size))));

  // The local memory of blocks may be such a list too.
  hr::Buffer copy = allocate(link.tx_node, 2 * size);
  const hr::PieceList list =
      hr::PieceList::blocks({copy.slice(size), copy.slice(0, size)}, {0, 1}, {1, 0}, size);
  CHECK(link.finish(link.tx.read(window.token(), list)).error == success);
  CHECK(matches(copy, 1));
}

TEST_CASE("a node's window is open to all its channels until it is revoked") {
  Link link{backend()};
  hr::Buffer memory = filled(link.rx_node, large, 1);
  hr::Window window = link.rx_node.expose(memory);
  const hr::WindowToken token = window.token();
  hr::Channel later = link.tx_node.connect(link.listener.address());
  hr::Channel accepted = link.accept();
  for (hr::Channel* const channel : {&link.tx, &later}) {
    hr::Buffer copy = allocate(link.tx_node, large);
    CHECK(link.finish(channel->read(token, 0, copy)).error == success);
    CHECK(matches(copy, 1));
  }
  destroy(accepted);
  const hr::Buffer source = filled(link.tx_node, large, 2);
  CHECK(link.finish(link.tx.write(token, 0, source)).error == success);
  window.revoke();
  CHECK(link.finish(link.tx.write(token, 1, source.slice(1))).error == hr::Errc::stale_window);
  CHECK(matches(memory, 2));
}

TEST_CASE("revoking a node's window aborts only the channels that go on using it") {
  Backend chosen = backend();
  chosen.options.cancel_grace = 0ms;
  Link link{chosen};
  hr::Buffer memory = allocate(link.rx_node, large);
  hr::Window window = link.rx_node.expose(memory);
  const hr::Buffer source = filled(link.tx_node, large, 1);
  std::vector<hr::Channel> writers;
  std::vector<hr::Channel> accepted;
  for (int count = 0; count < 2; ++count) {
    writers.push_back(link.tx_node.connect(link.listener.address()));
    accepted.push_back(link.accept());
    REQUIRE(link.finish(writers.back().ready()).error == success);
  }
  std::vector<hr::Request> writes;
  for (hr::Channel& writer : writers) {
    // At this rate the write is still running when the window goes. The message shows that it has begun.
    writer.set_flow({.max_send_rate = 2000});
    writes.push_back(writer.write(window.token(), 0, source));
    CHECK(link.finish(writer.send(tag, hr::ConstSlice{})).error == success);
  }
  for (hr::Channel& channel : accepted) CHECK(link.finish(channel.recv(tag, hr::Slice{})).error == success);
  window.revoke();
  fill(memory, 2);
  for (hr::Request& write : writes) CHECK(link.finish(write).error != success);
  CHECK(matches(memory, 2));
  CHECK(link.carries());
}

Backend waiting_at(std::uint32_t max_announcements) {
  Backend chosen = backend();
  chosen.options.max_announcements = max_announcements;
  chosen.options.wait_at_max_announcements = true;
  return chosen;
}

TEST_CASE("work past max_announcements waits its turn, by option") {
  constexpr std::size_t count = 20;
  Link link{waiting_at(2)};
  hr::Buffer remote = allocate(link.rx_node, count * small);
  const hr::Window window = link.expose(remote);
  const hr::Buffer source = filled(link.tx_node, count * small, 1);
  std::vector<hr::Request> requests;
  for (std::size_t index = 0; index < count; ++index) {
    const hr::ConstSlice piece = source.slice(index * small, small);
    requests.push_back(link.tx.write(window.token(), index * small, piece, {hr::Tag{index}}));
    requests.push_back(link.rx.recv(hr::Tag{index}, hr::Slice{}));
  }
  requests.push_back(link.tx.close());
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(remote, 1));
}

TEST_CASE("a small send that waits at max_announcements goes as soon as there is credit") {
  Backend chosen = waiting_at(1);
  chosen.options.max_unread_bytes = 8 * kib;
  Link link{chosen};
  const Bytes long_message(large);
  Bytes message(kib);
  std::vector<hr::Request> sends;
  sends.push_back(link.tx.send(other_tag, long_message));
  for (int count = 0; count < 20; ++count) sends.push_back(link.tx.send(tag, message));
  link.settle();
  Bytes received(kib);
  for (int count = 0; count < 20; ++count) REQUIRE(link.finish(link.rx.recv(tag, received)).error == success);
}

TEST_CASE("once a send has failed for a peer's close that waits at max_announcements, so does a small one") {
  Link link{waiting_at(1)};
  const Bytes message(large);
  const std::array sends{link.tx.send(tag, message), link.tx.send(tag, message)};
  const hr::Request close = link.tx.close();
  CHECK(link.finish(link.rx.send(tag, message)).error == hr::Errc::closed);
  CHECK(link.finish(link.rx.send(tag, hr::ConstSlice{})).error == hr::Errc::closed);
}

TEST_CASE("two ends that close while each waits at max_announcements both finish") {
  Link link{waiting_at(1)};
  const Bytes message(large);
  std::vector<hr::Request> sends;
  for (hr::Channel* const end : {&link.tx, &link.tx, &link.rx, &link.rx})
    sends.push_back(end->send(tag, message));
  hr::Request first = link.tx.close();
  hr::Request second = link.rx.close();
  for (hr::Request& send : sends) CHECK(link.finish(send).error == hr::Errc::closed);
  CHECK(link.finish(first).error == hr::Errc::closed);
  CHECK(link.finish(second).error == hr::Errc::closed);
}

}  // namespace
}  // namespace test
