#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/trace/trace_track.hpp"

namespace headrace::detail {

/// Holds the state of the close handshake, and does no I/O. The end that closes sends `closing` after its
/// last message, and the other answers `drained` once it has them all. There are two machines, because either
/// end may close first, or both at once. Each only ever takes one step forward.
class Shutdown {
 public:
  enum class Local : std::uint8_t {
    open,
    /// The user has called `close`, and some requests have yet to send their first frame.
    flushing,
    closing_sent,
    /// The peer has every message, but transfers may still be running.
    drained,
    /// All transfers are over. The channel ends one round later, when the last acknowledgements have left.
    finishing,
  };

  enum class Peer : std::uint8_t { open, closing_received, drained_sent };

  explicit Shutdown(TraceTrack& trace) noexcept : trace_{trace} {}

  [[nodiscard]] Local local() const noexcept { return local_; }
  [[nodiscard]] Peer peer() const noexcept { return peer_; }
  /// Tells whether either end has begun to close.
  [[nodiscard]] bool has_begun() const noexcept { return local_ != Local::open || peer_ != Peer::open; }

  void on_close_called() noexcept { enter(Local::flushing); }
  void on_closing_sent() noexcept { enter(Local::closing_sent); }
  void on_transfers_ended() noexcept { enter(Local::finishing); }
  void on_drained_sent() noexcept { enter(Peer::drained_sent); }

  // The peer may repeat either of its frames, which changes nothing.

  void on_closing_received() noexcept {
    if (peer_ == Peer::open) enter(Peer::closing_received);
  }

  /// It gives false if this end has not sent `closing`.
  bool on_drained_received() noexcept {
    if (local_ < Local::closing_sent) return false;
    if (local_ == Local::closing_sent) enter(Local::drained);
    return true;
  }

 private:
  void enter(Local next) noexcept {
    HEADRACE_ASSERT(static_cast<int>(next) == static_cast<int>(local_) + 1,
                    "a close takes its steps in order");
    local_ = next;
    constexpr std::array names{"open", "flushing", "closing sent", "drained", "finishing"};
    trace_.instant("local close", {{"state", names[static_cast<std::size_t>(next)]}});
  }

  void enter(Peer next) noexcept {
    HEADRACE_ASSERT(static_cast<int>(next) == static_cast<int>(peer_) + 1,
                    "the peer's close takes its steps in order");
    peer_ = next;
    constexpr std::array names{"open", "closing received", "drained sent"};
    trace_.instant("peer close", {{"state", names[static_cast<std::size_t>(next)]}});
  }

  Local local_ = Local::open;
  Peer peer_ = Peer::open;
  TraceTrack& trace_;
};

}  // namespace headrace::detail
