#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/core/random.hpp"

// What crosses a set-up socket: the hellos of admission.hpp, and then notes.
namespace headrace::detail {

inline constexpr std::uint16_t wire_version = 1;

/// Starts every TCP connection to a listener. The magic and the version keep their places for good.
struct Hello {
  enum class Kind : std::uint16_t {
    /// A set-up socket of the channel with this secret. The serial is its address's place in the list.
    path = 1,
    /// The connection is the rail with this serial, of the channel with this secret.
    rail,
    /// The listener's answer. The secret names its node.
    welcome,
    /// As `path`, for a channel that has started: it must not begin a new one.
    rejoin,
    /// The listener's: the secret is to be signed. The dialler's answer to that.
    challenge,
    response,
    /// The listener's last word. The serial is a `KeyFault` or a `Shortage`.
    refusal,
  };

  std::array<char, 8> magic{'h', 'e', 'a', 'd', 'r', 'a', 'c', 'e'};
  std::uint16_t version = wire_version;
  Kind kind = Kind::path;
  std::uint32_t serial = 0;
  Secret secret{};
  /// Of a `path` or a `rejoin`: a fresh number if the dialler has a key, and else zero. Of a `rail`: the
  /// rail's secret. Of a `response` or a `welcome`: a signature.
  Secret proof{};
};

/// Judges the start of a hello, so that a stranger is known by its first wrong byte.
inline Failure check_hello(ConstBytes start) {
  const Hello ours;
  if (!start.empty() &&
      std::memcmp(start.data(), ours.magic.data(), std::min(start.size(), ours.magic.size())) != 0) {
    return {Errc::not_headrace, "it does not speak the headrace protocol"};
  }
  if (start.size() < offsetof(Hello, kind)) return {};
  const auto version = load<std::uint16_t>(&start[offsetof(Hello, version)]);
  if (version == wire_version) return {};
  return {Errc::version_mismatch, "it speaks wire version " + std::to_string(version) +
                                      " and this end version " + std::to_string(wire_version) +
                                      "; use the same release at both ends"};
}

/// Followed by `length` bytes of text.
struct ControlMessage {
  enum class Type : std::uint8_t {
    /// Both ends, first. The words are `Terms`; the text lists the usable transports. The code is 1 for
    /// `ScheduleMode::offload_first`, and the serial is then the CPU budget in millionths.
    terms = 1,
    /// Dialler: prepare this rail, of the transport in the text, on the path in the first word.
    dial,
    /// Acceptor: the text is what the transport needs to reach the rail, and the words are a challenge for
    /// it.
    offer,
    /// Acceptor: its end of the rail is connected.
    rail_up,
    /// Either: the rail cannot be had, and the text says why.
    rail_down,
    /// Dialler: the rail is in service.
    use,
    /// Dialler: the channel is open. The code is 1 if it is striped.
    start,
    /// Either, last: the code and the text say why, and the first word counts the messages that arrived.
    bye,
    /// Both: this end has closed a rail that was in service, and the first word counts the chunks placed.
    fence,
    /// Either: ignored. It is sent for the kernel's acknowledgement.
    knock,
    /// Either: asks for `present`, which shows that the peer polls.
    roll_call,
    present,
  };

  static constexpr std::size_t max_text = 1024;

  Type type = Type::terms;
  std::uint8_t code = 0;
  std::uint16_t length = 0;
  std::uint32_t serial = 0;
  std::array<std::uint64_t, 2> words{};
};

struct ReceivedControlMessage {
  ControlMessage note;
  std::string text;
};

inline void append_control_message(ByteQueue& queue, ControlMessage note, std::string_view text) {
  text = text.substr(0, ControlMessage::max_text);
  note.length = static_cast<std::uint16_t>(text.size());
  queue.append(bytes_of(note));
  queue.append(std::as_bytes(std::span{text}));
}

/// The first note, once all of it is there.
inline std::optional<ReceivedControlMessage> take_control_message(ByteQueue& queue) {
  if (queue.size() < sizeof(ControlMessage)) return std::nullopt;
  const auto note = load<ControlMessage>(queue.content().data());
  if (queue.size() < sizeof note + note.length) return std::nullopt;
  ReceivedControlMessage taken{
      note, {reinterpret_cast<const char*>(queue.content().data()) + sizeof note, note.length}};
  queue.consume(sizeof note + note.length);
  return taken;
}

}  // namespace headrace::detail
