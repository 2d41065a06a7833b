// The kernel's own stack as the other end, or as a router, which shows that the frames are real.
#include <arpa/inet.h>
#include <sys/socket.h>

#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "rdma/harness/exchange.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"

namespace test {
namespace {

const std::string dialler_host = "198.18.0.2";

// A kernel UDP socket on `own`, which talks to `peer`.
Descriptor udp_socket(const std::string& own, const std::string& peer) {
  Descriptor socket{checked(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket")};
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(hr::DpdkOptions{}.udp_port);
  EXPECT(::inet_pton(AF_INET, own.c_str(), &address.sin_addr) == 1);
  checked(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
  EXPECT(::inet_pton(AF_INET, peer.c_str(), &address.sin_addr) == 1);
  checked(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
  return socket;
}

// The two nodes share no link. On each one's, a kernel has the other's address, and this passes datagrams
// between the kernels' sockets. So nothing arrives unless each accepts the other's ARP and checksums.
class KernelRelay final : public Route {
 public:
  explicit KernelRelay(const Bridge& bridge) : near_listener_{udp_socket(dialler_host, Bridge::kernel_host)} {
    checked(::setsockopt(near_listener_.get(), SOL_SOCKET, SO_BINDTODEVICE, "kernel", 6), "setsockopt");
    bridge.visit([&] { near_dialler_ = udp_socket(Bridge::kernel_host, dialler_host); });
  }

  std::string lead_to(const std::string& target) override { return target; }

  void poll() override {
    pass(near_dialler_, near_listener_);
    pass(near_listener_, near_dialler_);
  }

 private:
  static void pass(const Descriptor& from, const Descriptor& to) {
    std::array<char, 2048> datagram{};
    for (ssize_t size = 0; (size = ::recv(from.get(), datagram.data(), datagram.size(), 0)) > 0;) {
      ::send(to.get(), datagram.data(), static_cast<std::size_t>(size), 0);
    }
  }

  Descriptor near_listener_;
  Descriptor near_dialler_;
};

TEST_CASE("a kernel and a port accept each other's ARP and checksums") {
  // The tap driver takes over the checksums, as a NIC does.
  const bool tap = GENERATE(false, true);
  CAPTURE(tap);
  check_in_child([&] {
    const Bridge bridge;
    hr::DpdkOptions dialling = bridge.plug();
    dialling.address = dialler_host + "/16";
    // Otherwise the kernel leaves its checksums to a NIC, and there is none.
    bridge.shell("ethtool -K switch tx off");

    if (tap && ::access("/dev/net/tun", R_OK | W_OK) != 0) throw Unsupported{"/dev/net/tun cannot be used"};
    if (!tap) network_shell("ip link add port up type veth peer name kernel; ethtool -K kernel tx off");
    const Backend listening = on_port({.device = tap ? "net_tap0,iface=kernel" : "net_af_packet0,iface=port",
                                       .address = Bridge::kernel_host + "/16"});
    static_cast<void>(listening.node());  // makes the tap
    network_shell("ip address add " + dialler_host + "/16 dev kernel; ip link set kernel up");

    // The dialler's veth is in this network too, and this kernel must not take its frames.
    network_shell("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");

    KernelRelay relay{bridge};
    Link link{on_port(dialling), listening, &relay};
    for (std::size_t size = 0; size < 16; ++size) EXPECT(link.carries(size) && link.carries(64 * kib + size));
    EXPECT(fallback_about(link.tx.stats(), "dpdk checksum offload"));
    EXPECT(fallback_about(link.rx.stats(), "dpdk checksum offload").has_value() == !tap);

    // So far the kernels knew the ports from their questions. Now they must ask.
    bridge.shell("ip neighbour flush all");
    network_shell("ip neighbour flush all");
    exchange_everything(link, large + 5);
    EXPECT(contains(bridge.shell("ip neighbour show " + dialler_host), "REACHABLE"));
    EXPECT(contains(network_shell("ip neighbour show " + Bridge::kernel_host), "REACHABLE"));
  });
}

TEST_CASE("a gateway joins two subnets") {
  check_in_child([] {
    const Bridge bridge;
    Link link{on_port(bridge.plug_into_router("192.0.2.2", "192.0.2.1")),
              on_port(bridge.plug_into_router("198.51.100.2", "198.51.100.1"))};
    exchange_everything(link, large + 5);
  });
}

}  // namespace
}  // namespace test
