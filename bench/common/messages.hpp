// The two halves of a flow of tagged messages, on the channel of a node or of an engine. What runs per
// message is inline: the tools' own cost has to be small beside a 30 ns message.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "traffic.hpp"

namespace bench {

template <class Channel>
class Outbox {
 public:
  Outbox(const Setup& setup, std::size_t in_flight)
      : link_{&setup.link},
        channel_{&setup.link.channel<Channel>()},
        slots_{setup.slots(Side::source, in_flight)},
        verify_{setup.plan.verify != 0},
        burst_{std::min(batch_of(setup.plan.size), in_flight)},
        window_(in_flight / burst_ * burst_) {}

  /// Sends one message and waits until its source is free.
  void send() { link_->check(post().wait()); }

  /// Keeps the window of sends full for `duration`, and waits for the last of them.
  void stream(Seconds duration, Progress& progress) {
    const auto settle = [&](std::span<Request> sends) {
      for (Request& request : sends) {
        if (request) link_->check(progress.wait(request));
      }
    };

    auto now = Clock::now();
    const auto end = now + duration;
    std::size_t first = 0;
    do {
      // No wait comes between the posts of a burst, so the transport can coalesce them.
      const auto burst = std::span{window_}.subspan(first, burst_);
      settle(burst);
      for (Request& request : burst) request = post();
      first = first + burst_ == window_.size() ? 0 : first + burst_;
      now = Clock::now();
      progress.tick(now);
    } while (now < end);
    settle(window_);
  }

 private:
  using Request = RequestOf<Channel>;

  [[gnu::always_inline]] Request post() {
    const std::size_t slot = slots_.advance(cursor_);
    if (verify_) slots_.fill(slot, sent_++);
    if (slots_.scattered()) [[unlikely]]
      return post_pieces(slot);
    return channel_->send(data_tag, slots_.whole(slot));
  }

  [[gnu::noinline]] Request post_pieces(std::size_t slot) {
    return channel_->send(data_tag, slots_.pieces(slot));
  }

  Link* link_;
  Channel* channel_;
  Slots slots_;
  bool verify_;
  std::size_t burst_;
  std::size_t cursor_ = 0;
  std::uint64_t sent_ = 0;
  std::vector<Request> window_;
};

/// Keeps receives posted ahead of their messages. They take any tag, so that the signal which ends a phase
/// arrives in line behind the last message.
template <class Channel>
class Inbox {
 public:
  Inbox(const Setup& setup, std::size_t in_flight)
      : link_{&setup.link},
        channel_{&setup.link.channel<Channel>()},
        size_{setup.plan.size},
        verify_{setup.plan.verify != 0},
        in_flight_{setup.room(Side::destination, in_flight)},
        slots_{setup.slots(Side::destination, in_flight_)},
        window_(in_flight_) {}

  void open() {
    check_cursor_ = post_cursor_;
    for (std::size_t i = 0; i < in_flight_; ++i) repost();
  }

  /// Cancels the receives that no message matched.
  void close() {
    for (Request& request : window_) request = {};
  }

  /// Waits for the next message and checks it. False if the peer signalled instead.
  [[gnu::always_inline]] bool take() {
    const hr::Result got = window_[oldest_].wait();
    link_->check(got);
    if (got.tag != data_tag) return false;
    if (got.size != size_) [[unlikely]]
      fail_size(got.size);
    if (verify_) slots_.check(slots_.advance(check_cursor_), received_);
    ++received_;
    return true;
  }

  /// Replaces the receive that `take` used. It is a call of its own so that a reply can go first.
  [[gnu::always_inline]] void repost() {
    const std::size_t slot = slots_.advance(post_cursor_);
    if (slots_.scattered()) [[unlikely]] {
      repost_pieces(slot);
    } else {
      window_[oldest_] = channel_->recv(hr::any_tag, slots_.whole(slot));
    }
    if (++oldest_ == in_flight_) oldest_ = 0;
  }

  /// Takes messages until the peer signals. Gives the longest gap between two batches of them.
  Seconds drain() {
    const std::size_t batch = batch_of(size_);
    StallTimer stalls;
    for (bool more = true; more; stalls.mark()) {
      for (std::size_t i = 0; i < batch; ++i) {
        more = take();
        if (!more) break;
        repost();
      }
    }
    return stalls.longest();
  }

  std::uint64_t received() const { return received_; }

 private:
  using Request = RequestOf<Channel>;

  [[gnu::noinline]] void repost_pieces(std::size_t slot) {
    window_[oldest_] = channel_->recv(hr::any_tag, slots_.pieces(slot));
  }

  [[noreturn, gnu::cold]] void fail_size(std::size_t size) const {
    throw std::runtime_error("message " + std::to_string(received_) + " has " + std::to_string(size) +
                             " bytes instead of " + std::to_string(size_));
  }

  Link* link_;
  Channel* channel_;
  std::size_t size_;
  bool verify_;
  std::size_t in_flight_;
  Slots slots_;
  std::size_t post_cursor_ = 0;
  std::size_t check_cursor_ = 0;
  std::uint64_t received_ = 0;
  std::size_t oldest_ = 0;
  std::vector<Request> window_;
};

}  // namespace bench
