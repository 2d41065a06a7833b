// Traffic that never blocks, so that one thread can keep several flows going. A step fills or checks at most
// one piece of a message.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "link.hpp"
#include "pattern.hpp"
#include "slots.hpp"

namespace bench {

/// True, and the request is emptied, if it has ended or was empty. Throws if it failed.
inline bool settled(Link& link, hr::Request& request) {
  if (!request) return true;
  if (!request.test()) return false;
  link.check(request.wait());
  request = {};
  return true;
}

/// Keeps a window of patterned messages in flight.
class Source {
 public:
  Source(Link& link, const Plan& plan)
      : link_{&link},
        slots_{link.host(), plan, Layout{plan.size}, stream_window(Layout{plan.size}), hr::Memory::host},
        slot_{slots_.next(cursor_)},
        window_(stream_window(slots_.layout())) {}

  void step() {
    hr::Request& request = window_[sent_ % window_.size()];
    if (!settled(*link_, request)) return;
    const std::size_t length = std::min(pattern_piece, slot_.size() - filled_);
    fill_pattern(slot_.bytes().subspan(filled_, length), sent_, filled_);
    filled_ += length;
    if (filled_ != slot_.size()) return;
    request = link_->channel().send(data_tag, slot_);
    slot_ = slots_.next(cursor_);
    filled_ = 0;
    ++sent_;
  }

  bool drained() {
    return std::ranges::all_of(window_, [this](hr::Request& request) { return settled(*link_, request); });
  }

  std::uint64_t sent() const { return sent_; }

 private:
  Link* link_;
  Slots slots_;
  std::size_t cursor_ = 0;
  hr::Slice slot_;
  std::size_t filled_ = 0;
  std::uint64_t sent_ = 0;
  std::vector<hr::Request> window_;
};

/// Receives what a `Source` sends, and checks every byte.
class Sink {
 public:
  Sink(Link& link, const Plan& plan)
      : link_{&link},
        slots_{link.host(), plan, Layout{plan.size}, stream_window(Layout{plan.size}),
               plan.memory == MemoryKind::pinned ? hr::Memory::pinned : hr::Memory::host},
        slot_{slots_.next(check_cursor_)},
        window_(stream_window(slots_.layout())) {
    for (hr::Request& request : window_) request = post();
  }

  void step() {
    hr::Request& request = window_[received_ % window_.size()];
    if (!settled(*link_, request)) return;
    // A short message fails too, on what its slot held before.
    const std::size_t length = std::min(pattern_piece, slot_.size() - checked_);
    check_pattern(slot_.bytes().subspan(checked_, length), received_, checked_);
    checked_ += length;
    if (checked_ != slot_.size()) return;
    request = post();
    slot_ = slots_.next(check_cursor_);
    checked_ = 0;
    ++received_;
  }

  std::uint64_t received() const { return received_; }

 private:
  hr::Request post() { return link_->channel().recv(data_tag, slots_.next(post_cursor_)); }

  Link* link_;
  Slots slots_;
  std::size_t post_cursor_ = 0;
  std::size_t check_cursor_ = 0;
  hr::Slice slot_;
  std::size_t checked_ = 0;
  std::uint64_t received_ = 0;
  std::vector<hr::Request> window_;
};

/// Small values under one tag, in both directions.
template <class Value>
class Mailbox {
 public:
  Mailbox(Link& link, hr::Tag tag) : link_{&link}, tag_{tag} {}
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  /// This one may block, though only when the channel has no room for a small message.
  void send(const Value& value, hr::Priority priority = hr::Priority::bulk) {
    link_->check(
        link_->channel().send(tag_, std::as_bytes(std::span<const Value>{&value, 1}), priority).wait());
  }

  std::optional<Value> take() {
    if (!request_)
      request_ = link_->channel().recv(tag_, std::as_writable_bytes(std::span<Value>{&value_, 1}));
    return settled(*link_, request_) ? std::optional{value_} : std::nullopt;
  }

 private:
  Link* link_;
  hr::Tag tag_;
  Value value_{};
  hr::Request request_;
};

}  // namespace bench
