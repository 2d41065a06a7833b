#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "headrace/channel/wire/hello.hpp"
#include "headrace/core/key.hpp"
#include "headrace/memory/block.hpp"

// This file runs the exchange of hellos that opens a set-up socket, with no I/O. With a key, each end signs
// the dialler's hello and the listener's challenge, which each hold a nonce. The dialler signs first, so that
// a stranger without the key gets nothing on which to try guesses.
namespace headrace::detail {

/// Holds what is signed. The purpose keeps one signature from serving as another.
struct Transcript {
  enum class Purpose : std::uint64_t { dialler = 1, listener, rail };

  Purpose purpose{};
  Hello hello;
  Secret challenge{};
  /// This identifies the listener's node.
  Secret identity{};

  /// It throws if the key cannot sign.
  [[nodiscard]] Secret signed_with(const Key& key) const { return Internals::of(key)->sign(bytes_of(*this)); }
};

/// Gives what a rail shows to prove that it is this one of this channel. With a key, it cannot be worked out
/// from what has crossed the set-up socket. It throws if the key cannot sign.
inline Secret rail_secret(const Key& key, const Secret& channel, std::uint32_t serial,
                          const Secret& challenge) {
  if (!key) return {channel[0] ^ challenge[0], channel[1] ^ challenge[1]};
  const Hello hello{.kind = Hello::Kind::rail, .serial = serial, .secret = channel};
  return Transcript{Transcript::Purpose::rail, hello, challenge}.signed_with(key);
}

/// Says why a listener refuses a key, as the serial of its `refusal`.
enum class KeyFault : std::uint32_t { differs = 1, dialler_has_none, listener_has_none };

inline Failure key_failure(KeyFault fault, Role role) {
  if (fault != KeyFault::dialler_has_none && fault != KeyFault::listener_has_none)
    return {Errc::wrong_key, "its key is not this end's; give both ends the same Options::key"};
  return {Errc::wrong_key, (fault == KeyFault::dialler_has_none) == (role == Role::dialler)
                               ? "it has a key and this end has none; give both ends the same Options::key"
                               : "it has no key and this end has one; give both ends the same Options::key"};
}

/// Says what a listener has run out of, as the serial of its `refusal`.
enum class Shortage : std::uint32_t { handshakes = 16, channels, descriptors };

inline Failure shortage_failure(Shortage shortage) {
  const char* const why =
      shortage == Shortage::handshakes
          ? "too many connections were waiting to shake hands with the listener; try again"
      : shortage == Shortage::channels
          ? "too many channels are waiting for the listener to accept them; try again"
          : "the listener's process has no descriptor left; raise its limit with `ulimit -n`";
  return {system_code(ECONNREFUSED), why};
}

/// Says what follows from one hello.
struct AuthStep {
  std::optional<Hello> reply;
  /// With neither of these, another hello is awaited.
  bool admitted = false;
  Failure failure;
};

/// Runs the dialler's side.
class DiallerAuth {
 public:
  DiallerAuth(Key key, const Hello& hello) : key_{std::move(key)}, hello_{hello} {
    if (!key_) return;
    hello_.proof = make_secret();
    hello_.proof[0] |= 1;
  }

  [[nodiscard]] const Hello& hello() const noexcept { return hello_; }

  /// It throws if the key cannot sign.
  AuthStep on_hello(const Hello& received) {
    if (received.kind == Hello::Kind::refusal) {
      const Shortage shortage{received.serial};
      return {{},
              false,
              shortage >= Shortage::handshakes ? shortage_failure(shortage)
                                               : key_failure(KeyFault{received.serial}, Role::dialler)};
    }
    if (received.kind == Hello::Kind::challenge && key_ && !challenge_) {
      challenge_ = received.secret;
      const Transcript own{Transcript::Purpose::dialler, hello_, *challenge_};
      return {Hello{.kind = Hello::Kind::response, .proof = own.signed_with(key_)}, false, {}};
    }
    if (received.kind != Hello::Kind::welcome)
      return {{}, false, {Errc::not_headrace, "it is not a headrace listener"}};
    if (!key_) return {{}, true, {}};
    if (!challenge_) return {{}, false, key_failure(KeyFault::listener_has_none, Role::dialler)};
    const Transcript theirs{Transcript::Purpose::listener, hello_, *challenge_, received.secret};
    if (!same_secret(received.proof, theirs.signed_with(key_)))
      return {{}, false, key_failure(KeyFault::differs, Role::dialler)};
    return {{}, true, {}};
  }

 private:
  Key key_;
  Hello hello_;
  std::optional<Secret> challenge_;
};

/// Runs the listener's side, for one connection. When that is admitted, the reply is its welcome.
class AcceptorAuth {
 public:
  /// Gives the dialler's first hello.
  [[nodiscard]] const Hello& hello() const noexcept { return hello_; }
  [[nodiscard]] bool awaits_response() const noexcept { return challenge_.has_value(); }

  /// It throws if the key cannot sign.
  AuthStep on_hello(const Hello& received, const Key& key, const Secret& identity) {
    Hello welcome{.kind = Hello::Kind::welcome, .secret = identity};
    if (challenge_) {
      const Transcript theirs{Transcript::Purpose::dialler, hello_, *challenge_};
      if (received.kind != Hello::Kind::response || !same_secret(received.proof, theirs.signed_with(key)))
        return refuse(KeyFault::differs);
      welcome.proof =
          Transcript{Transcript::Purpose::listener, hello_, *challenge_, identity}.signed_with(key);
      return {welcome, true, {}};
    }
    hello_ = received;
    const bool dialler_has_key = received.proof != Secret{};
    if (dialler_has_key != static_cast<bool>(key))
      return refuse(key ? KeyFault::dialler_has_none : KeyFault::listener_has_none);
    if (!key) return {welcome, true, {}};
    challenge_ = make_secret();
    return {Hello{.kind = Hello::Kind::challenge, .secret = *challenge_}, false, {}};
  }

 private:
  static AuthStep refuse(KeyFault fault) {
    return {Hello{.kind = Hello::Kind::refusal, .serial = static_cast<std::uint32_t>(fault)}, false,
            key_failure(fault, Role::acceptor)};
  }

  Hello hello_;
  std::optional<Secret> challenge_;
};

}  // namespace headrace::detail
