// A stream of writes to, or reads from, a window of the listening end's.
//
// The owner of the window sees nothing of a plain stream. Under --verify it has to check or fill each
// message, so the two ends exchange empty messages whose tag holds the message's number:
//
//   write:  the write's notice ---->  the owner checks the slot, and answers   ---->  the slot is reused
//   read:   a request          ---->  the owner fills the slot, and answers    ---->  the slot is read
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "traffic.hpp"

namespace bench {

inline constexpr std::uint64_t first_numbered_tag = 16;

inline hr::Tag tag_of_message(std::uint64_t number) { return {first_numbered_tag + number}; }

/// The side of the transfer that an end holds.
inline Side side_of(End end, Operation operation) {
  return (end == End::connector) == (operation == Operation::write) ? Side::source : Side::destination;
}

inline Slots one_sided_slots(const Setup& setup) {
  const Side side = side_of(setup.end, setup.shape.operation);
  return setup.slots(side, setup.room(side, stream_window(setup.layout(side))));
}

/// Message `n` uses slot `n % count` at both ends, but one end may have had room for fewer slots.
inline std::size_t agree_on_slot_count(Link& link, const Slots& slots) {
  link.send_value(std::uint64_t{slots.count()});
  return std::min<std::size_t>(slots.count(), link.receive_value<std::uint64_t>());
}

/// A direct write ends with a short read behind it, so its window must allow both.
inline hr::Access access_for(const Shape& shape) {
  if (shape.operation == Operation::read) return hr::Access::read;
  return shape.direct != 0 ? hr::Access::read_write : hr::Access::write;
}

/// The listening end.
template <class Channel>
class WindowOwner final : public Traffic {
 public:
  explicit WindowOwner(const Setup& setup)
      : link_{&setup.link},
        channel_{&setup.link.channel<Channel>()},
        operation_{setup.shape.operation},
        slots_{one_sided_slots(setup)},
        window_{channel_->expose(slots_.buffer(), access_for(setup.shape),
                                 setup.shape.direct != 0 ? hr::Exposure::direct : hr::Exposure::served)} {
    // The figures of a served window must not pass for those of a direct one.
    for (const hr::Fallback& fallback : channel_->stats().fallbacks) {
      if (fallback.what == "direct exposure")
        throw std::runtime_error("--direct cannot be had: " + fallback.reason);
    }
  }

  void introduce() override {
    link_->send_value(window_.token().to_bytes());
    slot_count_ = agree_on_slot_count(*link_, slots_);
  }

  void run(Seconds /*duration*/, Progress& /*progress*/) override {
    for (;;) {
      const hr::Result got = channel_->recv(hr::any_tag, std::span<std::byte>{}).wait();
      link_->check(got);
      if (got.tag == signal_tag) return;
      const std::uint64_t number = got.tag.value - first_numbered_tag;
      if (operation_ == Operation::write) {
        slots_.check(number % slot_count_, number);
      } else {
        slots_.fill(number % slot_count_, number);
      }
      link_->check(link_->send(got.tag));
    }
  }

 private:
  Link* link_;
  Channel* channel_;
  Operation operation_;
  Slots slots_;
  std::size_t slot_count_ = 0;
  decltype(std::declval<Channel&>().expose(std::declval<hr::Buffer&>())) window_;
};

/// The connecting end. It counts the messages, since a request ends when its bytes have arrived.
template <class Channel>
class Initiator final : public Traffic {
 public:
  explicit Initiator(const Setup& setup)
      : link_{&setup.link},
        channel_{&setup.link.channel<Channel>()},
        reads_{setup.shape.operation == Operation::read},
        verify_{setup.plan.verify != 0},
        owners_layout_{setup.layout(side_of(End::listener, setup.shape.operation))},
        slots_{one_sided_slots(setup)} {}

  void introduce() override {
    token_ = hr::WindowToken::from_bytes(link_->receive_value<hr::WindowToken::Bytes>());
    slot_count_ = agree_on_slot_count(*link_, slots_);
    std::size_t in_flight = stream_window(slots_.layout());
    if (verify_) in_flight = std::min(in_flight, slot_count_);
    if (verify_ && reads_) {
      // The owner fills one half of these slots while the other half is read.
      fills_ahead_ = in_flight;
      in_flight = (in_flight + 1) / 2;
    }
    requests_.resize(in_flight);
    if (!slots_.scattered()) return;
    for (std::size_t slot = 0; slot < slot_count_; ++slot) lists_.push_back(list_of(slot));
  }

  void run(Seconds duration, Progress& progress) override {
    const std::size_t burst = std::min(batch_of(slots_.layout().size()), requests_.size());
    stalls_ = {};
    const auto end = Clock::now() + duration;
    for (std::size_t ahead = 0; ahead < fills_ahead_; ++ahead) request_fill(posted_ + ahead);
    Clock::time_point now;
    do {
      // No wait comes between the posts of a burst, so the transport can coalesce them.
      while (posted_ - ended_ + burst > requests_.size()) finish_oldest(progress);
      for (std::size_t i = 0; i < burst; ++i) post(progress);
      now = stalls_.mark();
      progress.tick(now);
    } while (now < end);
    for (; ended_ < posted_; stalls_.mark()) finish_oldest(progress);
    for (std::size_t ahead = 0; ahead < fills_ahead_; ++ahead) await_owner(posted_ + ahead, progress);
  }

  std::uint64_t arrivals() const override { return ended_; }
  Seconds longest_stall() const override { return stalls_.longest(); }

 private:
  using Request = RequestOf<Channel>;

  hr::PieceList list_of(std::size_t slot) {
    const std::size_t remote = slots_.offset_of(slot);
    if (!slots_.scattered()) return {hr::ListPiece{slots_.whole(slot), remote}};
    std::vector<hr::ListPiece> list;
    list.reserve(owners_layout_.pieces());
    for (const hr::Slice piece : slots_.pieces(slot))
      list.emplace_back(piece, remote + owners_layout_[list.size()].in_memory);
    return list;
  }

  void post(Progress& progress) {
    const std::size_t slot = posted_ % slot_count_;
    if (verify_ && reads_) await_owner(posted_, progress);
    if (verify_ && !reads_) slots_.fill(slot, posted_);
    requests_[posted_ % requests_.size()] = reads_ ? start_read(slot) : start_write(slot);
    ++posted_;
  }

  Request start_read(std::size_t slot) {
    if (slots_.scattered()) return channel_->read(token_, lists_[slot]);
    return channel_->read(token_, slots_.offset_of(slot), slots_.whole(slot));
  }

  Request start_write(std::size_t slot) {
    if (verify_) {
      return channel_->write(token_, slots_.scattered() ? lists_[slot] : list_of(slot),
                             hr::Notice{tag_of_message(posted_), {}});
    }
    if (slots_.scattered()) return channel_->write(token_, lists_[slot]);
    return channel_->write(token_, slots_.offset_of(slot), slots_.whole(slot));
  }

  void finish_oldest(Progress& progress) {
    const std::uint64_t number = ended_++;
    link_->check(progress.wait(requests_[number % requests_.size()]));
    if (!verify_) return;
    if (reads_) {
      slots_.check(number % slot_count_, number);
      request_fill(number + fills_ahead_);
    } else {
      await_owner(number, progress);
    }
  }

  void request_fill(std::uint64_t number) { link_->check(link_->send(tag_of_message(number))); }

  void await_owner(std::uint64_t number, Progress& progress) {
    Request answer = channel_->recv(tag_of_message(number), std::span<std::byte>{});
    link_->check(progress.wait(answer));
  }

  Link* link_;
  Channel* channel_;
  bool reads_;
  bool verify_;
  Layout owners_layout_;
  Slots slots_;
  hr::WindowToken token_;
  std::size_t slot_count_ = 0;
  /// How many messages the owner is asked to fill beyond the last that was checked.
  std::size_t fills_ahead_ = 0;
  /// One for each slot, if they are scattered. They are made once, as an application would.
  std::vector<hr::PieceList> lists_;
  std::uint64_t posted_ = 0;
  std::uint64_t ended_ = 0;
  StallTimer stalls_;
  std::vector<Request> requests_;
};

}  // namespace bench
