// A network of the run's own, in which an address can drop all packets or large ones, or be reset.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include "support/expect.hpp"
#include "support/time.hpp"

namespace test::soak {

class Network {
 public:
  Network() {
    const std::string user = "0 " + std::to_string(::geteuid()) + " 1";
    checked(::unshare(CLONE_NEWUSER | CLONE_NEWNET), "the soak needs a user and a network namespace");
    std::ofstream{"/proc/self/uid_map"} << user;
    run("ip link set lo up");
    run("nft 'add table ip soak; add set ip soak holes { type ipv4_addr; flags timeout; };"
        "add set ip soak narrow { type ipv4_addr; flags timeout; };"
        "add chain ip soak in { type filter hook input priority 0; };"
        "add rule ip soak in ip saddr @holes drop; add rule ip soak in ip daddr @holes drop;"
        "add rule ip soak in ip saddr @narrow meta length > 1500 drop;"
        "add rule ip soak in ip daddr @narrow meta length > 1500 drop'");
  }

  void swallow(const std::string& host, Millis time) const { add_to("holes", host, time); }
  void drop_large_packets(const std::string& host, Millis time) const { add_to("narrow", host, time); }

  // The sockets of one end are aborted, and those of the other get a reset.
  void reset(const std::string& host, bool at_dialler) const {
    run(std::string{"ss -K -tn state connected "} + (at_dialler ? "dst " : "src ") + host + " >/dev/null");
  }

 private:
  // The kernel heals it, so it lasts no longer when the supervisor is starved.
  static void add_to(const std::string& set, const std::string& host, Millis time) {
    run("nft add element ip soak " + set + " { " + host + " timeout " + std::to_string(time.count()) +
        "ms }");
  }

  static void run(const std::string& command) {
    // An ordinary user's PATH often lacks sbin.
    const std::string line = "PATH=$PATH:/usr/sbin:/sbin; exec " + command;
    if (std::system(line.c_str()) != 0) throw Unsupported{"this fails here: " + command};
  }
};

}  // namespace test::soak
