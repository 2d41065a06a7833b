#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/core/assert.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/protection_domain.hpp"
#include "headrace/transport/rdma/send_queue.hpp"

// A packet is one SEND, which holds a `PacketHeader` and then records. A record has a 32-bit length, 16 bytes
// of `FrameHeader` or `ChunkHeader`, and a body. The length's top bit marks a chunk, whose body is a
// `ReadDescriptor`.
namespace headrace::detail::rdma {

inline constexpr std::size_t eager_limit = 4 * kib;
inline constexpr std::size_t slot_size = eager_limit + 128;

inline constexpr std::size_t max_slots = 64;

struct PacketHeader {
  /// The sender has posted this many receives again.
  std::uint16_t credits = 0;
  /// This is 1 if the sender has finished reading the oldest chunk that it was told of.
  std::uint16_t released = 0;
};

/// Owns a rail's packet buffers in both directions, and its credits. A packet is sent only against a receive
/// that the peer is known to have posted. The records of a burst share packets.
class PacketQueue {
 public:
  PacketQueue(const ProtectionDomain& domain, ibv_qp* qp, SendQueue& send_queue, std::size_t slots,
              std::size_t inline_limit)
      : memory_{Mapping::anonymous(round_up(2 * slots * slot_size, page_size()))},
        mr_{domain.register_memory(memory_.bytes(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING)},
        qp_{qp},
        send_queue_{send_queue},
        slots_{slots},
        inline_limit_{inline_limit},
        receives_to_post_{slots} {}

  void start(std::size_t peer_receives) noexcept {
    peer_receives_ = peer_receives;
    credits_ = peer_receives;
  }

  /// Makes sure that the open packet has room for a record with this body, or returns false. It leaves a slot
  /// of the send queue free for a bind.
  bool make_room(std::size_t body_size) {
    if (has_open_packet() && open_size_ + frame_prefix + body_size > slot_size) send_packet();
    if (has_open_packet()) return send_queue_.room() > 1;
    return open_packet(1 + peer_receives_ / 4);
  }

  template <WireValue Header>
  void add_record(std::uint32_t flags, const Header& header, ConstBytes body) noexcept {
    HEADRACE_ASSERT(has_open_packet() && open_size_ + frame_prefix + body.size() <= slot_size,
                    "a record is added only to an open packet that has room for it");
    std::byte* const record = send_slot() + open_size_;
    store(record, static_cast<std::uint32_t>(body.size()) | flags);
    store(record + 4, header);
    copy_bytes(record + frame_prefix, body.data(), body.size());
    open_size_ += frame_prefix + body.size();
  }

  /// Tells the peer that its oldest chunk has been read, and invalidates the window that it came through.
  /// Returns false if no packet can be sent now.
  bool send_release(std::optional<std::uint32_t> window_key) {
    if (!has_open_packet() && !open_packet(1)) return false;
    send_packet(true, window_key);
    return true;
  }

  /// Ends the open packet. With `even_if_empty`, or with credit to return, it sends one that has no records.
  void flush(bool even_if_empty = false) {
    const bool must_send = owes_credit() || even_if_empty;
    if (open_size_ == sizeof(PacketHeader) && !must_send) {
      // It was opened for a chunk that could not be posted after all.
      open_size_ = 0;
      ++credits_;
      return;
    }
    if (!has_open_packet() && must_send) open_packet(0);
    if (has_open_packet()) send_packet();
  }

  void on_send_complete() noexcept {
    HEADRACE_ASSERT(sends_in_flight_ != 0, "each SEND completes once");
    --sends_in_flight_;
  }

  [[nodiscard]] bool has_sends_in_flight() const noexcept { return sends_in_flight_ != 0; }
  [[nodiscard]] bool has_unsent_records() const noexcept { return open_size_ > sizeof(PacketHeader); }
  [[nodiscard]] bool owes_credit() const noexcept { return credits_owed_ != 0; }

  /// Returns false if the peer returns more credit than it had.
  bool add_credits(std::size_t count) noexcept {
    credits_ += count;
    return credits_ <= peer_receives_;
  }

  /// Returns the packet of a completed receive. Receives complete in the order that they were posted.
  [[nodiscard]] ConstBytes received_packet(std::uint64_t wr_id, std::size_t length) const noexcept {
    return {slot(slots_ + (wr_id & ~receive_id_flag)), length};
  }

  /// Frees the oldest received packet. Receives are posted again in batches. Returns an error number, or
  /// zero.
  int on_packet_consumed() noexcept {
    ++receives_to_post_;
    if (receives_to_post_ < slots_ / 4) return 0;
    credits_owed_ += receives_to_post_;
    return post_receives();
  }

  /// Returns an error number, or zero.
  int post_receives() noexcept {
    HEADRACE_ASSERT(receives_to_post_ != 0 && receives_to_post_ <= slots_, "only free slots are posted");
    std::array<ibv_recv_wr, max_slots> requests;
    std::array<ibv_sge, max_slots> entries;
    for (std::size_t index = 0; index < receives_to_post_; ++index) {
      const std::size_t number = (receives_posted_ + index) % slots_;
      ibv_recv_wr* const next = index + 1 < receives_to_post_ ? &requests[index + 1] : nullptr;
      entries[index] = {reinterpret_cast<std::uintptr_t>(slot(slots_ + number)), slot_size, mr_->lkey};
      requests[index] = {number | receive_id_flag, next, &entries[index], 1};
    }
    receives_posted_ += receives_to_post_;
    receives_to_post_ = 0;
    ibv_recv_wr* bad_request = nullptr;
    return ::ibv_post_recv(qp_, requests.data(), &bad_request);
  }

 private:
  /// The first `slots_` slots are for sending, and as many again follow for receiving.
  [[nodiscard]] std::byte* slot(std::size_t index) const noexcept {
    return memory_.data() + index * slot_size;
  }
  [[nodiscard]] std::byte* send_slot() const noexcept { return slot(packets_sent_ % slots_); }
  [[nodiscard]] bool has_open_packet() const noexcept { return open_size_ != 0; }

  /// Fails unless `reserved` credits would be left. The last credit is kept for returning credit, or both
  /// ends could run out and wait for each other. A quarter more is kept for releases, so that a send does not
  /// have to wait for a receiver that has its message and has stopped polling.
  bool open_packet(std::size_t reserved) noexcept {
    if (credits_ <= reserved || sends_in_flight_ == slots_ || send_queue_.room() < 2) return false;
    --credits_;
    open_size_ = sizeof(PacketHeader);
    return true;
  }

  /// Adds the open packet to the send queue.
  void send_packet(bool released = false, std::optional<std::uint32_t> window_key = {}) {
    HEADRACE_ASSERT(has_open_packet() && sends_in_flight_ < slots_,
                    "a packet holds a credit and a free slot");
    store(send_slot(), PacketHeader{static_cast<std::uint16_t>(credits_owed_), released});
    credits_owed_ = 0;
    ibv_send_wr& request = send_queue_.add(window_key ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND, {},
                                           {send_slot(), open_size_}, mr_->lkey);
    request.invalidate_rkey = window_key.value_or(0);
    if (open_size_ <= inline_limit_) request.send_flags = IBV_SEND_INLINE;
    open_size_ = 0;
    ++packets_sent_;
    ++sends_in_flight_;
    // Some are signalled, so that a long burst frees its slots as it goes.
    if (packets_sent_ % 16 == 0) request.send_flags |= IBV_SEND_SIGNALED;
  }

  Mapping memory_;
  Mr mr_;
  ibv_qp* qp_;
  SendQueue& send_queue_;
  std::size_t slots_;
  std::size_t inline_limit_;
  /// The open packet holds this many bytes. It is zero when none is open.
  std::size_t open_size_ = 0;
  std::uint64_t packets_sent_ = 0;
  std::size_t sends_in_flight_ = 0;
  std::size_t credits_ = 0;
  std::size_t peer_receives_ = 0;
  std::uint64_t receives_posted_ = 0;
  std::size_t receives_to_post_;
  std::size_t credits_owed_ = 0;
};

}  // namespace headrace::detail::rdma
