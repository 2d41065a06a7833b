// packet/: frames from a link, and two connections whose packets are lost, repeated, reordered and forged.
#include <deque>
#include <headrace/packet/arp.hpp>
#include <headrace/packet/connection.hpp>
#include <headrace/packet/cubic.hpp>
#include <headrace/packet/datagram.hpp>
#include <headrace/packet/swift.hpp>

#include "fuzz/sink.hpp"

namespace fuzz {
namespace {

namespace packet = in::packet;

constexpr packet::UdpEndpoint own_endpoint{{2, 0, 0, 0, 0, 1}, 7, 1};
constexpr packet::UdpEndpoint other_endpoint{{2, 0, 0, 0, 0, 2}, 8, 2};

Block sealed_frame(in::ConstBytes payload) {
  Block frame(packet::datagram_overhead + payload.size());
  std::ranges::copy(payload, frame.begin() + packet::datagram_overhead);
  packet::write_datagram_headers(frame, other_endpoint, own_endpoint);
  return frame;
}

void read_link_frame(in::ConstBytes frame) {
  if (const auto arp = packet::read_arp(frame)) {
    Block again(packet::min_frame_size);
    packet::write_arp(again.data(), *arp);
    require(packet::read_arp(again).value().from.ip == arp->from.ip, "ARP reads back");
  }
  if (const auto datagram = packet::read_datagram(frame)) touch(datagram->payload);
  if (const auto payload = packet::verified_payload(frame, own_endpoint)) touch(*payload);
  const Block sealed = sealed_frame(frame);
  require(std::ranges::equal(packet::verified_payload(sealed, own_endpoint).value(), frame),
          "a datagram reads back");
}

template <class Congestion>
struct PacketEnd {
  PacketEnd(std::uint64_t own, std::uint64_t peers) : connection{sink, {own, peers, 700}} {}

  bool send(in::ConstBytes header, in::ConstBytes payload) {
    require(header.size() + payload.size() <= 700, "a packet fits the path");
    if (sent.size() >= 256) return false;
    Block& whole = sent.emplace_back(header.size() + payload.size());
    std::ranges::copy(payload, std::ranges::copy(header, whole.begin()).out);
    return true;
  }

  std::size_t send(const packet::PacketRun& run) {
    std::array<std::byte, packet::PacketRun::headers_size> headers{};
    for (std::size_t index = 0; index < run.count; ++index) {
      run.write_headers(headers.data(), index);
      if (!send(headers, run.payload(index))) return index;
    }
    return run.count;
  }

  CheckingSink sink;
  packet::Connection<CheckingSink, Congestion> connection;
  std::deque<Block> sent;
};

enum class PacketStep : std::uint8_t {
  frame,
  chunk,
  transmit,
  pass,
  pass_all,
  lose,
  forge,
  invent,
  wait,
  pause,
  reset
};

template <class From, class To>
void packet_step(PacketStep step, Input& input, From& from, To& to, in::Instant& now, bool& honest) {
  const auto arrive = [&](in::ConstBytes bytes) {
    to.connection.on_packet(now, bytes);
    to.connection.deliver();
  };
  const std::uint64_t number = input.number();
  const auto chosen =
      from.sent.begin() + static_cast<long>(number % std::max<std::size_t>(from.sent.size(), 1));
  switch (step) {
    case PacketStep::frame: from.connection.post({1, 2}, Block(number % packet::eager_limit, filler)); break;
    case PacketStep::chunk: {
      Block source(number % CheckingSink::max_claim + 1, filler);
      if (from.connection.post(in::ChunkHeader{}, in::Piece{source.data(), source.size()}) != 0)
        from.sink.sources.push_back(std::move(source));
      break;
    }
    case PacketStep::transmit: from.connection.transmit(now, from); break;
    case PacketStep::pass:
      if (!from.sent.empty()) arrive(*chosen);
      break;
    case PacketStep::pass_all:
      from.connection.transmit(now, from);
      for (const Block& bytes : std::exchange(from.sent, {})) arrive(bytes);
      break;
    case PacketStep::lose:
      if (!from.sent.empty()) from.sent.erase(chosen);
      break;
    case PacketStep::forge:
      if (from.sent.empty()) break;
      honest = false;
      (*chosen)[input.byte() % chosen->size()] = std::byte{input.byte()};
      break;
    case PacketStep::invent: {
      honest = false;
      Block bytes = block_of(input.bytes(number));
      if (bytes.size() >= 8 && !from.sent.empty()) std::copy_n(chosen->begin(), 8, bytes.begin());
      arrive(bytes);
      break;
    }
    case PacketStep::wait: now += std::chrono::microseconds{number % 10'000'000}; break;
    case PacketStep::pause: to.sink.paused = number % 2 != 0; break;
    case PacketStep::reset: from.connection.reset(now, from); break;
  }
  static_cast<void>(from.connection.deadline());
}

void fuzz_packets(Input input) {
  if (input.byte() % 4 == 0) return read_link_frame(input.rest());
  PacketEnd<packet::Swift> left{1, 2};
  PacketEnd<packet::Cubic> right{2, 1};
  in::Instant now{std::chrono::hours{1}};
  bool honest = true;
  for (int count = 0; count < 200 && !input.empty(); ++count) {
    const PacketStep step = input.choice(PacketStep::reset);
    if (input.byte() % 2 == 0) {
      packet_step(step, input, left, right, now, honest);
    } else {
      packet_step(step, input, right, left, now, honest);
    }
    for (const CheckingSink* const sink : {&left.sink, &right.sink}) {
      require(!honest || (!sink->garbled && sink->failure.code != hr::Errc::protocol_violation),
              "loss and reordering alone do no harm");
    }
  }
}

std::vector<std::string> packet_seeds() {
  using enum PacketStep;
  Block arp(packet::min_frame_size);
  packet::write_arp(arp.data(), {true, other_endpoint, own_endpoint});
  const std::string posts = script(1, frame, 0, 40, chunk, 0, 252, 0, 20, chunk, 1, 100, transmit, 0, 0);
  const std::string rounds = script(pass_all, 0, 0, wait, 0, 100, pass_all, 1, 0, wait, 0, 252, 0, 99);
  return {
      script(0).append(text_of(arp)),
      script(0).append(text_of(sealed_frame(arp))),
      posts + rounds + rounds,
      posts + script(lose, 0, 2) + rounds + rounds + rounds,
      posts + script(forge, 0, 1, 48, 9) + rounds,
      posts + script(pause, 0, 1) + rounds + script(pause, 0, 0) + rounds + script(reset, 0, 0, pass, 0, 0)};
}

const bool has_packets = enrol("packets", {fuzz_packets, packet_seeds});

}  // namespace
}  // namespace fuzz
