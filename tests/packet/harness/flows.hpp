// Connections across a fabric, whose ends check all that they are given.
#pragma once

#include <deque>
#include <functional>
#include <headrace/packet/connection.hpp>
#include <memory>

#include "packet/harness/fabric.hpp"
#include "support/expect.hpp"

namespace test::packets {

namespace detail = headrace::detail;

// Frames and chunks are numbered, and hold the pattern for their number.
template <class Congestion>
struct End {
  End(Fabric& on, std::size_t own_host, std::size_t peers_host, std::uint64_t own, std::uint64_t peers)
      : fabric{on},
        host{own_host},
        peer{peers_host},
        connection{*this, {own, peers, on.conditions.mtu - packet::ip_size - packet::udp_size}} {}

  // The connection sends through these two functions.
  bool send(detail::ConstBytes header, detail::ConstBytes payload) {
    return fabric.send(host, peer, header, payload);
  }
  std::size_t send(const packet::PacketRun& run) {
    std::array<std::byte, packet::PacketRun::headers_size> headers{};
    for (std::size_t index = 0; index < run.count; ++index) {
      run.write_headers(headers.data(), index);
      if (!send(headers, run.payload(index))) return index;
    }
    return run.count;
  }

  // The connection delivers through the functions from here on.
  void on_down(detail::Failure why) { failure = std::move(why); }
  void on_writable() { has_room = true; }

  bool on_frame(detail::FrameHeader header, detail::ConstBytes body) {
    if (!takes_frames) return false;
    EXPECT(header.word == frames_received && header.control == body.size() && matches(body, header.word));
    ++frames_received;
    return true;
  }

  detail::ChunkTarget claim(detail::ChunkHeader place, std::size_t length) {
    if (claims.size() >= most_claims) return {};
    EXPECT(place.transfer == chunks_received + claims.size() && place.offset == 3 * place.transfer);
    auto& [bytes, memory] = claims.emplace_back(Bytes(length), detail::Segments{});
    // The target has two pieces, as a list would.
    memory.append({bytes.data(), length / 3, nullptr});
    memory.append({bytes.data() + length / 3, length - length / 3, nullptr});
    return {memory, 0};
  }

  // The memory goes at once in these two, so that a sanitizer sees any later touch.
  void on_placed() {
    EXPECT(matches(claims.front().first, chunks_received));
    ++chunks_received;
    claims.pop_front();
  }

  void on_released() {
    has_room |= sources.size() == most_posted;
    sources.pop_front();
  }

  // Posts as much as is taken, of what is left to send.
  void post() {
    if (!has_room) return;
    has_room = false;
    for (; !frames.empty(); frames.pop_front(), ++frames_sent) {
      if (!connection.post({frames.front(), frames_sent}, pattern(frames.front(), frames_sent))) break;
    }
    for (; !chunks.empty() && sources.size() < most_posted; chunks.pop_front(), ++chunks_sent) {
      Bytes& source = sources.emplace_back(pattern(chunks.front(), chunks_sent));
      if (connection.post({chunks_sent, 3 * chunks_sent}, {source.data(), source.size(), nullptr}) != 0)
        continue;
      sources.pop_back();
      break;
    }
  }

  void poll() {
    const Duration poll_delay = fabric.now - std::min(fabric.now, waiting_since);
    waiting_since = Instant::max();
    for (; !rx_queue.empty(); rx_queue.pop_front())
      connection.on_packet(fabric.now, rx_queue.front(), poll_delay);
    connection.deliver();
    post();
    connection.transmit(fabric.now, *this);
  }

  [[nodiscard]] Instant next_poll() const {
    return std::max(away_until, !rx_queue.empty() || has_room ? fabric.now : connection.deadline());
  }

  [[nodiscard]] bool has_all_of(const End& sender) const {
    return sender.frames.empty() && sender.chunks.empty() && sender.sources.empty() &&
           frames_received == sender.frames_sent;
  }

  Fabric& fabric;
  std::size_t host;
  std::size_t peer;
  packet::Connection<End, Congestion> connection;
  std::deque<Bytes> rx_queue;
  Instant waiting_since = Instant::max();
  Instant away_until;
  detail::Failure failure;

  std::deque<std::size_t> frames;  // the sizes that are yet to be posted
  std::deque<std::size_t> chunks;
  std::deque<Bytes> sources;
  std::uint64_t frames_sent = 0;
  std::uint64_t chunks_sent = 0;
  std::size_t most_posted = 2 * packet::max_chunks;
  bool has_room = true;

  bool takes_frames = true;
  std::size_t most_claims = packet::max_chunks;
  std::deque<std::pair<Bytes, detail::Segments>> claims;
  std::uint64_t frames_received = 0;
  std::uint64_t chunks_received = 0;
};

// Each flow has a near end on a host of its own, and a far end on host 0.
template <class Congestion>
struct Flows {
  explicit Flows(const Conditions& conditions, std::size_t count = 1, std::uint64_t seed = 1)
      : fabric{conditions, seed} {
    for (std::size_t flow = 0; flow < count; ++flow) {
      ends.push_back(std::make_unique<End<Congestion>>(fabric, flow + 1, 0, 2 * flow, 2 * flow + 1));
      ends.push_back(std::make_unique<End<Congestion>>(fabric, 0, flow + 1, 2 * flow + 1, 2 * flow));
    }
  }

  End<Congestion>& near(std::size_t flow = 0) { return *ends.at(2 * flow); }
  End<Congestion>& far(std::size_t flow = 0) { return *ends.at(2 * flow + 1); }

  // Ends are polled only when they ask to be, so a missing deadline shows as a stall. Returns true if `done`
  // came in time.
  bool run(Duration limit, const std::function<bool()>& done = [] { return false; }) {
    const Instant end = fabric.now + limit;
    for (const auto& each : ends) each->has_room = true;
    while (!done()) {
      Instant next = fabric.next_event();
      for (const auto& each : ends) next = std::min(next, each->next_poll());
      fabric.now = std::clamp(next, fabric.now, end);
      if (fabric.now == end) return false;
      fabric.run([&](std::size_t /*host*/, detail::ConstBytes bytes) {
        End<Congestion>& to = *ends.at(detail::load<packet::Header>(bytes.data()).connection);
        to.rx_queue.emplace_back(bytes.begin(), bytes.end());
        to.waiting_since = std::min(to.waiting_since, fabric.now);
      });
      for (const auto& each : ends) {
        if (each->next_poll() <= fabric.now) each->poll();
      }
    }
    return true;
  }

  bool run_until_delivered(Duration limit = 60s) {
    return run(limit, [&] { return far().has_all_of(near()) && near().has_all_of(far()); });
  }

  // Returns each flow's goodput over `time`, as a share of the link.
  std::vector<double> measure(Duration time) {
    const auto placed = [&](std::size_t flow) {
      return static_cast<double>(far(flow).connection.rx().bytes_placed());
    };
    std::vector<double> shares(ends.size() / 2);
    for (std::size_t flow = 0; flow < shares.size(); ++flow) shares[flow] = -placed(flow);
    run(time);
    for (std::size_t flow = 0; flow < shares.size(); ++flow)
      shares[flow] = (shares[flow] + placed(flow)) * 8 /
                     (fabric.conditions.gigabits * static_cast<double>(time.count()));
    return shares;
  }

  Fabric fabric;
  std::vector<std::unique_ptr<End<Congestion>>> ends;
};

}  // namespace test::packets
