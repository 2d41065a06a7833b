// What surrounds a packet: Ethernet, ARP, IPv4 and UDP.
#include <headrace/packet/arp.hpp>
#include <headrace/packet/subnet.hpp>

#include "packet/harness/fabric.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test::packets {
namespace {

TEST_CASE("the checksum is the Internet's, and any flipped bit of a datagram shows") {
  // The worked example of RFC 1071.
  constexpr std::array<std::uint8_t, 8> example{0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7};
  CHECK(ntohs(packet::checksum(std::as_bytes(std::span{example}))) == 0xffff - 0xddf2);

  Bytes frame = pattern(packet::datagram_overhead + GENERATE(as<std::size_t>{}, 0, 1, 2, 3, 77), 1);
  packet::write_datagram_headers(frame, Fabric::endpoint(1), Fabric::endpoint(2));
  CHECK(packet::verified_payload(frame, Fabric::endpoint(2))->size() ==
        frame.size() - packet::datagram_overhead);
  CHECK_FALSE(packet::verified_payload(frame, Fabric::endpoint(1)));
  std::size_t unseen = 0;
  for (std::size_t bit = std::size_t{8} * 12; bit < 8 * frame.size(); ++bit) {
    Bytes damaged = frame;
    damaged[bit / 8] ^= std::byte{1} << bit % 8;
    unseen += packet::verified_payload(damaged, Fabric::endpoint(2)) ? 1U : 0U;
  }
  CHECK(unseen == 0);
}

TEST_CASE("the sum by words is the sum by pairs of bytes, carries and all") {
  for (std::size_t size = 0; size < 200; ++size) {
    for (const Bytes& bytes : {pattern(size, size), Bytes(size, std::byte{0xff})}) {
      std::uint64_t sum = 0;
      for (std::size_t at = 0; at < size; ++at) sum += std::to_integer<unsigned>(bytes[at]) << at % 2 * 8;
      EXPECT(packet::fold_sum(packet::add_to_sum(0, bytes)) == packet::fold_sum(sum));
    }
  }
  SUCCEED();
}

TEST_CASE("a frame in two parts, or one that a NIC finishes, gets the same checksums") {
  const Bytes unsealed = pattern(packet::datagram_overhead + 64 + 333, 1);
  const auto sealed = [&](std::size_t first, packet::ChecksumMode sums) {
    Bytes frame = unsealed;
    const std::span whole{frame};
    packet::write_datagram_headers(whole.first(first), Fabric::endpoint(1), Fabric::endpoint(2), sums,
                                   whole.subspan(first));
    return frame;
  };
  const Bytes expected = sealed(unsealed.size(), packet::ChecksumMode::software);
  CHECK(sealed(packet::datagram_overhead + 64, packet::ChecksumMode::software) == expected);

  Bytes offloaded = sealed(packet::datagram_overhead + 64, packet::ChecksumMode::udp_by_nic);
  const auto udp = std::span{offloaded}.subspan(packet::datagram_overhead - packet::udp_size);
  hr::detail::store(&udp[6], packet::checksum(udp));
  CHECK(offloaded == expected);
}

TEST_CASE("ARP is read as it was written, and nothing else is taken for it") {
  const packet::Arp written{GENERATE(false, true), Fabric::endpoint(1), Fabric::endpoint(2)};
  Bytes frame(packet::min_frame_size);
  packet::write_arp(frame.data(), written);
  const packet::Arp read = packet::read_arp(frame).value();
  CHECK(read.is_request == written.is_request);
  CHECK(
      (read.from.mac == written.from.mac && read.from.ip == written.from.ip && read.to.ip == written.to.ip));
  CHECK((frame[0] == std::byte{0xff}) == written.is_request);
  CHECK_FALSE(packet::read_arp(std::span{frame}.first(41)));
  for (std::size_t at = 12; at < 22; ++at) {
    Bytes other = frame;
    other[at] ^= std::byte{0x40};
    CHECK_FALSE(packet::read_arp(other));
  }
}

TEST_CASE("a subnet sends its own addresses directly, and the rest to its gateway") {
  const auto subnet = packet::Subnet::parse(" 10.0.0.7/24\n", " 10.0.0.1");
  CHECK(packet::ip_text(subnet.next_hop(htonl(0x0a0000fe))) == "10.0.0.254");
  CHECK(packet::ip_text(subnet.next_hop(htonl(0x0a000107))) == "10.0.0.1");
  CHECK(contains(thrown_by([] { return packet::Subnet::parse("10.0.0.7/24", "").next_hop(1); }).text,
                 "gateway"));

  for (const char* const address : {"", "10.0.0.7", "10.0.0.7/", "10.0.0.7/0", "10.0.0.7/32", "10.0.0.7/24x",
                                    "10.0.0/24", "0.0.0.0/8", "224.0.0.1/24", "::1/24", "host/24"}) {
    CAPTURE(address);
    CHECK(thrown_by([&] { return packet::Subnet::parse(address, ""); }).code == hr::Errc::bad_address);
  }
  for (const char* const gateway : {"10.0.1.1", "10.0.0.7", "10.0.0.1/24", "router"})
    CHECK(contains(thrown_by([&] { return packet::Subnet::parse("10.0.0.7/24", gateway); }).text, gateway));
}

}  // namespace
}  // namespace test::packets
