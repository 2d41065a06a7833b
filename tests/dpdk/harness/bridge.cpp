#include "dpdk/harness/bridge.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

#include <cstdio>

#include "support/expect.hpp"
#include "support/namespaces.hpp"

namespace test {
namespace {

Descriptor current_network() {
  return Descriptor{checked(::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC), "open")};
}

}  // namespace

std::string network_shell(const std::string& command) {
  // An ordinary user's PATH often lacks sbin.
  std::FILE* const pipe =
      ::popen(("PATH=$PATH:/usr/sbin:/sbin; set -e; exec 2>&1; " + command).c_str(), "re");
  EXPECT(pipe != nullptr);
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  if (::pclose(pipe) != 0) throw Unsupported{"'" + command + "' fails here: " + output};
  return output;
}

Bridge::Bridge() {
  enter_empty_network();
  own_network_ = current_network();
  checked(::unshare(CLONE_NEWNET), "unshare");
  bridge_network_ = current_network();
  checked(::setns(own_network_.get(), CLONE_NEWNET), "setns");
  // Unless the bridge has an Ethernet address of its own, it takes a new one as ports come.
  shell("ip link add switch address 02:00:00:00:00:01 up type bridge; ip address add " + kernel_host +
        "/16 dev switch");
  void* const page =
      ::mmap(nullptr, sizeof *ports_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(page != MAP_FAILED);
  ports_ = new (page) std::atomic<unsigned>{0};
}

hr::DpdkOptions Bridge::add_veth(const std::string& number, unsigned mtu) const {
  const std::string size = " mtu " + std::to_string(mtu);
  const std::string there =
      "/proc/" + std::to_string(::getpid()) + "/fd/" + std::to_string(bridge_network_.get());
  network_shell("ip link add p" + number + size + " up type veth peer name b" + number + size + " netns " +
                there);
  hr::DpdkOptions options;
  options.device = "net_af_packet" + number + ",iface=p" + number;
  // The rings are locked memory, of which an ordinary user has 8 MiB.
  options.device += ",framecnt=384";
  options.mtu = static_cast<std::uint16_t>(mtu);
  return options;
}

hr::DpdkOptions Bridge::plug(unsigned mtu) const {
  const unsigned number = ++*ports_;
  hr::DpdkOptions options = add_veth(std::to_string(number), mtu);
  options.address =
      "198.18." + std::to_string(1 + number / 250) + "." + std::to_string(1 + number % 250) + "/16";
  // The kernel may take a second to notice the carrier, unless it is asked about the link.
  const std::string end = "b" + std::to_string(number);
  shell("ip link set " + end + " master switch up; ip link show " + end);
  return options;
}

hr::DpdkOptions Bridge::plug_into_router(const std::string& address, const std::string& router) const {
  const std::string number = std::to_string(++*ports_);
  hr::DpdkOptions options = add_veth(number, 1500);
  options.address = address + "/24";
  options.gateway = router;
  shell("ip address add " + router + "/24 dev b" + number + "; ip link set b" + number +
        " up; echo 1 >/proc/sys/net/ipv4/ip_forward");
  return options;
}

void Bridge::drop(const std::string& match) const {
  shell(
      "nft 'add table bridge faults; add chain bridge faults frames { type filter hook forward priority 0; "
      "}; "
      "add rule bridge faults frames " +
      match + " counter drop'");
}

void Bridge::heal() const { shell("nft flush chain bridge faults frames"); }

std::uint64_t Bridge::dropped() const {
  const std::string rules = shell("nft list table bridge faults");
  const std::string label = "counter packets ";
  EXPECT(contains(rules, label));
  return std::stoull(rules.substr(rules.find(label) + label.size()));
}

void Bridge::visit(const std::function<void()>& body) const {
  checked(::setns(bridge_network_.get(), CLONE_NEWNET), "setns");
  try {
    body();
  } catch (...) {
    ::setns(own_network_.get(), CLONE_NEWNET);
    throw;
  }
  checked(::setns(own_network_.get(), CLONE_NEWNET), "setns");
}

std::string Bridge::shell(const std::string& command) const {
  std::string output;
  visit([&] { output = network_shell(command); });
  return output;
}

}  // namespace test
