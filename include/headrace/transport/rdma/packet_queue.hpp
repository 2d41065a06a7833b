#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/seam/staging_ring.hpp"
#include "headrace/transport/rdma/protection_domain.hpp"
#include "headrace/transport/rdma/queue_pair.hpp"
#include "headrace/transport/rdma/records.hpp"

namespace headrace::detail::rdma {

inline constexpr std::size_t max_slots = 64;

/// Owns a rail's packet buffers in both directions, and its credits. A packet is sent only against a receive
/// that the peer is known to have posted. The records of a burst share packets.
class PacketQueue {
 public:
  /// The send queue must keep room for `slots` SENDs.
  PacketQueue(const ProtectionDomain& domain, QueuePair& control, std::size_t slots)
      : memory_{map_for_nic(2 * slots * slot_size)},
        mr_{domain.register_memory(memory_.bytes(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING)},
        qp_{control.get()},
        send_queue_{control.sends()},
        slots_{slots},
        inline_limit_{control.max_inline()},
        receives_to_post_{slots} {}

  void start(std::size_t peer_receives) noexcept {
    peer_receives_ = peer_receives;
    credits_ = peer_receives;
  }

  /// Makes sure that the open packet has room for records of this size in all, or returns false.
  bool make_room(std::size_t size) {
    if (has_open_packet() && open_size_ + size > slot_size) send_packet();
    return has_open_packet() || open_packet(1 + peer_receives_ / 4);
  }

  /// Returns the record's body, for the caller to fill.
  template <WireValue Header>
  std::byte* add_record(std::uint32_t flags, const Header& header, std::size_t body_size) noexcept {
    HEADRACE_ASSERT(has_open_packet() && open_size_ + frame_prefix + body_size <= slot_size,
                    "a record is added only to an open packet that has room for it");
    std::byte* const record = slot(send_slot_) + open_size_;
    store(record, static_cast<std::uint32_t>(body_size) | flags);
    store(record + 4, header);
    open_size_ += frame_prefix + body_size;
    open_has_frame_ |= (flags & chunk_flag) == 0;
    return record + frame_prefix;
  }

  /// The next packet tells the peer that its oldest chunk has been read.
  void add_release() noexcept { ++owed_.released; }

  /// Sends the open packet. With releases or credit to return, it sends one even if that has no records.
  void flush() {
    if (!has_open_packet() && owed_.credits != 0) open_packet(0);
    if (!has_open_packet() && owed_.released != 0) open_packet(1);
    if (has_open_packet()) send_packet();
  }

  /// Sends the last packet, if it can.
  void close() {
    owed_.closing = 1;
    if (has_open_packet() || open_packet(0)) send_packet();
  }

  /// This counts only the packets that a closing rail waits for. Credit and loans are of no use after it.
  [[nodiscard]] bool has_sends_in_flight() const noexcept {
    return !send_queue_.has_completed(last_send_end_);
  }
  [[nodiscard]] bool has_packet_to_send() const noexcept {
    return has_open_packet() || owed_.credits != 0 || owed_.released != 0;
  }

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
    owed_.credits = static_cast<std::uint8_t>(owed_.credits + receives_to_post_);
    return post_receives();
  }

  /// Returns an error number, or zero.
  int post_receives() noexcept {
    HEADRACE_ASSERT(receives_to_post_ != 0 && receives_to_post_ <= slots_, "only free slots are posted");
    std::array<ibv_recv_wr, max_slots> requests;
    std::array<ibv_sge, max_slots> entries;
    for (std::size_t index = 0; index < receives_to_post_; ++index) {
      ibv_recv_wr* const next = index + 1 < receives_to_post_ ? &requests[index + 1] : nullptr;
      entries[index] = {reinterpret_cast<std::uintptr_t>(slot(slots_ + receive_slot_)), slot_size, mr_->lkey};
      requests[index] = {receive_slot_ | receive_id_flag, next, &entries[index], 1};
      receive_slot_ = slot_after(receive_slot_);
    }
    receives_to_post_ = 0;
    ibv_recv_wr* bad_request = nullptr;
    return ::ibv_post_recv(qp_, requests.data(), &bad_request);
  }

 private:
  /// The first `slots_` slots are for sending, and as many again follow for receiving.
  [[nodiscard]] std::byte* slot(std::size_t index) const noexcept {
    return memory_.data() + index * slot_size;
  }
  [[nodiscard]] std::size_t slot_after(std::size_t index) const noexcept {
    return index + 1 == slots_ ? 0 : index + 1;
  }
  [[nodiscard]] bool has_open_packet() const noexcept { return open_size_ != 0; }

  /// Fails unless `reserved` credits would be left. The last credit is kept for returning credit, or both
  /// ends could run out and wait for each other. A quarter more is kept for releases, so that a send does not
  /// have to wait for a receiver that has its message and has stopped polling.
  bool open_packet(std::size_t reserved) noexcept {
    if (credits_ <= reserved || !send_queue_.has_completed(slot_free_after_[send_slot_])) return false;
    --credits_;
    open_size_ = sizeof(PacketHeader);
    return true;
  }

  /// Adds the open packet to the send queue.
  void send_packet() {
    HEADRACE_ASSERT(has_open_packet(), "a packet holds a credit and a free slot");
    store(slot(send_slot_), owed_);
    const bool awaited = open_has_frame_ || owed_.released != 0 || owed_.closing != 0;
    owed_ = {};
    open_has_frame_ = false;
    ibv_send_wr& request = send_queue_.add(IBV_WR_SEND, {slot(send_slot_), open_size_}, mr_->lkey);
    if (open_size_ <= inline_limit_) request.send_flags = IBV_SEND_INLINE;
    open_size_ = 0;
    if (awaited) last_send_end_ = send_queue_.added();
    slot_free_after_[send_slot_] = send_queue_.added();
    send_slot_ = slot_after(send_slot_);
    // Some are signalled, so that a long burst frees its slots as it goes.
    if (send_slot_ % 16 == 0) request.send_flags |= IBV_SEND_SIGNALED;
  }

  Mapping memory_;
  Mr mr_;
  ibv_qp* qp_;
  SendQueue& send_queue_;
  std::size_t slots_;
  std::size_t inline_limit_;
  /// The open packet holds this many bytes. It is zero when none is open.
  std::size_t open_size_ = 0;
  bool open_has_frame_ = false;
  /// The next packet's header says this.
  PacketHeader owed_;
  std::size_t send_slot_ = 0;
  std::size_t receive_slot_ = 0;
  std::size_t credits_ = 0;
  std::size_t peer_receives_ = 0;
  std::size_t receives_to_post_;
  /// These count the send queue's requests, up to the last awaited SEND and up to each slot's.
  std::uint64_t last_send_end_ = 0;
  std::array<std::uint64_t, max_slots> slot_free_after_{};
};

}  // namespace headrace::detail::rdma
