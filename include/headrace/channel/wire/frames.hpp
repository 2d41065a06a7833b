#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/seam/rail.hpp"

// The frames that the two ends of a channel exchange over its rails. A frame's head holds its type, an
// error code, on a striped channel its number, and one word, whose meaning is given with each type.
namespace headrace::detail {

enum class FrameType : std::uint8_t {
  /// tag; the body is the whole message.
  message = 1,
  /// transfer; the body is an `Announcement`.
  announce,
  /// transfer: it has a destination, so send its chunks.
  grant,
  /// transfer; the body is all of a granted transfer that is too short to be worth a chunk.
  payload,
  /// transfer: the announced send or write is cancelled.
  withdraw,
  /// transfer; the body is a `WindowRange`. Answered by `grant`.
  write,
  /// transfer; the body is a `WindowRange` and the bytes.
  write_inline,
  /// transfer; the body is a `WindowRange`. Answered by chunks.
  read,
  /// transfer: it is complete, or refused with the head's code.
  done,
  /// The bytes of credit returned.
  credit,
  /// transfer: answered by `done`, which shows that all earlier frames have arrived.
  flush,
  /// No messages follow, and no announced send will be granted.
  closing,
  /// The answer to `closing`, once every message has arrived whole.
  drained,
  /// Acknowledge chunks from now on.
  meter,
  /// The most bytes a second to send, or zero; the body is a 64-bit queue boost in thousandths, or zero.
  pace,
  /// The body is a set-up note about a rail, and its text.
  note,

  /// transfer; the body is an `IpcOffer`: in place of chunks, copy from this device memory.
  ipc_offer,
  /// transfer; the body is the reason. Send chunks after all.
  ipc_refused,
  /// transfer: the copy has ended.
  ipc_copied,
  /// transfer: the source still stood when the copy ended, so the copy counts.
  ipc_confirmed,
  /// region: close its mapping.
  ipc_forget,
  /// region: its mapping is closed, and it may be freed.
  ipc_forgotten,

  // These two are about the rail that they come on, and are never numbered.

  /// The bytes that the rail has delivered; the body is an `Acknowledgement`. In place of a number, the
  /// head counts the numbered frames that have arrived on any rail.
  ack,
  /// Acknowledge now.
  probe,
};

struct Acknowledgement {
  std::uint64_t chunks;
  /// Nanoseconds that the node has spent on CPU rails.
  std::uint64_t cpu_rail_time;
};

struct Announcement {
  std::uint64_t tag;
  std::uint64_t size;
};

struct WindowRange {
  std::uint64_t window;
  std::uint64_t offset;
  std::uint64_t size;
};
static_assert(sizeof(WindowRange) <= frame_slack);

struct IpcOffer {
  IpcHandle handle;
  std::uint64_t offset;
  /// The mapping may be kept under this number. Zero: close it before the answer.
  std::uint64_t region;
};

/// The longest body of a `payload` frame.
inline constexpr std::size_t max_short_payload = 64;

constexpr FrameHeader frame_header(FrameType type, std::uint64_t word, Errc code = {}) noexcept {
  return {static_cast<std::uint64_t>(type) | static_cast<std::uint64_t>(code) << 8, word};
}

constexpr FrameHeader with_sequence(FrameHeader head, std::uint32_t sequence) noexcept {
  return {head.control | std::uint64_t{sequence} << 32, head.word};
}

/// On a `read`, whose payload the other end sends.
inline constexpr std::uint64_t urgent_mark = 1U << 16;

/// On a `grant` or a `read`: the destination is device memory.
inline constexpr std::uint64_t device_mark = 1U << 17;

inline FrameHeader marked_for(const Segments& destination, FrameHeader head) noexcept {
  return {destination.on_device() ? head.control | device_mark : head.control, head.word};
}

constexpr std::uint32_t sequence_of(FrameHeader head) noexcept {
  return static_cast<std::uint32_t>(head.control >> 32);
}
constexpr FrameType type_of(FrameHeader head) noexcept { return static_cast<FrameType>(head.control & 0xff); }
constexpr Errc code_of(FrameHeader head) noexcept { return static_cast<Errc>(head.control >> 8 & 0xff); }

/// Nothing unless the body is exactly a `T`.
template <WireValue T>
std::optional<T> body_as(ConstBytes body) noexcept {
  if (body.size() != sizeof(T)) return std::nullopt;
  return load_once<T>(body.data());
}

}  // namespace headrace::detail
