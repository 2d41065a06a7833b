// A network of the run's own, in which an address can be made a black hole or have its connections reset.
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
        "add chain ip soak in { type filter hook input priority 0; };"
        "add rule ip soak in ip saddr @holes drop; add rule ip soak in ip daddr @holes drop'");
  }

  // The kernel heals it, so it lasts no longer when the supervisor is starved.
  void swallow(const std::string& host, Millis time) const {
    run("nft add element ip soak holes { " + host + " timeout " + std::to_string(time.count()) + "ms }");
  }

  // The sockets of one end are aborted, and those of the other get a reset.
  void reset(const std::string& host, bool at_dialler) const {
    run(std::string{"ss -K -tn state connected "} + (at_dialler ? "dst " : "src ") + host + " >/dev/null");
  }

 private:
  static void run(const std::string& command) {
    // An ordinary user's PATH often lacks sbin.
    const std::string line = "PATH=$PATH:/usr/sbin:/sbin; exec " + command;
    if (std::system(line.c_str()) != 0) throw Unsupported{"this fails here: " + command};
  }
};

}  // namespace test::soak
