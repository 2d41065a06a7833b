#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/seam/packing.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/domain.hpp"
#include "headrace/transport/rdma/send_queue.hpp"

// A packet is one SEND: a `PacketHeader`, then records. A record is a 32-bit length, 16 bytes of
// `FrameHeader` or `ChunkHeader`, and a body. The length's top bit marks a chunk, whose body is a `Loan`.
namespace headrace::detail::rdma {

inline constexpr std::size_t eager_limit = 4 * kib;
inline constexpr std::size_t slot_size = eager_limit + 128;

inline constexpr std::size_t max_slots = 64;

struct PacketHeader {
  /// Receives that the sender has posted again.
  std::uint16_t credits = 0;
  /// 1 if the sender has finished reading the oldest chunk that it was lent.
  std::uint16_t released = 0;
};

/// A rail's packets, both ways. A packet is sent only against a receive that the peer is known to have
/// posted, and the records of a burst share packets.
class Mailbox {
 public:
  Mailbox(const Domain& domain, ibv_qp* qp, SendQueue& queue, std::size_t slots, std::size_t inline_limit)
      : memory_{Mapping::anonymous(round_up(2 * slots * slot_size, page_size()))},
        mr_{domain.register_memory(memory_.bytes(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING)},
        qp_{qp},
        queue_{queue},
        slots_{slots},
        inline_limit_{inline_limit},
        spent_{slots} {}

  void start(std::size_t peers_receives) noexcept { credits_ = peers_receives_ = peers_receives; }

  /// Whether a record with this body can be added now. It leaves a slot of the queue for a bind.
  bool has_room(std::size_t body) {
    if (filled_ != 0 && filled_ + frame_prefix + body > slot_size) seal();
    return filled_ != 0 ? queue_.room() > 1 : open(1 + peers_receives_ / 4);
  }

  template <WireValue Head>
  void add(std::uint32_t mark, const Head& head, ConstBytes body) noexcept {
    std::byte* const record = outgoing() + filled_;
    store(record, static_cast<std::uint32_t>(body.size()) | mark);
    store(record + 4, head);
    copy_bytes(record + frame_prefix, body.data(), body.size());
    filled_ += frame_prefix + body.size();
  }

  /// Tells the peer that its oldest chunk has been read, and closes the window that it came through.
  bool release(std::optional<std::uint32_t> window) {
    if (filled_ == 0 && !open(1)) return false;
    seal(true, window);
    return true;
  }

  /// Ends the open packet. With `empty_too`, or with credit to return, it sends one even with no records.
  void finish(bool empty_too = false) {
    const bool wanted = owed_ != 0 || empty_too;
    if (filled_ == sizeof(PacketHeader) && !wanted) {
      // It was opened for a chunk that could not be lent after all.
      filled_ = 0;
      ++credits_;
    } else if (filled_ != 0 || (wanted && open(0))) {
      seal();
    }
  }

  void on_sent() noexcept { --sending_; }
  [[nodiscard]] bool sending() const noexcept { return sending_ != 0; }
  [[nodiscard]] bool has_records() const noexcept { return filled_ > sizeof(PacketHeader); }
  [[nodiscard]] bool owes_credit() const noexcept { return owed_ != 0; }

  /// False if the peer returns more than it had.
  bool on_credits(std::size_t count) noexcept { return (credits_ += count) <= peers_receives_; }

  /// Receives complete in the order that they were posted.
  [[nodiscard]] ConstBytes incoming(std::uint64_t id, std::size_t length) const noexcept {
    return {slot(slots_ + (id & ~receive_mark)), length};
  }

  /// The oldest packet has been read. Receives are posted again in batches. Gives an error number.
  int consume() noexcept { return ++spent_ < slots_ / 4 ? 0 : (owed_ += spent_, post_receives()); }

  int post_receives() noexcept {
    std::array<ibv_recv_wr, max_slots> requests;
    std::array<ibv_sge, max_slots> entries;
    for (std::size_t index = 0; index < spent_; ++index) {
      const std::size_t number = posted_++ % slots_;
      entries[index] = {reinterpret_cast<std::uintptr_t>(slot(slots_ + number)), slot_size, mr_->lkey};
      requests[index] = {number | receive_mark, index + 1 < spent_ ? &requests[index + 1] : nullptr,
                         &entries[index], 1};
    }
    spent_ = 0;
    ibv_recv_wr* refused = nullptr;
    return ::ibv_post_recv(qp_, requests.data(), &refused);
  }

 private:
  [[nodiscard]] std::byte* slot(std::size_t index) const noexcept {
    return memory_.data() + index * slot_size;
  }
  [[nodiscard]] std::byte* outgoing() const noexcept { return slot(sealed_ % slots_); }

  /// Leaves `reserve` credits. The last is kept for returning credit, or both ends could run out and wait
  /// for each other. A quarter more is kept for releases, so that a send does not have to wait for a
  /// receiver that has its message and has stopped polling.
  bool open(std::size_t reserve) noexcept {
    if (credits_ <= reserve || sending_ == slots_ || queue_.room() < 2) return false;
    --credits_;
    filled_ = sizeof(PacketHeader);
    return true;
  }

  void seal(bool released = false, std::optional<std::uint32_t> window = {}) {
    store(outgoing(), PacketHeader{static_cast<std::uint16_t>(std::exchange(owed_, 0)), released});
    ibv_send_wr& request =
        queue_.add(window ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND, {}, {outgoing(), filled_}, mr_->lkey);
    request.invalidate_rkey = window.value_or(0);
    if (std::exchange(filled_, 0) <= inline_limit_) request.send_flags = IBV_SEND_INLINE;
    // So that a long burst frees its slots as it goes.
    if (++sealed_ % 16 == 0) request.send_flags |= IBV_SEND_SIGNALED;
    ++sending_;
  }

  Mapping memory_;
  Mr mr_;
  ibv_qp* qp_;
  SendQueue& queue_;
  std::size_t slots_;
  std::size_t inline_limit_;
  std::size_t filled_ = 0;  // of the open packet
  std::uint64_t sealed_ = 0;
  std::size_t sending_ = 0;
  std::size_t credits_ = 0;
  std::size_t peers_receives_ = 0;
  std::uint64_t posted_ = 0;
  std::size_t spent_;  // receives to post again
  std::size_t owed_ = 0;
};

}  // namespace headrace::detail::rdma
