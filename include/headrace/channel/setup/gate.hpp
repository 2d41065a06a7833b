#pragma once

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/link.hpp"

namespace headrace::detail {

/// What a listener is: its sockets, the callers that have yet to say who they are, and the channels that
/// have yet to be accepted.
class ListenerImpl {
 public:
  ListenerImpl(Engine& engine, std::string_view addresses) : engine_{engine} {
    std::vector<std::pair<Endpoint, std::vector<SocketAddress>>> wanted;
    for (const Endpoint& endpoint : parse_endpoints(addresses)) {
      for (const SocketAddress& address : wanted.emplace_back(endpoint, resolve(endpoint)).second) {
        if (address.loopback() || engine.options.key || engine.options.trust_network) continue;
        throw Error{Errc::untrusted_network, "refusing to listen on " + endpoint.text() +
                                                 ", which is beyond loopback: anyone who reaches " +
                                                 "the port could connect; set Options::key, or "
                                                 "Options::trust_network if the network is trusted"};
      }
    }
    for (const auto& [endpoint, found] : wanted) open(found, endpoint.port);
    keep_spare();
    engine.at_shutdown(eviction_);
  }

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] const ListenerStats& stats() const noexcept { return stats_; }
  [[nodiscard]] bool has_channel() const noexcept { return !ready_.empty(); }

  std::unique_ptr<ChannelImpl> take_channel() noexcept {
    std::unique_ptr<ChannelImpl> link = std::move(ready_.front());
    ready_.pop_front();
    ++stats_.accepted;
    return link;
  }

 private:
  static constexpr std::size_t least_callers = 4;
  static constexpr std::size_t max_callers = 4096;
  static constexpr std::size_t max_unaccepted = 4096;

  /// A listening socket.
  struct Door {
    Door(ListenerImpl& owner, Fd listening) : gate{owner}, socket{std::move(listening)} { resume(); }

    void resume() { watch.set(socket.get(), EPOLLIN); }

    void on_resume() {
      try {
        resume();
      } catch (const Error&) {
        pause.set_in(retry_time);
      }
    }

    void on_caller(std::uint32_t /*events*/) {
      for (int count = 0; count < 16; ++count) {
        Fd caller = gate.take_call(socket);
        if (caller) {
          gate.greet(std::move(caller));
        } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
          // The caller stays queued in the kernel, and watching it meanwhile would spin.
          gate.stats_.last_refusal = system_failure("cannot accept a connection").what();
          watch.stop();
          return pause.set_in(retry_time);
        } else {
          return;
        }
      }
    }

    static constexpr Duration retry_time = std::chrono::milliseconds{100};
    ListenerImpl& gate;
    Fd socket;
    Watch watch{gate.engine_.poller(), Callback<std::uint32_t>::to<&Door::on_caller>(this)};
    Timer pause{gate.engine_.timers(), Callback<>::to<&Door::on_resume>(this)};
  };

  /// A connection that is yet to be admitted. Nothing past its hellos is read here.
  struct Caller {
    Caller(ListenerImpl& owner, Fd accepted) : gate{owner}, socket{std::move(accepted)} {}

    void on_bytes(std::uint32_t /*events*/) { gate.hear(*this); }
    void on_deadline() {
      gate.refuse(*this,
                  "it sent no handshake within " + format_duration(gate.engine_.options.handshake_timeout));
    }

    ListenerImpl& gate;
    Fd socket;
    SocketAddress from = remote_address(socket);
    std::array<std::byte, sizeof(Hello)> hello{};
    std::size_t heard = 0;
    Examiner examiner;
    std::list<Caller>::iterator place;
    Watch watch{gate.engine_.poller(), Callback<std::uint32_t>::to<&Caller::on_bytes>(this)};
    Timer deadline{gate.engine_.timers(), Callback<>::to<&Caller::on_deadline>(this)};
  };

  /// Listens on every address of one host, on one port.
  void open(const std::vector<SocketAddress>& addresses, std::uint16_t port) {
    std::optional<Error> failure;
    bool any = false;
    for (const SocketAddress& address : addresses) {
      try {
        const SocketAddress bound =
            local_address(doors_.emplace_back(*this, listen_tcp(address.with_port(port))).socket);
        port = bound.port();
        if (!std::exchange(any, true)) append_item(address_, bound.text(), ",");
      } catch (const Error& error) {
        // A name such as "localhost" may have an IPv6 address on a host that lacks IPv6.
        if (error.code() != std::errc::address_not_available &&
            error.code() != std::errc::address_family_not_supported)
          throw;
        failure = error;
      }
    }
    if (!any) throw failure.value_or(Error{Errc::unknown_host});
  }

  /// False if the process has no descriptor left.
  bool keep_spare() {
    if (!spare_) spare_ = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC); });
    return static_cast<bool>(spare_);
  }

  /// Empty, with `errno` set, when there is none to take.
  Fd take_call(const Fd& listening) {
    keep_spare();
    Fd caller = accept_socket(listening);
    if (caller || errno != EMFILE || !spare_) return caller;
    spare_.reset();
    caller = accept_socket(listening);
    const int number = errno;
    keep_spare();
    errno = number;
    return caller;
  }

  /// Strangers must not take the descriptors that open channels need.
  bool has_room_for(const Fd& socket) {
    const std::size_t limit = descriptor_limit();
    if (callers_.empty()) room_ = std::clamp(limit / 2, least_callers, max_callers);
    // The kernel gives the lowest free number, so a high one shows that few are left.
    if (static_cast<std::size_t>(socket.get()) + std::min<std::size_t>(limit / 8, 256) >= limit)
      room_ = std::clamp(callers_.size(), least_callers, room_);
    return callers_.size() < room_;
  }

  void greet(Fd socket) {
    if (!has_room_for(socket)) refuse(callers_.front(), Shortage::handshakes);
    Caller& caller = callers_.emplace_back(*this, std::move(socket));
    caller.place = std::prev(callers_.end());
    caller.deadline.set_in(engine_.options.handshake_timeout);
    try {
      caller.watch.set(caller.socket.get(), EPOLLIN);
    } catch (const Error& error) {
      return refuse(caller, error.what());
    }
    hear(caller);
  }

  void hear(Caller& caller) {
    const ssize_t count =
        ::recv(caller.socket.get(), &caller.hello[caller.heard], sizeof(Hello) - caller.heard, MSG_DONTWAIT);
    if (count < 0 && would_block(errno)) return;
    if (count <= 0) return refuse(caller, "it hung up before the handshake");
    caller.heard += static_cast<std::size_t>(count);
    if (const Failure wrong = check_hello(std::span{caller.hello}.first(caller.heard))) {
      // So that it can name the cause too.
      if (wrong.code == Errc::version_mismatch) answer(caller, {.kind = Hello::Kind::refusal});
      return refuse(caller, wrong.reason);
    }
    if (caller.heard < sizeof(Hello)) return;
    caller.heard = 0;
    examine(caller, load<Hello>(caller.hello.data()));
  }

  /// A new socket has room for a hello.
  static void answer(const Caller& caller, const Hello& hello) noexcept {
    ::send(caller.socket.get(), &hello, sizeof hello, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  void examine(Caller& caller, const Hello& hello) {
    if (!caller.examiner.awaits_response()) {
      // A rail has had its challenge over its channel.
      if (hello.kind == Hello::Kind::rail) return admit(caller, hello, {});
      if ((hello.kind != Hello::Kind::path && hello.kind != Hello::Kind::rejoin) ||
          hello.serial >= max_addresses)
        return refuse(caller, "its handshake is malformed");
    }
    Admission step;
    try {
      step = caller.examiner.hear(hello, engine_.options.key, engine_.identity);
    } catch (const Error& error) {
      step.failure = Failure{error};
    }
    if (step.admitted) return admit(caller, caller.examiner.hello(), *step.reply);
    if (step.reply) answer(caller, *step.reply);
    if (step.failure) refuse(caller, step.failure.reason);
  }

  void admit(Caller& caller, const Hello& hello, const Hello& welcome) {
    caller.watch.stop();
    const Failure trouble = keep_spare() ? Failure{} : shortage_failure(Shortage::descriptors);
    // A rail's socket carries no answer, so its channel gives that.
    if (trouble && hello.kind != Hello::Kind::rail) return refuse(caller, Shortage::descriptors);
    if (Session* const session = engine_.sessions.find(hello.secret[0])) {
      if (!(hello.kind == Hello::Kind::rail ? session->join_rail(hello, std::move(caller.socket), trouble)
                                            : session->join(hello, welcome, std::move(caller.socket))))
        return refuse(caller, "its channel has no place for it");
    } else if (hello.kind != Hello::Kind::path) {
      return refuse(caller, "it belongs to no known channel");
    } else if (pending_.size() + ready_.size() >= max_unaccepted) {
      return refuse(caller, Shortage::channels);
    } else {
      pending_.push_back(
          std::make_unique<ChannelImpl>(engine_, hello, welcome, std::move(caller.socket), sort_));
    }
    callers_.erase(caller.place);
  }

  void refuse(Caller& caller, const std::string& why) {
    ++stats_.refused;
    stats_.last_refusal = caller.from.text() + ": " + why;
    callers_.erase(caller.place);
    keep_spare();
  }

  void refuse(Caller& caller, Shortage shortage) {
    answer(caller, {.kind = Hello::Kind::refusal, .serial = static_cast<std::uint32_t>(shortage)});
    refuse(caller, shortage_failure(shortage).reason);
  }

  /// A channel that started is handed out even if it has ended since, as it may hold messages.
  void sort_pending() {
    for (auto at = pending_.begin(); at != pending_.end();) {
      const auto link = at++;
      if ((*link)->started()) {
        ready_.splice(ready_.end(), pending_, link);
      } else if ((*link)->ended()) {
        ++stats_.refused;
        stats_.last_refusal = (*link)->ending().reason;
        pending_.erase(link);
        keep_spare();
      }
    }
  }

  void close() noexcept {
    doors_.clear();
    spare_.reset();
    callers_.clear();
    pending_.clear();
    ready_.clear();
  }

  Engine& engine_;
  std::string address_;
  ListenerStats stats_;
  /// Given up when descriptors run out, so that a caller can be told.
  Fd spare_;
  /// How many callers may wait. It only falls, until none does.
  std::size_t room_ = max_callers;
  Task sort_{Callback<>::to<&ListenerImpl::sort_pending>(this)};
  Task eviction_{Callback<>::to<&ListenerImpl::close>(this)};
  std::list<std::unique_ptr<ChannelImpl>> pending_;
  std::list<std::unique_ptr<ChannelImpl>> ready_;
  std::list<Caller> callers_;
  std::list<Door> doors_;
};

}  // namespace headrace::detail
