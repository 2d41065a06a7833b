#include "rdma/harness/veth.hpp"

#include <cstdio>
#include <fstream>

#include "rdma/harness/site.hpp"
#include "support/catch.hpp"
#include "support/expect.hpp"

namespace test {

std::string guest_shell(const std::string& command) {
  EXPECT(in_guest());
  std::FILE* const pipe = ::popen((command + " 2>&1").c_str(), "re");
  EXPECT(pipe != nullptr);
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  if (::pclose(pipe) != 0) throw std::runtime_error{command + " failed: " + output};
  return output;
}

std::uint64_t bytes_across_veth() {
  std::uint64_t bytes = 0;
  EXPECT(in_guest() && std::ifstream{"/sys/class/net/a0/statistics/tx_bytes"} >> bytes);
  return bytes;
}

Loss::Loss(int percent, std::chrono::milliseconds delay) {
  guest_shell("for end in a0 a1; do echo qdisc add dev $end root netem loss " + std::to_string(percent) +
              "% delay " + std::to_string(delay.count()) + "ms; done | tc -batch -");
}

Loss::~Loss() {
  CHECK_NOTHROW(guest_shell("for end in a0 a1; do echo qdisc delete dev $end root; done | tc -batch -"));
}

std::uint64_t Loss::dropped() {
  const std::string figures = guest_shell("tc -statistics qdisc show dev a0");
  const std::string label = "dropped ";
  EXPECT(contains(figures, label));
  return std::stoull(figures.substr(figures.find(label) + label.size()));
}

}  // namespace test
