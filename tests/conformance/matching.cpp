// Contract 1: messages match in send order, each against the earliest receive that fits its tag.
#include <limits>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

TEST_CASE("a message arrives whether its receive comes first or last", "[brief]") {
  const std::size_t size = GENERATE(as<std::size_t>{}, 8U, small, large);
  const bool receive_first = GENERATE(true, false);
  CAPTURE(size, receive_first);
  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, size, 1);
  hr::Buffer destination = allocate(link.rx_node, size);

  hr::Request receive;
  if (receive_first) receive = link.rx.recv(tag, destination);
  hr::Request send = link.tx.send(tag, source);
  link.settle();
  if (!receive_first) receive = link.rx.recv(tag, destination);

  const hr::Result got = link.finish(receive);
  CHECK(got.error == success);
  CHECK(got.size == size);
  CHECK(got.tag == tag);
  CHECK(matches(destination, 1));
  const hr::Result sent = link.finish(send);
  CHECK(sent.error == success);
  CHECK(sent.size == size);
}

TEST_CASE("small messages do not overtake large ones of the same tag") {
  const bool receive_first = GENERATE(true, false);
  constexpr std::array sizes{large, small, std::size_t{1}, 2 * large, large, small};
  Link link{backend()};
  std::vector<Bytes> sources;
  std::vector<Bytes> destinations(sizes.size(), Bytes(2 * large));
  std::vector<hr::Request> sends;
  std::vector<hr::Request> receives;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (receive_first) receives.push_back(link.rx.recv(tag, std::span{destinations[index]}));
    sources.push_back(pattern(sizes.at(index), index));
    sends.push_back(link.tx.send(tag, std::span{sources.back()}));
  }
  link.settle();
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (!receive_first) receives.push_back(link.rx.recv(tag, std::span{destinations[index]}));
    REQUIRE(link.finish(receives[index]).size == sizes.at(index));
    CHECK(matches(std::span{destinations[index]}.first(sizes.at(index)), index));
  }
  CHECK(link.finish_all(sends) == success);
}

TEST_CASE("all 64 bits of a tag count, and no value is special") {
  constexpr std::uint64_t top = std::numeric_limits<std::uint64_t>::max();
  constexpr std::array<std::uint64_t, 6> tags{0, 1, (1ULL << 32U) + 1, (1ULL << 63U) + 1, top - 1, top};
  Link link{backend()};
  for (const std::uint64_t value : tags) {
    const Bytes source = pattern(16, value);
    EXPECT_OK(link.finish(link.tx.send(hr::Tag{value}, std::span{source})));
  }
  Bytes destination(16);
  for (std::size_t index = tags.size(); index-- > 0;) {
    CHECK(link.finish(link.rx.recv(hr::Tag{tags.at(index)}, std::span{destination})).tag ==
          hr::Tag{tags.at(index)});
    CHECK(matches(destination, tags.at(index)));
  }
}

TEST_CASE("any_tag takes the oldest message that is left, and tells its tag") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  const Bytes source = pattern(size, 1);
  std::vector<hr::Request> sends;
  for (const std::uint64_t value : {7U, 5U, 9U, 5U}) {
    sends.push_back(link.tx.send(hr::Tag{value}, std::span{source}));
  }
  link.settle();
  Bytes destination(size);
  CHECK(link.finish(link.rx.recv(hr::Tag{5}, std::span{destination})).error == success);
  for (const std::uint64_t value : {7U, 9U, 5U}) {
    CHECK(link.finish(link.rx.recv(hr::any_tag, std::span{destination})).tag == hr::Tag{value});
  }
}

TEST_CASE("the earliest receive that fits wins, whether it names a tag or not") {
  Link link{backend()};
  std::vector<Bytes> slots(5, Bytes(small));
  std::array receives{link.rx.recv(other_tag, std::span{slots[0]}), link.rx.recv(tag, std::span{slots[1]}),
                      link.rx.recv(hr::any_tag, std::span{slots[2]}), link.rx.recv(tag, std::span{slots[3]}),
                      link.rx.recv(hr::any_tag, std::span{slots[4]})};
  for (std::size_t slot = 1; slot < slots.size(); ++slot) {
    const Bytes source = pattern(small, slot);
    EXPECT_OK(link.finish(link.tx.send(tag, std::span{source})));
  }
  CHECK(link.finish_all(std::span{receives}.subspan(1)) == success);
  for (std::size_t slot = 1; slot < slots.size(); ++slot) CHECK(matches(slots[slot], slot));
  CHECK_FALSE(receives[0].test());
}

TEST_CASE("a message goes to one receive of one channel") {
  Link link{backend()};
  const hr::Channel second_tx = link.tx_node.connect(link.listener.address());
  hr::Channel second_rx = link.accept();
  const Bytes source = pattern(small, 1);
  Bytes wrong(small);
  Bytes right(small);
  hr::Request other_channel = second_rx.recv(hr::any_tag, std::span{wrong});
  hr::Request own_end = link.tx.recv(hr::any_tag, std::span{wrong});
  hr::Request first = link.rx.recv(tag, std::span{right});
  hr::Request second = link.rx.recv(tag, std::span{wrong});

  CHECK(link.finish(link.tx.send(tag, std::span{source})).error == success);
  CHECK(link.finish(first).error == success);
  link.settle();
  CHECK_FALSE(other_channel.test());
  CHECK_FALSE(own_end.test());
  CHECK_FALSE(second.test());
  CHECK(all_zero(wrong));
}

TEST_CASE("a result is final, and can be read again") {
  Link link{backend()};
  Bytes bytes = pattern(small, 1);
  EXPECT_OK(link.finish(link.tx.send(other_tag, std::span{bytes})));
  hr::Request receive = link.rx.recv(hr::any_tag, std::span{bytes});
  link.finish(receive);
  destroy(link.rx);

  CHECK(receive.test());
  for (const hr::Result& again : {receive.wait(), receive.cancel(), receive.wait(0s)}) {
    CHECK(again.error == success);
    CHECK(again.size == small);
    CHECK(again.tag == other_tag);
  }
}

}  // namespace
}  // namespace test
