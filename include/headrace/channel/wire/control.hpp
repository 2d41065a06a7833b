#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "headrace/core/bytes.hpp"
#include "headrace/core/fifo.hpp"

// Control messages follow the hellos on a set-up socket. Once the channel runs, those about rails go in
// frames.
namespace headrace::detail {

/// Holds the limits that an end sets for its peer.
struct Terms {
  std::uint64_t max_unread_bytes = 0;
  std::uint64_t max_announcements = 0;
  /// The end names `feature::lists`.
  bool takes_lists = false;
  /// The end names `feature::ipc_lists`.
  bool takes_ipc_lists = false;
};

/// These join the transports in the text of `terms`. A peer ignores those that it does not know.
namespace feature {
/// This end takes `copy`, and waits for a reset set-up socket to be replaced.
inline constexpr std::string_view resume = "+resume";
/// This end has `Options::reconnect`.
inline constexpr std::string_view reconnect = "+reconnect";
/// The set-up socket's address at this end follows.
inline constexpr std::string_view address = "+address=";
/// This end takes extra connections. Its `TcpOptions::connections` follows.
inline constexpr std::string_view connections = "+connections=";
/// This end takes `ranges`, `write_list`, `read_list` and `stopped_receiving`.
inline constexpr std::string_view lists = "+lists";
/// This end takes `ipc_allocation` and `ipc_ranges`. Only an end that can share memory names it.
inline constexpr std::string_view ipc_lists = "+ipc_lists";
/// This end takes `dial_pair`, `want_pair`, `on_nic` and `destination`. One transport's NICs follow.
inline constexpr std::string_view nics = "+nics=";
}  // namespace feature

/// It is followed by `length` bytes of text. In a message about a rail, the serial is that rail's.
struct ControlMessage {
  enum class Type : std::uint8_t {
    /// Each end sends this first. The words are its `Terms`, and the text lists its usable transports. The
    /// code is 1 for `ScheduleMode::offload_first`, and the serial is then the CPU budget in millionths.
    terms = 1,
    /// The dialler asks for a rail of the transport in the text, to the address whose index is the first
    /// word. The second word is the index of the connection, which is zero but for an extra one. The code is
    /// the version of the transport's wire format, less one.
    dial,
    /// The acceptor answers with what the transport needs to reach the rail. The words are a challenge, and
    /// the code is as in `dial`.
    offer,
    /// The acceptor says that its end of the rail is connected.
    rail_up,
    /// Either end says that the rail cannot be had, and why.
    rail_down,
    /// The dialler puts the rail into service.
    use,
    /// The dialler opens the channel. The code is 1 if it is striped.
    start,
    /// Either end sends this last. The code and the text say why, and the first word counts the messages that
    /// arrived.
    bye,
    /// Each end says that it has closed a rail that was in service. The first word counts the chunks placed.
    fence,
    /// The peer ignores this. It is sent for the kernel's acknowledgement.
    keepalive,
    /// Either end asks for a `pong`, which shows that the peer polls.
    ping,
    pong,
    /// The next message is a copy of one that went as a frame. The first word is its number. On a channel
    /// that is not striped, the second counts the peer's messages that have arrived.
    copy,
    /// The acceptor says how many connections it wants to each address, in the first word.
    connections,
    /// The dialler sends no more on an extra connection. The acceptor fences it once its own chunks are over.
    retire,
    /// The dialler gives what the transport needs to finish the rail at the acceptor, if it needs anything.
    answer,
    /// This does as `dial`, for a rail between the two NICs in the second word.
    dial_pair,
    /// The acceptor would like a rail between the two NICs in the first word.
    want_pair,
    /// Either end says which of its NICs the rail is on, in the first word.
    on_nic,
  };

  static constexpr std::size_t max_text = 1024;

  Type type = Type::terms;
  std::uint8_t code = 0;
  std::uint16_t length = 0;
  std::uint32_t serial = 0;
  std::array<std::uint64_t, 2> words{};
};

struct ReceivedControlMessage {
  ControlMessage message;
  std::string text;
};

inline void append_control_message(ByteQueue& queue, ControlMessage message, std::string_view text) {
  text = text.substr(0, ControlMessage::max_text);
  message.length = static_cast<std::uint16_t>(text.size());
  queue.append(bytes_of(message));
  queue.append(std::as_bytes(std::span{text}));
}

/// Takes the first message, once all of it is there.
inline std::optional<ReceivedControlMessage> take_control_message(ByteQueue& queue) {
  if (queue.size() < sizeof(ControlMessage)) return std::nullopt;
  const auto message = load<ControlMessage>(queue.content().data());
  if (queue.size() < sizeof message + message.length) return std::nullopt;
  const char* const text = reinterpret_cast<const char*>(queue.content().data()) + sizeof message;
  ReceivedControlMessage taken{message, {text, message.length}};
  queue.consume(sizeof message + message.length);
  return taken;
}

}  // namespace headrace::detail
