#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/random.hpp"

namespace headrace::detail {

inline constexpr std::uint16_t wire_version = 1;

/// The dialler is the end that called `connect`, and the acceptor is the end that listened.
enum class Role : std::uint8_t { dialler, acceptor };

/// Starts every TCP connection to a listener. The magic and the version keep their places for good.
struct Hello {
  enum class Kind : std::uint16_t {
    /// Opens a set-up socket of the channel with this secret. The serial is its address's index in the list.
    join = 1,
    /// Says that the connection is the rail with this serial, of the channel with this secret.
    rail,
    /// Admits the dialler. The secret identifies the listener's node.
    welcome,
    /// Does as `join` for a channel that has started, and so must not begin a new one.
    rejoin,
    /// Asks the dialler to sign the secret.
    challenge,
    /// Carries the dialler's signature.
    response,
    /// Turns the dialler away. The serial is a `KeyFault` or a `Shortage`.
    refusal,
  };

  std::array<char, 8> magic{'h', 'e', 'a', 'd', 'r', 'a', 'c', 'e'};
  std::uint16_t version = wire_version;
  Kind kind = Kind::join;
  std::uint32_t serial = 0;
  Secret secret{};
  /// In a `join` or a `rejoin`, this is a nonce if the dialler has a key, and else zero. In a `rail`, it is
  /// the rail's secret. In a `response` or a `welcome`, it is a signature.
  Secret proof{};
};

/// Checks as much of a hello as has arrived, so that a stranger is known by its first wrong byte.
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

}  // namespace headrace::detail
