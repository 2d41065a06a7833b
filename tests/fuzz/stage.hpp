#pragma once

#include <headrace/channel/impl/listener_impl.hpp>

#include "fuzz/puppet.hpp"

// A node in virtual time, and the loopback sockets from which a target plays its peer.
namespace fuzz {

// Closing it resets the connection, so that no port is left waiting.
inline in::Fd abrupt(in::Fd socket) {
  if (socket) in::set_option(socket, SOL_SOCKET, SO_LINGER, linger{1, 0});
  return socket;
}

inline in::Fd listen_on_loopback() { return in::listen_tcp(in::resolve({"127.0.0.1", 0}).front()); }

inline in::Fd call(const hr::Listener& listener) {
  return abrupt(in::dial_tcp(in::resolve(in::parse_endpoint(listener.address())).front(), {}));
}

inline void send_text(const in::Fd& socket, std::string_view bytes) {
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

inline std::string note_text(in::ControlMessage note, std::string_view text = {}) {
  note.length = static_cast<std::uint16_t>(text.size());
  return wire_text(note).append(text);
}

inline std::string read_note(Input& input) {
  const in::ControlMessage note{static_cast<in::ControlMessage::Type>(input.byte()),
                                input.byte(),
                                0,
                                static_cast<std::uint32_t>(input.number()),
                                {input.number(), input.number()}};
  return note_text(note, text_of(input.bytes(input.byte())));
}

inline void require_reasons(const hr::ChannelStats& stats) {
  require_plain(stats.reason);
  for (const hr::Fallback& fallback : stats.fallbacks) require_plain(fallback.reason);
  require(stats.state != hr::ChannelState::failed || (stats.error && !stats.reason.empty()),
          "a channel fails with a reason");
}

template <class... Transports>
struct Stage {
  // With no grace, no call waits.
  static hr::Options hasty(hr::Options options) {
    options.cancel_grace = {};
    options.tcp.io = hr::TcpIo::epoll;
    return options;
  }

  explicit Stage(const hr::Options& options = {}) : node{hasty(options)} {
    node_impl().timers().use_virtual_time(&now);
  }

  in::NodeImpl& node_impl() { return in::Internals::of(static_cast<hr::AnyNode&>(node)).require(); }

  void poll() {
    node_impl().poller().request_dispatch();
    node.poll();
  }

  void wait(std::uint64_t milliseconds) {
    now += std::chrono::milliseconds{milliseconds % 20'000};
    poll();
  }

  in::Instant now{std::chrono::hours{1}};
  hr::Node<Transports...> node;
};

// Shakes hands as an honest peer with one rail or two.
class Understudy {
 public:
  using PuppetStage = Stage<Puppet<0>, Puppet<1>>;

  // Each of the `features` follows a comma, as in ",+resume".
  explicit Understudy(bool striped, std::string features = {})
      : rails_{striped ? 2U : 1U}, features_{std::move(features)} {}

  // The node's listener then has a channel to accept.
  template <class AnyStage>
  void dial(AnyStage& stage, hr::Listener& listener) {
    socket = call(listener);
    in::Hello hello;
    hello.secret = {1, 2};
    std::string words = wire_text(hello) + terms();
    for (std::uint32_t serial = 1; serial <= rails_; ++serial) {
      words += note_text({.type = Type::dial, .serial = serial}, serial == 1 ? "a" : "b");
      words += note_text({.type = Type::use, .serial = serial});
    }
    send_text(socket, words + note_text({.type = Type::start, .code = rails_ > 1}));
    until(stage, [&] { return in::Internals::of(listener).get()->has_channel(); });
  }

  // Where the node must connect to, before `answer`.
  std::string address() {
    door_ = listen_on_loopback();
    return in::local_address(door_).text();
  }

  void answer(PuppetStage& stage, in::ChannelImpl& link) {
    until(stage, [&] { return static_cast<bool>(socket = abrupt(in::accept_socket(door_))); });
    send_text(socket, wire_text(in::Hello{.kind = in::Hello::Kind::welcome}) + terms());
    until(stage, [&] { return link.stats().reason.ends_with("rails"); });
    std::string words;
    for (std::uint32_t serial = 1; serial <= rails_; ++serial)
      words += note_text({.type = Type::offer, .serial = serial}) +
               note_text({.type = Type::rail_up, .serial = serial});
    send_text(socket, words);
    until(stage, [&] { return link.has_opened(); });
  }

  in::Fd socket;

 private:
  using Type = in::ControlMessage::Type;

  template <class AnyStage, class Done>
  static void until(AnyStage& stage, Done done) {
    for (int round = 0; !done(); ++round) {
      require(round < 1'000'000, "an honest handshake ends");
      stage.poll();
    }
  }

  [[nodiscard]] std::string terms() const {
    return note_text({.words = {4096, 8}}, std::string{rails_ > 1 ? "a,b" : "a"} + features_);
  }

  std::uint32_t rails_;
  std::string features_;
  in::Fd door_;
};

}  // namespace fuzz
