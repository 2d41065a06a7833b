#pragma once

#include <linux/net_tstamp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "headrace/core/poller.hpp"
#include "headrace/transport/rdma/port.hpp"

namespace headrace::detail::rdma {

/// Has the kernel find the Ethernet address of the next hop from a RoCE port to its peer, without blocking.
/// `ibv_modify_qp` would otherwise do that, and block the node for a second if nothing answers.
///
/// It sends an empty datagram to the peer's discard port, from the port's address and interface. The kernel
/// holds that until it has the next hop's address, and then stamps it on its way to the interface. Unlike
/// rdma_cm, this needs no module.
class NextHopLookup {
 public:
  /// `on_over` is told whether the next hop has answered.
  NextHopLookup(Poller& poller, Callback<bool> on_over) noexcept
      : on_over_{on_over},
        watch_{poller, Callback<std::uint32_t>::to<&NextHopLookup::on_stamped>(this)},
        timer_{poller.timers(), Callback<>::to<&NextHopLookup::finish>(this)} {}

  /// It gives false, and never calls back, if there is nothing to wait for. That is also so if no datagram
  /// can be sent, and `ibv_modify_qp` is then left to try. It may throw.
  bool start(const Port& port, const Gid& peer) {
    const Protocol protocol = port.address.protocol;
    // A link-local GID of RoCE v1 holds the Ethernet address.
    const bool needs_lookup =
        protocol == Protocol::roce_v2 || (protocol == Protocol::roce_v1 && !is_link_local(peer));
    if (!needs_lookup) return false;
    socket_ = Fd::open([&] {
      return ::socket(is_ipv4(peer) ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    });
    if (!socket_ || !ask_for_stamp() || !send_datagram(port, peer) || is_stamped()) {
      socket_ = {};
      return false;
    }
    watch_.set(socket_.get(), EPOLLERR);
    timer_.set_in(time_limit);
    return true;
  }

 private:
  /// The kernel asks a second time after a second.
  static constexpr Duration time_limit = std::chrono::milliseconds{1200};
  static constexpr std::uint16_t discard_port = 9;

  [[nodiscard]] bool ask_for_stamp() const noexcept {
    const int flags = SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_TSONLY;
    return ::setsockopt(socket_.get(), SOL_SOCKET, SO_TIMESTAMPING, &flags, sizeof flags) == 0;
  }

  /// The stamp waits in the socket's error queue. Nothing else comes there, since the socket is not
  /// connected.
  [[nodiscard]] bool is_stamped() const noexcept {
    pollfd entry{socket_.get(), 0, 0};
    return ::poll(&entry, 1, 0) == 1;
  }

  [[nodiscard]] bool send_datagram(const Port& port, const Gid& peer) const noexcept {
    const Gid& own = port.address.gid;
    if (is_ipv4(peer)) {
      sockaddr_in to{AF_INET, htons(discard_port), {}, {}};
      in_pktinfo from{static_cast<int>(port.interface), {}, {}};
      std::memcpy(&to.sin_addr, &peer[12], sizeof to.sin_addr);
      std::memcpy(&from.ipi_spec_dst, &own[12], sizeof from.ipi_spec_dst);
      return send_empty(to, IPPROTO_IP, IP_PKTINFO, from);
    }
    sockaddr_in6 to{AF_INET6, htons(discard_port), 0, {}, 0};
    in6_pktinfo from{{}, port.interface};
    std::memcpy(&to.sin6_addr, peer.data(), peer.size());
    std::memcpy(&from.ipi6_addr, own.data(), own.size());
    return send_empty(to, IPPROTO_IPV6, IPV6_PKTINFO, from);
  }

  template <class Address, class Source>
  [[nodiscard]] bool send_empty(Address to, int level, int type, const Source& from) const noexcept {
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof from)> control{};
    msghdr message{};
    message.msg_name = &to;
    message.msg_namelen = sizeof to;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* const header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof from);
    header->cmsg_level = level;
    header->cmsg_type = type;
    std::memcpy(CMSG_DATA(header), &from, sizeof from);
    return ::sendmsg(socket_.get(), &message, 0) == 0;
  }

  void on_stamped(std::uint32_t /*events*/) { finish(); }

  void finish() {
    const bool answered = is_stamped();
    timer_.stop();
    watch_.stop();
    socket_ = {};
    on_over_(answered);
  }

  Callback<bool> on_over_;
  Fd socket_;
  Watch watch_;
  Timer timer_;
};

}  // namespace headrace::detail::rdma
