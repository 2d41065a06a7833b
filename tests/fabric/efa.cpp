// What Fabric does with a NIC, on the shim.
#include <set>

#include "fabric/harness/rail_pair.hpp"
#include "fabric/harness/site.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

// Gives a case the shim's settings to change, and puts them back afterwards.
class ShimSettings {
 public:
  ShimSettings() : control_{fabric_shim()} {
    EXPECT(control_ != nullptr);
    before_ = *control_;
  }
  ShimSettings(const ShimSettings&) = delete;
  ShimSettings(ShimSettings&&) = delete;
  ShimSettings& operator=(const ShimSettings&) = delete;
  ShimSettings& operator=(ShimSettings&&) = delete;
  ~ShimSettings() {
    before_.registrations = control_->registrations;
    *control_ = before_;
  }

  shim::Control* operator->() const { return control_; }

 private:
  shim::Control* control_;
  shim::Control before_;
};

// Within one host, a channel has several rails only on devices that are named.
Backend on_devices(const std::string& names) {
  Backend chosen = backend();
  chosen.options.fabric = {.devices = names};
  return chosen;
}

// A message between buffers, which can be sent again and again.
struct BufferedMessage {
  BufferedMessage(Link& on, std::size_t size)
      : link{on}, source{filled(on.tx_node, size, 1)}, destination{allocate(on.rx_node, size)} {}

  void start() {
    zero(destination);
    requests = {link.tx.send(tag, source), link.rx.recv(tag, destination)};
  }
  bool arrives() { return !link.finish_all(requests) && matches(destination, 1); }
  bool crosses() {
    start();
    return arrives();
  }

  Link& link;
  hr::Buffer source;
  hr::Buffer destination;
  std::array<hr::Request, 2> requests;
};

// Messages that each fill a packet, and that must keep their order.
bool burst_keeps_its_order(Link& link) {
  constexpr std::uint64_t count = 400;
  constexpr std::size_t size = 5 * kib;
  std::vector<Bytes> messages;
  std::vector<hr::Request> sends(count);
  for (std::uint64_t seed = 0; seed < count; ++seed)
    sends.at(seed) = link.tx.send(tag, std::span{messages.emplace_back(pattern(size, seed))});
  Bytes destination(size);
  for (std::uint64_t seed = 0; seed < count; ++seed) {
    if (link.finish(link.rx.recv(tag, std::span{destination})).error || !matches(destination, seed))
      return false;
  }
  return !link.finish_all(sends);
}

TEST_CASE("efa-direct is preferred, and efa serves without it", "[fabric]") {
  const ShimSettings shim;
  shim->has_direct_fabric = GENERATE(true, false);
  Link link{on_devices("")};
  CHECK(link.tx.stats().rails.at(0).detail ==
        (shim->has_direct_fabric ? "efa-direct on shim0-rdm" : "efa on shim0-rdm"));
  CHECK(BufferedMessage(link, 3 * large).crosses());
}

TEST_CASE("packets that arrive out of order, or that a full queue refuses, are delivered in order",
          "[fabric]") {
  const ShimSettings shim;
  shim->crowded = GENERATE(false, true);
  Link link{backend()};
  const std::size_t before = shim->reordered_completions;
  CHECK(burst_keeps_its_order(link));
  CHECK(shim->reordered_completions > before);
  CHECK(link.carries(8 * large));
}

TEST_CASE("a read keeps to the provider's limit", "[fabric]") {
  const ShimSettings shim;
  shim->largest_read = 8928;
  Link link{backend()};
  CHECK(BufferedMessage(link, 2 * large + 1).crosses());
}

TEST_CASE("a buffer is registered once, and only a source can be read", "[fabric]") {
  const ShimSettings shim;
  Link link{backend()};
  const std::size_t readable = shim->readable_registrations;
  {
    BufferedMessage message{link, 4 * large};
    REQUIRE(message.crosses());
    CHECK(shim->readable_registrations == readable + 1);
    const std::size_t registrations = shim->registrations;
    for (int round = 0; round < 4; ++round) REQUIRE(message.crosses());
    CHECK(shim->registrations == registrations);
    CHECK(link.tx.stats().bytes_copied + link.rx.stats().bytes_copied == 0);
  }
  link.settle();
  CHECK(shim->readable_registrations == readable);
}

TEST_CASE("a buffer that cannot be registered is staged, with the reason", "[fabric]") {
  const ShimSettings shim;
  Link link{backend()};
  shim->largest_registration = 64 * kib;
  CHECK(BufferedMessage(link, large).crosses());
  for (const hr::ChannelStats& stats : {link.tx.stats(), link.rx.stats()}) {
    CHECK(stats.bytes_staged == large);
    CHECK(contains(fallback_about(stats, "fabric zero copy").value_or(""), "cannot register with shim0-rdm"));
  }
}

TEST_CASE("a node lists every device, and a channel has a rail on each that is named", "[fabric]") {
  const ShimSettings shim;
  shim->devices = 4;
  CHECK(
      contains(on_devices("").node().report().front().detail, "shim0-rdm, shim1-rdm, shim2-rdm, shim3-rdm"));
  CHECK(contains(thrown_by([] { return on_devices("shim7-rdm").node(); }).text,
                 "has only shim0-rdm, shim1-rdm"));

  Link link{on_devices("shim1-rdm, shim2-rdm,shim3-rdm")};
  link.poll_until([&] { return link.tx.stats().rails.size() == 3; });
  CHECK(BufferedMessage(link, bulk).crosses());
  std::set<std::string> details;
  for (const hr::RailStats& rail : link.tx.stats().rails) {
    CHECK(rail.bytes_sent != 0);
    details.insert(rail.detail.substr(0, rail.detail.find("-rdm")));
  }
  CHECK(details ==
        std::set<std::string>{"efa-direct on shim1", "efa-direct on shim2", "efa-direct on shim3"});
}

TEST_CASE("a transfer goes on over the other rail when a device fails", "[fabric]") {
  const ShimSettings shim;
  const bool other_is_tcp = GENERATE(false, true);
  const bool silently = GENERATE(false, true);
  CAPTURE(other_is_tcp, silently);
  shim->devices = other_is_tcp ? 1 : 2;
  Link link{other_is_tcp ? beside_tcp(on_devices("")) : on_devices("shim0-rdm,shim1-rdm")};
  link.poll_until([&] { return link.tx.stats().rails.size() == 2; });
  BufferedMessage message{link, bulk};
  message.start();
  link.poll_until([&] { return touched(message.destination); });
  (silently ? shim->mute_device : shim->broken_device) = 0;
  CHECK(message.arrives());
  CHECK(burst_keeps_its_order(link));
  CHECK(link.tx.stats().rails.at(0).failovers == 1);
}

TEST_CASE("a lone rail that loses a packet in silence fails after host_timeout", "[fabric]") {
  const ShimSettings shim;
  Backend chosen = backend();
  chosen.options.host_timeout = scaled(2s);
  Link link{chosen};
  link.settle();
  Bytes bytes(small);
  shim->mute_device = 0;
  const Stopwatch watch;
  const hr::Request send = link.tx.send(tag, std::span{bytes});
  link.poll();
  shim->mute_device = -1;
  CHECK(link.finish(link.tx.recv(tag, std::span{bytes})).error == hr::Errc::host_lost);
  CHECK(watch.elapsed() >= chosen.options.host_timeout);
  CHECK(contains(link.tx.stats().reason, "does not answer on efa-direct"));
}

TEST_CASE("an error of the efa fabric's own fails the rail", "[fabric]") {
  const ShimSettings shim;
  FabricRailPair pair{"efa"};
  REQUIRE(pair.poll_until([&] { return pair.sinks[0].up && pair.sinks[1].up; }, patience()));
  shim->faulty_device = 0;
  const auto reasons = [&] { return pair.sinks[0].failure.reason + pair.sinks[1].failure.reason; };
  REQUIRE(pair.poll_until([&] { return !reasons().empty(); }, patience()));
  CHECK(contains(reasons(), "Invalid argument"));
}

TEST_CASE("two ends that have run out of credit, and of room for chunks, do not wait for each other",
          "[fabric]") {
  constexpr std::size_t chunks = 100;
  Bytes source(NarrowFabricSink::chunk_size);
  FabricRailPair pair{"efa-direct"};
  REQUIRE(pair.poll_until([&] { return pair.sinks[0].up && pair.sinks[1].up; }, patience()));
  for (const auto& rail : pair.rails) {
    for (std::size_t count = 0; count < chunks; ++count)
      REQUIRE(rail->post(hr::detail::ChunkHeader{}, {source.data(), source.size(), nullptr}) ==
              source.size());
    while (rail->post(hr::detail::FrameHeader{}, std::span{source})) {
    }
  }
  CHECK(pair.poll_until([&] { return pair.sinks[0].released + pair.sinks[1].released == 2 * chunks; },
                        patience()));
}

// These are the offsets that docs/wire-format.md gives.
template <std::size_t Offset>
void spoil_byte(std::byte* packet, std::size_t size) {
  if (Offset < size) packet[Offset] ^= std::byte{0x40};
}

TEST_CASE("a packet with another tag is ignored", "[fabric]") {
  const ShimSettings shim;
  Link link{backend()};
  link.settle();
  shim->tamper = &spoil_byte<0>;
  Bytes bytes(small);
  std::array requests{link.tx.send(tag, std::span{bytes}), link.rx.recv(tag, std::span{bytes})};
  link.settle();
  CHECK_FALSE(requests[1].test());
  CHECK(link.rx.stats().state == hr::ChannelState::open);
}

TEST_CASE("a packet with a wrong number, count, kind or length is a violation", "[fabric]") {
  const ShimSettings shim;
  Link link{backend()};
  link.settle();
  shim->tamper = GENERATE(&spoil_byte<9>, &spoil_byte<13>, &spoil_byte<17>, &spoil_byte<18>, &spoil_byte<20>,
                          &spoil_byte<25>, &spoil_byte<27>);
  Bytes bytes(small);
  const hr::Request send = link.tx.send(tag, std::span{bytes});
  link.tx_node.poll();
  shim->tamper = nullptr;
  CHECK(link.finish(link.rx.recv(tag, std::span{bytes})).error == hr::Errc::protocol_violation);
}

}  // namespace
}  // namespace test
