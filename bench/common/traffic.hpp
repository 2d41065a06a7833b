// The two halves of a flow of equal messages. All their memory is taken when they are made, and what runs
// per message is inline: the tools' own cost has to be small beside a 30 ns message.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "link.hpp"
#include "pattern.hpp"
#include "progress.hpp"
#include "settings.hpp"

namespace bench {

/// What the connecting end asks for at one size. It crosses the wire, so every field is a plain number.
struct Plan {
  std::uint64_t size = 0;
  std::uint64_t working_set = 0;
  MemoryKind memory = MemoryKind::host;
  std::uint64_t verify = 0;
};

/// A buffer cut into places for messages: one, or enough for the working set, and under --verify one for
/// each message in flight.
class Slots {
 public:
  Slots() = default;
  Slots(hr::AnyNode& node, const Plan& plan, std::size_t in_flight, hr::Memory memory);

  /// The slot at `cursor`, which starts from 0 and is moved on to the next.
  hr::Slice next(std::size_t& cursor) {
    const std::size_t offset = cursor;
    cursor = offset == last_ ? 0 : offset + stride_;
    return buffer_.slice(offset, size_);
  }

 private:
  std::size_t size_ = 0;
  std::size_t stride_ = 0;
  std::size_t last_ = 0;
  hr::Buffer buffer_;
};

class Outbox {
 public:
  Outbox() = default;
  Outbox(Link& link, const Plan& plan, std::size_t in_flight, hr::Memory memory);

  /// Sends one message and waits until its source is free.
  void send() { link_->check(post().wait()); }

  /// Keeps the window of sends full for `duration`, and waits for the last of them.
  void stream(Seconds duration);

  /// Later streams show their progress.
  void watch(Progress progress) { progress_ = std::move(progress); }

 private:
  void fill(hr::Slice message);

  hr::Request post() {
    const hr::Slice slot = slots_.next(cursor_);
    if (verify_) fill(slot);
    return link_->channel().send(data_tag, slot);
  }

  Link* link_ = nullptr;
  bool verify_ = false;
  std::size_t burst_ = 0;
  Slots slots_;
  std::size_t cursor_ = 0;
  std::uint64_t sent_ = 0;
  Progress progress_;
  std::vector<hr::Request> window_;
};

/// Keeps receives posted ahead of their messages. They take any tag, so that the signal which ends a phase
/// arrives in line behind the last message.
class Inbox {
 public:
  Inbox() = default;
  Inbox(Link& link, const Plan& plan, std::size_t in_flight, hr::Memory memory);

  void open();
  /// Cancels the receives that no message matched.
  void close();

  /// Waits for the next message and checks it. False if the peer signalled instead.
  bool take() {
    const hr::Result got = window_[oldest_].wait();
    link_->check(got);
    if (got.tag != data_tag) return false;
    if (got.size != size_) [[unlikely]]
      fail_size(got.size);
    if (verify_) check(slots_.next(check_cursor_));
    ++received_;
    return true;
  }

  /// Replaces the receive that `take` used. It is a call of its own so that a reply can go first.
  void repost() {
    window_[oldest_] = link_->channel().recv(hr::any_tag, slots_.next(post_cursor_));
    if (++oldest_ == window_.size()) oldest_ = 0;
  }

  /// Takes messages until the peer signals. Gives the longest gap between two completed messages. Small ones
  /// are timed by the batch, which can only overstate it.
  Seconds drain();

  std::uint64_t received() const { return received_; }

 private:
  void check(hr::ConstSlice message);
  [[noreturn]] void fail_size(std::size_t size) const;

  Link* link_ = nullptr;
  std::size_t size_ = 0;
  bool verify_ = false;
  std::size_t in_flight_ = 0;
  Slots slots_;
  std::size_t post_cursor_ = 0;
  std::size_t check_cursor_ = 0;
  std::uint64_t received_ = 0;
  std::size_t oldest_ = 0;
  std::vector<hr::Request> window_;
};

inline Seconds warm_up_for(Seconds measured) { return std::min(measured / 5, Seconds{0.5}); }

/// How many messages of `size` a stream keeps in flight.
std::size_t stream_window(std::size_t size);

}  // namespace bench
