#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/seam/rail.hpp"

// These are the frames that the two ends of a channel exchange over its rails. A frame's header holds its
// type, an error code, flags, a sequence number on a striped channel, and one word. The word is the number of
// a transfer, unless the type's comment says otherwise. docs/wire-format.md gives the layouts.
namespace headrace::detail {

enum class FrameType : std::uint8_t {
  /// Carries a whole eager message. The word is its tag.
  message = 1,
  /// Starts a rendezvous (RTS). The body is an `Announcement`.
  announce,
  /// Says that the transfer has a destination, so its chunks may be sent (CTS).
  grant,
  /// Carries all of a granted transfer that is too short to be worth a chunk.
  payload,
  /// Cancels an announced send or write.
  withdraw,
  /// Asks to write the `WindowRange` in the body. It is answered by `grant`.
  write,
  /// Carries a `WindowRange` and the bytes to write there.
  write_inline,
  /// Asks to read the `WindowRange` in the body. It is answered by the payload.
  read,
  /// Says that the transfer is complete, or is refused with the header's code. The body of a refusal is the
  /// index of the piece at fault, unless that is zero.
  done,
  /// Returns credit. The word counts its bytes.
  credit,
  /// Asks for a `done`, which shows that all earlier frames have arrived.
  flush,
  /// Says that no message follows, and that no announced send will be granted.
  closing,
  /// Answers `closing`, once every message has arrived whole.
  drained,
  /// Asks the peer to acknowledge chunks from now on. Unless the word is zero, that is only for the sake of
  /// extra connections, and only while fewer chunks than the word says have come on this rail.
  request_acks,
  /// Limits the peer to as many bytes a second as the word says, unless that is zero. The body is a 64-bit
  /// queue boost in thousandths, or zero.
  pace,
  /// Carries a `ControlMessage` about a rail, and its text. Unless the channel is striped, the word is its
  /// number.
  control,

  /// Offers device memory to copy from, in place of chunks. The body is an `IpcOffer`.
  ipc_offer,
  /// Asks for chunks after all. The body is the reason.
  ipc_refused,
  /// Says that the copy has ended.
  ipc_copied,
  /// Says that the source was still valid when the copy ended, so the copy counts.
  ipc_confirmed,
  /// Asks the peer to unmap an allocation. The word is its key.
  ipc_forget,
  /// Says that the allocation is unmapped, and may be freed.
  ipc_forgotten,

  // The next two are about the rail that they come on, and have no sequence number.

  /// The word counts the bytes that the rail has delivered, and the body is an `Acknowledgement`. In place of
  /// a sequence number, the header counts the numbered frames that have arrived on any rail.
  ack,
  /// Asks for an `ack` now.
  probe,

  // Only a peer that names `feature::lists` gets the next four.

  /// Carries `ListRange`s of the next list. The word is the index of the first of them in that list.
  ranges,
  /// These do as `write` and `read`, for the ranges that came before. The body is a `WindowList`.
  write_list,
  read_list,
  /// Says that this end is closing and grants no more sends, though its `closing` waits behind its own.
  stopped_receiving,

  // Only a peer that names `feature::ipc_lists` gets the next two.

  /// Describes an allocation that the transfer's ranges lie in. The body is an `IpcAllocation`.
  ipc_allocation = 32,
  /// Carries `IpcRange`s. Once their sizes add up to the transfer's, they do as an `ipc_offer`.
  ipc_ranges,

  /// Gives the `NicCosts` of the destinations of all later grants and reads, as the word. Only a peer that
  /// names `feature::nics` gets it.
  destination,

  // The rest are about direct windows, and so go only to a peer whose rail has direct access. The word of the
  // first four is the window's key.

  /// Gives the NIC's keys to a window. The body is `DirectKeys` and then `RemoteSegment`s.
  direct_keys = 40,
  /// Takes all the keys to a window back.
  direct_withdraw,
  /// Answers that, once no transfer uses them.
  direct_withdrawn,
  /// Asks the owner to flush its GPU, since a notice follows.
  direct_written,
  /// Carries a `DirectReport`.
  direct_report,
  /// Answers a report that asks for it.
  direct_counted,
  /// Says that every withdrawal behind the signals so far has been sent. The word is the latest signal.
  direct_settled,
};

/// Tells whether a frame is about the rail that it comes on.
constexpr bool is_rail_frame(FrameType type) noexcept {
  return type == FrameType::ack || type == FrameType::probe;
}

struct Acknowledgement {
  std::uint64_t chunks;
  /// This counts the nanoseconds that the node has spent on CPU rails.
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
static_assert(sizeof(WindowRange) <= max_frame_overhead);

struct WindowList {
  std::uint64_t window;
  std::uint64_t pieces;
};

struct IpcOffer {
  IpcHandle handle;
  std::uint64_t offset;
  /// The mapping may be cached under this key. If it is zero, the mapping must be closed before the answer.
  std::uint64_t key;
};

struct IpcAllocation {
  IpcHandle handle;
  std::uint64_t key;
  /// Unless this is zero, the allocation is virtual memory of this size. It then has no handle, and the rail
  /// has passed its descriptor under the key.
  std::uint64_t virtual_size;
  /// If this is zero, the key is for one offer only, and the mapping must be closed before the answer.
  std::uint64_t lasting;
};

struct IpcRange {
  std::uint64_t key;
  std::uint64_t offset;
  std::uint64_t size;
};

/// No transfer has more `IpcRange`s.
inline constexpr std::size_t max_ipc_ranges = std::size_t{1} << 18;

/// No `payload` frame has a longer body.
inline constexpr std::size_t max_short_payload = 64;

/// Marks a `read` as urgent, since it is the other end that sends the payload.
inline constexpr std::uint64_t urgent_flag = 1U << 16;

/// Marks a `grant` or a `read` whose destination is device memory.
inline constexpr std::uint64_t device_flag = 1U << 17;

/// Marks a `grant` with the number of parts of the message that other channels carry. Only an engine does.
constexpr FrameHeader with_further_parts(FrameHeader header, unsigned count) noexcept {
  return {header.control | std::uint64_t{count} << 24, header.word};
}

constexpr unsigned further_parts_of(FrameHeader header) noexcept { return header.control >> 24 & 0xff; }

constexpr FrameHeader frame_header(FrameType type, std::uint64_t word, Errc code = {}) noexcept {
  return {static_cast<std::uint64_t>(type) | static_cast<std::uint64_t>(code) << 8, word};
}

constexpr FrameHeader with_sequence(FrameHeader header, std::uint32_t sequence) noexcept {
  return {header.control | std::uint64_t{sequence} << 32, header.word};
}

/// Makes the header of a `grant` or a `read`, which ask for payload.
inline FrameHeader payload_request(FrameType type, std::uint64_t transfer,
                                   const Segments& destination) noexcept {
  FrameHeader header = frame_header(type, transfer);
  if (destination.on_device()) header.control |= device_flag;
  return header;
}

constexpr FrameType type_of(FrameHeader header) noexcept {
  return static_cast<FrameType>(header.control & 0xff);
}
constexpr Errc code_of(FrameHeader header) noexcept { return static_cast<Errc>(header.control >> 8 & 0xff); }
constexpr std::uint32_t sequence_of(FrameHeader header) noexcept {
  return static_cast<std::uint32_t>(header.control >> 32);
}

/// Gives nothing unless the body is exactly a `T`.
template <WireValue T>
std::optional<T> body_as(ConstBytes body) noexcept {
  if (body.size() != sizeof(T)) return std::nullopt;
  return load_once<T>(body.data());
}

}  // namespace headrace::detail
