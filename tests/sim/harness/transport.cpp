#include "sim/harness/transport.hpp"

#include <cstring>

namespace test::sim {

using hr::detail::Piece;

Rail::Rail(Machine& machine, hr::detail::RailSink& sink, Connection& connection, std::size_t side,
           std::string nic)
    : machine_{machine},
      network_{*machine.network},
      sink_{sink},
      connection_{connection},
      spec_{connection.cable->spec},
      side_{side},
      nic_{std::move(nic)},
      out_{connection.pipes.at(side)},
      in_{connection.pipes.at(1 - side)} {
  machine_.rails.push_back(this);
  if (side_ == dialler) send_signal(Packet::Kind::hello);
}

Rail::~Rail() {
  std::erase(machine_.rails, this);
  // The last moment at which it may write what it has claimed.
  for (const Piece& piece : claimed_) {
    if (network_.moves_payload) std::memset(piece.data, 0xBA, piece.size);
    if (flawed(Flaw::late_write)) network_.late_writes.push_back({machine_.now + 300ms, piece});
  }
  // What was copied is still on its way, but nothing more is read from a source.
  for (Packet& packet : out_.packets) {
    if (packet.lent != nullptr) packet.kind = Packet::Kind::reset;
  }
  send_signal(Packet::Kind::reset);
}

bool Rail::post(hr::detail::FrameHeader head, hr::detail::ConstBytes body) {
  if (frames_.size() >= spec_.max_frames) {
    refused_ = true;
    return false;
  }
  Packet& packet = frames_.emplace_back();
  packet.head = head;
  packet.size = body.size();
  packet.bytes.assign(body.begin(), body.end());
  if (flawed(Flaw::repeated_frame) && type_of(head) == hr::detail::FrameType::message)
    frames_.push_back(packet);
  ++network_.frames_sent;
  return true;
}

std::size_t Rail::post(hr::detail::ChunkHeader place, Piece source) {
  if (chunks_.size() >= spec_.max_chunks) {
    refused_ = true;
    return 0;
  }
  source.size = std::min(source.size, spec_.max_chunk);
  chunks_.push_back({place, source});
  return source.size;
}

std::optional<hr::detail::PathSample> Rail::sample_path() const {
  if (spec_.connection_rate == 0) return std::nullopt;
  const bool unread = !out_.packets.empty() && out_.packets.front().arrives < machine_.now - 1ms;
  return {{out_.bytes_read, out_.bytes, unread, out_.round_trip, out_.least_round_trip}};
}

bool Rail::can_transmit() const {
  return !down_ && out_.bytes < spec_.buffer && out_.slow_start.has_room() &&
         (!frames_.empty() || !chunks_.empty());
}

bool Rail::transmit() {
  if (!can_transmit()) return false;
  while (can_transmit()) {
    // A frame passes waiting chunks, and on an offload rail also the one that has begun.
    if (!frames_.empty() && (offload() || chunks_.empty() || chunks_.front().sent == 0)) {
      send(std::move(frames_.front()));
      frames_.pop_front();
    } else {
      send_payload();
    }
  }
  if (std::exchange(refused_, false)) sink_.on_writable();
  return true;
}

void Rail::send(Packet packet) {
  out_.bytes += packet.wire_size();
  if (spec_.initial_window != 0) out_.slow_start.on_sent(machine_.now, packet.wire_size(), spec_);
  connection_.cable->wires->at(side_).queue.push_back({&out_, &spec_, packet.wire_size(), machine_.now});
  out_.packets.push_back(std::move(packet));
}

void Rail::send_signal(Packet::Kind kind) {
  Packet packet;
  packet.kind = kind;
  send(std::move(packet));
}

void Rail::send_payload() {
  Posted& chunk = chunks_.front();
  Packet packet;
  packet.kind = Packet::Kind::payload;
  packet.place = chunk.place;
  packet.length = chunk.source.size;
  packet.at = chunk.sent;
  packet.size = std::min(spec_.packet, packet.length - packet.at);
  const std::byte* const from = chunk.source.data + packet.at;
  if (spec_.lends) packet.lent = from;
  if (!spec_.lends && network_.moves_payload) packet.bytes.assign(from, from + packet.size);
  chunk.sent += packet.size;
  charge(packet);
  send(std::move(packet));
  if (chunk.sent != chunk.source.size) return;
  chunks_.pop_front();
  if (!spec_.lends || flawed(Flaw::early_release)) sink_.on_released();
}

Instant Rail::heard(Instant time) const {
  return connection_.severed() || connection_.cable->silent.at(1 - side_) ? never : time;
}

Instant Rail::next_arrival() const {
  if (in_.packets.empty() || in_.packets.front().size > connection_.cable->mtu) return never;
  return heard(in_.packets.front().arrives);
}

// As with Tcp, a packet that cannot pass fails the rail. A mere silence is left to the channel's own rules.
Instant Rail::gives_up_at() const {
  if (out_.packets.empty() || out_.packets.front().size <= connection_.cable->mtu) return never;
  return hr::detail::after(out_.packets.front().arrives, machine_.host_timeout);
}

Instant Rail::next_release() const { return out_.returns.empty() ? never : heard(out_.returns.front()); }

Instant Rail::next_work() const {
  if (down_) return never;
  if (can_transmit()) return machine_.now;
  return std::min({next_arrival(), next_release(), out_.slow_start.next_ack(), gives_up_at(),
                   connection_.fails_at.at(side_)});
}

bool Rail::poll() {
  if (next_work() > machine_.now) return false;
  if (connection_.fails_at.at(side_) <= machine_.now) {
    fail({std::make_error_code(std::errc::network_down), "the cable broke"});
    return true;
  }
  if (gives_up_at() <= machine_.now) {
    fail({hr::Errc::host_lost, "a packet is larger than the MTU"});
    return true;
  }
  out_.slow_start.take_acks(machine_.now);
  transmit();
  while (next_release() <= machine_.now) {
    out_.returns.pop_front();
    sink_.on_released();
  }
  for (std::size_t work = 0; work < 256 * kib && next_arrival() <= machine_.now;) {
    const Packet& packet = in_.packets.front();
    if (!receive(packet)) break;
    work += std::max(packet.size, kib);
    in_.bytes -= packet.wire_size();
    in_.bytes_read += packet.wire_size();
    --in_.departed;
    in_.packets.pop_front();
  }
  return true;
}

bool Rail::receive(const Packet& packet) {
  switch (packet.kind) {
    case Packet::Kind::hello:
      if (side_ == acceptor) send_signal(Packet::Kind::hello);
      sink_.on_up();
      return true;
    case Packet::Kind::frame: return sink_.on_frame(packet.head, packet.bytes);
    case Packet::Kind::payload: return place(packet);
    default: fail({hr::Errc::peer_lost, "the connection was closed"}); return false;
  }
}

bool Rail::place(const Packet& packet) {
  if (packet.at == 0) {
    const hr::detail::ChunkTarget memory = sink_.claim(packet.place, packet.length);
    down_ = !memory;
    if (down_) return false;
    for (std::size_t done = 0; done < packet.length; done += claimed_.back().size)
      claimed_.push_back(memory.at(done, packet.length - done));
  }
  if (network_.moves_payload && !(flawed(Flaw::lost_bytes) && packet.at != 0)) {
    hr::detail::Segments destination;
    for (const Piece& piece : claimed_) destination.append(piece);
    destination.scatter({spec_.lends ? packet.lent : packet.bytes.data(), packet.size}, packet.at);
  }
  charge(packet);
  if (packet.at + packet.size != packet.length) return true;
  claimed_.clear();
  if (spec_.lends && !flawed(Flaw::early_release) && !flawed(Flaw::no_release))
    in_.returns.push_back(machine_.now + spec_.delay);
  sink_.on_placed();
  return true;
}

void Rail::charge(const Packet& packet) {
  Duration cost{static_cast<std::int64_t>(spec_.cpu_per_byte * static_cast<double>(packet.size))};
  if (packet.at == 0) cost += spec_.cpu_per_chunk;
  machine_.now += cost;
  machine_.cpu_used += cost;
}

void Rail::fail(hr::detail::Failure why) {
  down_ = true;
  sink_.on_down(std::move(why));
}

}  // namespace test::sim
