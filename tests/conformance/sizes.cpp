// Contract 7: sizes from nothing upwards, lists of slices, and receives that are too short.
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

// Cuts `bytes` into pieces of `step` bytes.
std::vector<std::span<std::byte>> cut(std::span<std::byte> bytes, std::size_t step) {
  std::vector<std::span<std::byte>> pieces;
  for (std::size_t offset = 0; offset < bytes.size(); offset += step) {
    pieces.push_back(bytes.subspan(offset, std::min(step, bytes.size() - offset)));
  }
  return pieces;
}

TEST_CASE("a burst of mixed sizes keeps its order and its bytes, though few receives are posted at a time") {
  constexpr std::size_t count = 300;
  constexpr std::size_t place = 70 * kib;
  const auto size_of = [](std::size_t index) {
    return index % 50 == 49 ? place - (index * 100) : index * 7 % 150;
  };
  Link link{backend()};
  link.finish(link.tx.ready());
  hr::Buffer source = allocate(link.tx_node, (count * 150) + (count / 50 * place));
  hr::Buffer destination = allocate(link.rx_node, 3 * place);
  std::vector<hr::Request> sends;
  for (std::size_t index = 0, offset = 0; index < count; offset += size_of(index++)) {
    fill(source.slice(offset, size_of(index)), index);
    sends.push_back(link.tx.send(tag, source.slice(offset, size_of(index))));
  }
  for (std::size_t first = 0; first < count; first += 3) {
    std::array<hr::Request, 3> receives;
    for (std::size_t at = 0; at < 3; ++at)
      receives.at(at) = link.rx.recv(tag, destination.slice(at * place, place));
    for (std::size_t at = 0; at < 3; ++at) {
      const hr::Result got = link.finish(receives.at(at));
      CAPTURE(first + at);
      REQUIRE((!got.error && got.size == size_of(first + at)));
      REQUIRE(matches(destination.slice(at * place, got.size), first + at));
    }
  }
  CHECK_FALSE(link.finish_all(sends));
}

TEST_CASE("sizes around each power of two arrive exactly, and write nothing else", "[brief]") {
  const bool raw = GENERATE(false, true);
  constexpr std::size_t margin = 67;  // odd, so that nothing is aligned
  constexpr std::size_t largest = 4 * mib;
  Link link{backend()};
  hr::Buffer source = allocate(link.tx_node, largest + 2 * margin);
  hr::Buffer destination = allocate(link.rx_node, largest + 4 * margin);
  for (std::size_t power = 1; power <= largest; power *= 2) {
    for (const std::size_t size : {power - 1, power, power + 1}) {
      const hr::Slice from = source.slice(margin, size);
      const hr::Slice to = destination.slice(margin, size + margin);
      fill(from, size);
      zero(to);
      hr::Request send = link.tx.send(tag, raw ? Foreign{link.tx_node, from}.slice() : from);
      const hr::Result got = link.finish(link.rx.recv(tag, raw ? Foreign{link.rx_node, to}.slice() : to));
      EXPECT_OK(got);
      EXPECT_OK(link.finish(send));
      CAPTURE(size, raw);
      REQUIRE((got.size == size && matches(destination.slice(margin, size), size)));
      REQUIRE((all_zero(destination.slice(0, margin)) && all_zero(destination.slice(margin + size, margin))));
    }
  }
}

TEST_CASE("empty messages keep their place among others") {
  Link link{backend()};
  const Bytes full = pattern(large, 1);
  const hr::Buffer no_buffer;
  const std::vector<hr::ConstSlice> no_slices;
  std::array sends{link.tx.send(hr::Tag{0}, std::span{full}),
                   link.tx.send(hr::Tag{1}, std::span<const std::byte>{}),
                   link.tx.send(hr::Tag{2}, no_buffer), link.tx.send(hr::Tag{3}, no_slices),
                   link.tx.send(hr::Tag{4}, std::span{full})};
  Bytes destination(large);
  for (std::uint64_t index = 0; index < sends.size(); ++index) {
    const std::span<std::byte> room = index == 2 ? std::span<std::byte>{} : std::span{destination};
    const hr::Result got = link.finish(link.rx.recv(hr::any_tag, room));
    CHECK(got.error == success);
    CHECK(got.tag == hr::Tag{index});
    CHECK(got.size == (index % 4 == 0 ? large : 0));
  }
  CHECK(link.finish_all(sends) == success);
  CHECK(link.rx.stats().messages_received == sends.size());
}

TEST_CASE("the two ends may cut a message differently") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  // Up to 3,000 pieces, which is more than one system call takes.
  const std::size_t tx_pieces = GENERATE(1U, 3U, 3000U);
  const std::size_t rx_pieces = GENERATE(1U, 7U, 2500U);
  CAPTURE(size, tx_pieces, rx_pieces);
  Link link{backend()};
  Bytes source = pattern(size, 1);
  Bytes destination(size);
  // The lists are temporaries: the calls must copy them.
  std::array requests{link.tx.send(tag, cut(source, size / tx_pieces + 1)),
                      link.rx.recv(tag, cut(destination, size / rx_pieces + 1))};
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("a list may mix buffers, slices, spans and empty pieces, in any order", "[brief]") {
  const std::size_t part = GENERATE(as<std::size_t>{}, 100U, large);
  Link link{backend()};
  const hr::Buffer whole = filled(link.tx_node, part, 1);
  hr::Buffer halves = allocate(link.tx_node, 2 * part);
  fill(halves.slice(part), 2);
  const Bytes raw = pattern(part, 3);
  fill(halves.slice(0, part), 4);
  hr::Request send = link.tx.send(
      tag, {whole, halves.slice(part), std::span<const std::byte>{}, std::span{raw}, halves.slice(0, part)});

  Bytes first(part);
  hr::Buffer middle = allocate(link.rx_node, 2 * part);
  hr::Buffer last = allocate(link.rx_node, part);
  const hr::Result got = link.finish(link.rx.recv(tag, {std::span{first}, last.slice(0, 0), middle, last}));
  CHECK(got.size == 4 * part);
  CHECK(matches(first, 1));
  CHECK(matches(middle.slice(0, part), 2));
  CHECK(matches(middle.slice(part), 3));
  CHECK(matches(last, 4));
  CHECK(link.finish(send).error == success);
}

TEST_CASE("a short buffer gives the size needed, and the message keeps its place") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  const bool receive_first = GENERATE(true, false);
  CAPTURE(size, receive_first);
  Link link{backend()};
  const Bytes source = pattern(size, 1);
  const Bytes later = pattern(8, 2);
  Bytes destination(size);
  const std::span<std::byte> too_short = std::span{destination}.first(size - 1);

  hr::Request receive;
  if (receive_first) receive = link.rx.recv(tag, too_short);
  std::array sends{link.tx.send(tag, std::span{source}), link.tx.send(tag, std::span{later})};
  link.settle();
  if (!receive_first) receive = link.rx.recv(tag, too_short);

  const hr::Result refused = link.finish(receive);
  CHECK(refused.error == hr::Errc::short_buffer);
  CHECK(refused.size == size);
  CHECK(refused.tag == tag);
  CHECK(all_zero(destination));
  CHECK(link.finish(link.rx.recv(tag, std::span{destination})).size == size);
  CHECK(matches(destination, 1));
  CHECK(link.finish(link.rx.recv(tag, std::span{destination})).size == later.size());
  CHECK(link.finish_all(sends) == success);
}

TEST_CASE("a message that one receive cannot hold goes to the next that is waiting") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  const Bytes source = pattern(size, 1);
  Bytes destination(size);
  hr::Request probe = link.rx.recv(hr::any_tag, std::span<std::byte>{});
  hr::Request roomy = link.rx.recv(tag, std::span{destination});
  hr::Request send = link.tx.send(tag, std::span{source});
  CHECK(link.finish(probe).error == hr::Errc::short_buffer);
  CHECK(link.finish(roomy).error == success);
  CHECK(matches(destination, 1));
}

}  // namespace
}  // namespace test
