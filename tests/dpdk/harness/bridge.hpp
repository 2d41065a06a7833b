// An Ethernet switch for af_packet ports: a bridge in a network namespace of its own, where nftables drops.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

#include "support/backend.hpp"
#include "support/descriptor.hpp"

namespace test {

// Gives the command's output. The tools are what may be missing, so a failure is Unsupported.
std::string network_shell(const std::string& command);

// Making one moves this process into an empty network for good, so it must have no other thread yet.
class Bridge {
 public:
  static inline const std::string kernel_host = "198.18.0.1";

  Bridge();

  // Adds a veth to the bridge, with an address of its own. Forked processes may call it too.
  [[nodiscard]] hr::DpdkOptions plug(unsigned mtu = 1500) const;

  // Adds a veth that is not on the bridge. Its other end is a router's, which has the address `router`.
  [[nodiscard]] hr::DpdkOptions plug_into_router(const std::string& address, const std::string& router) const;

  // Drops the frames that an nftables expression matches, until `heal`.
  void drop(const std::string& match) const;
  void heal() const;
  [[nodiscard]] std::uint64_t dropped() const;

  // Runs `body` in the bridge's network.
  void visit(const std::function<void()>& body) const;
  std::string shell(const std::string& command) const;

 private:
  [[nodiscard]] hr::DpdkOptions add_veth(const std::string& number, unsigned mtu) const;

  Descriptor own_network_;
  Descriptor bridge_network_;
  std::atomic<unsigned>* ports_ = nullptr;  // shared with forked processes
};

inline const std::string one_percent = "numgen random mod 100 0";

}  // namespace test
