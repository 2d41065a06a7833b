#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/transport/fabric/endpoint.hpp"

// A packet is one message, which holds a `PacketHeader` and then records. A record has a 32-bit length, 16
// bytes of `FrameHeader` or `ChunkHeader`, and a body. The length's top bit marks a chunk, whose body is a
// `RemoteRange`.
namespace headrace::detail::fabric {

/// This fits the MTU of EFA, which is all that `efa-direct` can send.
inline constexpr std::size_t packet_size = 8 * kib;
inline constexpr std::size_t eager_limit = packet_size - 128;
/// Each end has this many packets for each direction.
inline constexpr std::uint32_t packet_slots = 64;

enum class PacketKind : std::uint32_t {
  plain,
  /// It asks for a packet in return.
  probe,
  /// No packet follows.
  goodbye,
};

struct PacketHeader {
  /// This is the sender's half of the rail's secret. Anybody can send to an endpoint.
  std::uint64_t tag = 0;
  std::uint32_t sequence = 0;
  /// The sender has had this many packets in all, without a gap.
  std::uint32_t arrived = 0;
  /// The sender has posted this many receives again.
  std::uint16_t credits = 0;
  /// The sender has finished reading this many more chunks.
  std::uint16_t released = 0;
  PacketKind kind = PacketKind::plain;
};

static_assert(sizeof(PacketHeader) + frame_prefix + eager_limit + max_frame_overhead <= packet_size);

/// Owns a rail's packets in one direction, with the operation of each.
class PacketSlots {
 public:
  PacketSlots(const Domain& domain, Operation::Kind kind)
      : memory_{Mapping::anonymous(packet_slots * packet_size)} {
    if (domain.medium() == Medium::nic)
      mr_ = domain.register_memory(memory_.bytes(),
                                   kind == Operation::Kind::send ? Access::send : Access::receive);
    for (std::uint32_t slot = 0; slot < packet_slots; ++slot)
      operations_[slot] = {.kind = kind, .slot = slot};
  }

  [[nodiscard]] Bytes bytes(std::uint32_t slot) const noexcept {
    return memory_.bytes().subspan(slot * packet_size, packet_size);
  }
  [[nodiscard]] const Mr& mr() const noexcept { return mr_; }
  Operation& operation(std::uint32_t slot) noexcept { return operations_[slot]; }

 private:
  Mapping memory_;
  Mr mr_;
  std::array<Operation, packet_slots> operations_;
};

/// Keeps receives posted, and puts the packets that fill them back in order. A packet first arrives, when all
/// before it have come, and is later consumed.
class ReceiveQueue {
 public:
  ReceiveQueue(const Domain& domain, const Endpoint& endpoint, std::uint64_t peers_tag)
      : endpoint_{endpoint}, slots_{domain, Operation::Kind::receive}, peers_tag_{peers_tag} {
    for (std::uint32_t slot = 0; slot < packet_slots; ++slot) unposted_.push(slot);
  }

  [[nodiscard]] std::uint32_t arrived() const noexcept { return arrived_; }
  /// Tells whether the provider has refused a receive, for now.
  [[nodiscard]] bool has_unposted() const noexcept { return !unposted_.empty(); }
  /// While the peer has plenty, credit waits for a packet that goes anyway. One of its own would delay a
  /// reply.
  [[nodiscard]] bool peer_needs_credit() const noexcept {
    return credits_owed_ != 0 && allowed_ - arrived_ <= packet_slots / 2;
  }

  std::uint16_t take_credits() noexcept {
    allowed_ += credits_owed_;
    return static_cast<std::uint16_t>(std::exchange(credits_owed_, 0));
  }

  /// Posts the free receives. Those of consumed packets are posted in batches, and then count as credit. It
  /// may throw.
  void post() {
    while (!unposted_.empty()) {
      const std::uint32_t slot = unposted_.front();
      if (!endpoint_.receive(slots_.bytes(slot), slots_.mr(), slots_.operation(slot))) return;
      unposted_.pop();
    }
    credits_owed_ += std::exchange(credits_unposted_, 0);
  }

  /// Frees a receive that a stranger has filled.
  void discard(std::uint32_t slot) { unposted_.push(slot); }

  /// Returns false if the packet is the peer's, and it had no credit for it.
  bool on_received(std::uint32_t slot, std::size_t length) {
    const auto header = load<PacketHeader>(slots_.bytes(slot).data());
    if (length < sizeof header || length > packet_size || header.tag != peers_tag_) {
      discard(slot);
      return true;
    }
    Packet& packet = window_[header.sequence % packet_slots];
    if (header.sequence - arrived_ >= allowed_ - arrived_ || packet.state != State::missing) return false;
    packet = {State::held, slot, slots_.bytes(slot).subspan(sizeof header, length - sizeof header)};
    return true;
  }

  /// Gives the header of the next packet in order, if that has come.
  std::optional<PacketHeader> take_arrival() noexcept {
    Packet& packet = window_[arrived_ % packet_slots];
    if (packet.state != State::held) return std::nullopt;
    packet.state = State::arrived;
    ++arrived_;
    return load<PacketHeader>(slots_.bytes(packet.slot).data());
  }

  /// Gives what is left of the oldest arrival's records, or null if all arrivals are consumed.
  ConstBytes* records() noexcept {
    return consumed_ != arrived_ ? &window_[consumed_ % packet_slots].records : nullptr;
  }

  void consume() {
    constexpr std::uint32_t batch = packet_slots / 4;
    ++consumed_;
    if (consumed_ % batch != 0) return;
    for (std::uint32_t sequence = consumed_ - batch; sequence != consumed_; ++sequence) {
      Packet& packet = window_[sequence % packet_slots];
      packet.state = State::missing;
      unposted_.push(packet.slot);
    }
    credits_unposted_ += batch;
  }

 private:
  enum class State : std::uint8_t { missing, held, arrived };

  struct Packet {
    State state = State::missing;
    std::uint32_t slot = 0;
    ConstBytes records;
  };

  const Endpoint& endpoint_;
  PacketSlots slots_;
  const std::uint64_t peers_tag_;
  std::array<Packet, packet_slots> window_;
  Fifo<std::uint32_t> unposted_;
  // These three are sequence numbers, which wrap. The peer may use those below `allowed_`.
  std::uint32_t consumed_ = 0;
  std::uint32_t arrived_ = 0;
  std::uint32_t allowed_ = packet_slots;
  std::uint32_t credits_unposted_ = 0;
  std::uint32_t credits_owed_ = 0;
};

/// Fills packets and sends them, each against a receive that the peer is known to have posted. The records of
/// a burst share packets.
class SendQueue {
 public:
  /// A packet leaves this many credits for those of the kinds below it. Otherwise both ends could run out,
  /// and wait for each other.
  enum class Reserve : std::uint8_t { for_records = 8, for_status = 1, for_credit = 0 };

  /// Each packet tells the peer the news of `receives`.
  SendQueue(const Domain& domain, const Endpoint& endpoint, ReceiveQueue& receives, std::uint64_t tag)
      : endpoint_{endpoint}, receives_{receives}, slots_{domain, Operation::Kind::send}, tag_{tag} {}

  [[nodiscard]] bool has_unsent() const noexcept { return sent_ != sealed_; }
  [[nodiscard]] bool has_in_flight() const noexcept { return in_flight_ != 0; }
  /// The peer has said that it has this many packets.
  [[nodiscard]] std::uint32_t acknowledged() const noexcept { return acknowledged_; }
  /// Tells whether the peer has yet to say so of a packet that told it anything.
  [[nodiscard]] bool awaits_acknowledgement() const noexcept { return awaits_acknowledgement_; }

  /// Makes sure that a packet is open, which `flush` will send even if it stays empty.
  bool open(Reserve reserve) noexcept {
    if (open_size_ != 0) return true;
    if (credits_ <= static_cast<std::uint32_t>(reserve) || sizes_[sealed_ % packet_slots] != 0) return false;
    --credits_;
    open_size_ = sizeof(PacketHeader);
    return true;
  }

  [[nodiscard]] bool has_room(std::size_t body_size) const noexcept {
    if (fits(body_size)) return true;
    const std::uint32_t next = sealed_ + (open_size_ != 0 ? 1 : 0);
    return credits_ > static_cast<std::uint32_t>(Reserve::for_records) && sizes_[next % packet_slots] == 0;
  }

  /// The queue must have room for the record.
  template <WireValue Header>
  void add_record(std::uint32_t flags, const Header& header, ConstBytes body) noexcept {
    HEADRACE_ASSERT(has_room(body.size()), "a record is added only when there is room for it");
    if (!fits(body.size())) {
      seal();
      open(Reserve::for_records);
    }
    append(bytes_of(static_cast<std::uint32_t>(body.size()) | flags));
    append(bytes_of(header));
    append(body);
  }

  /// The next packet tells the peer that its oldest chunk has been read.
  void add_release() noexcept { ++released_; }

  /// Ends the open packet, if there is one.
  void seal(PacketKind kind = PacketKind::plain) noexcept {
    if (open_size_ == 0) return;
    const PacketHeader header{tag_, sealed_, receives_.arrived(), receives_.take_credits(), released_, kind};
    store(slots_.bytes(sealed_ % packet_slots).data(), header);
    sizes_[sealed_ % packet_slots] = open_size_;
    ++sealed_;
    if (open_size_ != sizeof header || header.credits != 0 || released_ != 0) {
      awaited_ = sealed_;
      awaits_acknowledgement_ = true;
    }
    open_size_ = 0;
    released_ = 0;
  }

  /// Sends the open packet, and any that the provider refused before. It may throw.
  void flush() {
    if (released_ != 0) open(Reserve::for_status);
    seal();
    if (receives_.peer_needs_credit() && open(Reserve::for_credit)) seal();
    for (; sent_ != sealed_; ++sent_) {
      const std::uint32_t slot = sent_ % packet_slots;
      if (!endpoint_.send(slots_.bytes(slot).first(sizes_[slot]), slots_.mr(), slots_.operation(slot)))
        return;
      ++in_flight_;
    }
  }

  void on_sent(std::uint32_t slot) noexcept {
    HEADRACE_ASSERT(in_flight_ != 0 && sizes_[slot] != 0, "each send completes once");
    sizes_[slot] = 0;
    --in_flight_;
  }

  /// Takes the news in a packet of the peer's. Returns false if it is of packets that were never sent.
  bool on_arrival(const PacketHeader& header) noexcept {
    const std::uint32_t newly_acknowledged = header.arrived - acknowledged_;
    if (newly_acknowledged > sent_ - acknowledged_ || credits_ + header.credits > packet_slots) return false;
    if (awaited_ - acknowledged_ <= newly_acknowledged) awaits_acknowledgement_ = false;
    acknowledged_ = header.arrived;
    credits_ += header.credits;
    return true;
  }

 private:
  void append(ConstBytes bytes) noexcept {
    HEADRACE_ASSERT(open_size_ != 0 && open_size_ + bytes.size() <= packet_size, "the open packet has room");
    copy_bytes(slots_.bytes(sealed_ % packet_slots).data() + open_size_, bytes.data(), bytes.size());
    open_size_ += bytes.size();
  }

  [[nodiscard]] bool fits(std::size_t body_size) const noexcept {
    return open_size_ != 0 && open_size_ + frame_prefix + body_size <= packet_size;
  }

  const Endpoint& endpoint_;
  ReceiveQueue& receives_;
  PacketSlots slots_;
  const std::uint64_t tag_;
  /// A slot is free while its size is zero.
  std::array<std::size_t, packet_slots> sizes_{};
  /// The open packet holds this many bytes. It is zero when none is open.
  std::size_t open_size_ = 0;
  std::uint16_t released_ = 0;
  std::uint32_t credits_ = packet_slots;
  std::uint32_t in_flight_ = 0;
  // These four are sequence numbers, which wrap.
  std::uint32_t acknowledged_ = 0;
  std::uint32_t awaited_ = 0;
  std::uint32_t sent_ = 0;
  std::uint32_t sealed_ = 0;
  bool awaits_acknowledgement_ = false;
};

}  // namespace headrace::detail::fabric
